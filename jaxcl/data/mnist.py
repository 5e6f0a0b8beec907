"""MNIST, and the data sets that copy its four IDX files."""

import math
import struct
from pathlib import Path

import numpy as np

from jaxcl.data.assembly import assemble
from jaxcl.data.dataset import Dataset, Origin, Split
from jaxcl.data.files import check_memory, first, unzipped
from jaxcl.errors import InputError

DIGITS = tuple("0123456789")
FASHION = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_NAMES = [
    f"{split}-{kind}-ubyte"
    for split in ("train", "t10k")
    for kind in ("images-idx3", "labels-idx1")
]


def locate(folder: Path, class_names: tuple[str, ...] | None = None) -> Origin | None:
    """With no `class_names`, any labels will do."""
    # Some unpackers restore the name that is inside the archive, which has a dot.
    found = [first(folder, f"{name}.gz", name, name.replace("-idx", ".idx")) for name in _NAMES]
    if len(paths := [path for path in found if path]) < len(found):
        return None

    def read() -> Dataset:
        train, test = (_split(paths[i], paths[i + 1], class_names) for i in (0, 2))
        if class_names:
            return Dataset(train, test, class_names)
        x = {"train": train.x, "test": test.x}
        return assemble(str(folder), x, {"y_train": train.y, "y_test": test.y})

    return Origin(folder, paths, read)


def _split(images: Path, labels: Path, class_names: tuple[str, ...] | None) -> Split:
    x, y = _read_idx(images, 3), _read_idx(labels, 1)
    if len(x) != len(y):
        raise InputError(f"{images} has {len(x)} images, but {labels} has {len(y)} labels.")
    if class_names and y.max() >= len(class_names):
        raise InputError(f"{labels} holds the label {y.max()}, but they should run from 0 to 9.")
    return Split(x[..., None], y.astype(np.int32))


def _read_idx(path: Path, rank: int) -> np.ndarray:
    with unzipped(path) as file:
        if file.read(4) != bytes([0, 0, 8, rank]):
            raise ValueError(f"it is not an IDX file of bytes in {rank} dimensions")
        shape = struct.unpack(f">{rank}I", file.read(4 * rank))
        check_memory(path, size := math.prod(shape))
        values = np.frombuffer(file.read(size + 1), np.uint8)
        if len(values) != size or not size:
            held = "more" if len(values) > size else len(values)
            raise ValueError(f"it holds {held} values, not {size or 'at least 1'}")
        return values.reshape(shape)
