"""MNIST from its four IDX files."""

import gzip
import math
import struct
from pathlib import Path

import numpy as np

from jaxcl.data.dataset import Dataset, Split
from jaxcl.data.files import find, reading
from jaxcl.errors import InputError


def load(folder: Path) -> Dataset:
    return Dataset(_split(folder, "train"), _split(folder, "t10k"), tuple("0123456789"))


def _split(folder: Path, prefix: str) -> Split:
    images, labels = _find(folder, f"{prefix}-images", 3), _find(folder, f"{prefix}-labels", 1)
    x, y = _read_idx(images, 3), _read_idx(labels, 1)
    if len(x) != len(y):
        raise InputError(f"{images} has {len(x)} images, but {labels} has {len(y)} labels.")
    if y.max(initial=0) > 9:
        raise InputError(f"{labels} holds the label {y.max()}, but MNIST's run from 0 to 9.")
    return Split(x[..., None], y.astype(np.int32))


def _find(folder: Path, stem: str, rank: int) -> Path:
    # Some unpackers restore the name that is inside the archive, which has a dot.
    name = f"{stem}-idx{rank}-ubyte"
    return find(folder, f"{name}.gz", name, f"{stem}.idx{rank}-ubyte")


def _read_idx(path: Path, rank: int) -> np.ndarray:
    with reading(path):
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):  # Browsers may unpack a file and keep its name.
            content = gzip.decompress(content)
        if not content.startswith(bytes([0, 0, 8, rank])):
            raise ValueError(f"it is not an IDX file of bytes in {rank} dimensions")
        shape = struct.unpack_from(f">{rank}I", content, 4)
        values = np.frombuffer(content, np.uint8, offset=4 + 4 * rank)
        if len(values) != math.prod(shape):
            raise ValueError(f"it holds {len(values)} values, not {math.prod(shape)}")
        return values.reshape(shape)
