"""Read MNIST, and other data sets in its IDX format, under its file names or their own."""

import gzip
import math
import re
import struct
from collections.abc import Sequence
from io import BufferedIOBase
from pathlib import Path

import numpy as np

from jaxcl.data.dataset import Dataset, Origin, Split
from jaxcl.data.files import check_memory, listing, reading
from jaxcl.data.readers import splits
from jaxcl.data.readers.assembly import assemble
from jaxcl.errors import InputError

DIGITS = tuple("0123456789")
FASHION = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_KINDS = {
    **dict.fromkeys(("images", "image", "imgs", "x", "data"), "images"),
    **dict.fromkeys(("labels", "label", "y"), "labels"),
}
_FORMAT = re.compile(r"idx\d?|ubyte|\.gz$")

Files = dict[tuple[str, str], Path]  # By split and kind.


def locate(folder: Path, class_names: tuple[str, ...]) -> Origin | None:
    """Find the four files that have MNIST's own names."""
    files = _sets(listing(folder)[1]).get((folder, ()), {})
    return _origin(folder, files, class_names) if len(files) >= 4 else None


def locate_among(place: Path, files: Sequence[Path]) -> Origin | None:
    """Find the one set of IDX files in a folder, or the set that the file `place` is one of."""
    sets = _sets([file for file in files if len(file.parts) <= len(place.parts) + 2])
    if place.is_file():
        beside = _sets(listing(place.parent)[1])
        sets = {key: beside[key] for key in _sets([place])}
    if len(sets) > 1:
        one, other = (next(iter(one_set.values())) for one_set in list(sets.values())[:2])
        raise InputError(
            f"The layout of {place} is ambiguous: it has {len(sets)} sets of IDX files. Name a "
            f"file of the one that you mean, such as {one} or {other}."
        )
    return next((_origin(place, one_set, None) for one_set in sets.values()), None)


def _sets(files: Sequence[Path]) -> dict[tuple[Path, tuple[str, ...]], Files]:
    """Group IDX files by their folder, and by what their names say besides a split and a kind."""
    found: dict[tuple[Path, tuple[str, ...]], Files] = {}
    for file in files:
        name = file.name.lower().replace("t10k", "test")
        if not re.search(r"(idx\d?|ubyte)(\.gz)?$", name):
            continue
        words = splits.words(_FORMAT.sub(" ", name))
        kind = next((_KINDS[word] for word in reversed(words) if word in _KINDS), None)
        if kind:
            rest = tuple(word for word in words if word not in _KINDS and not splits.named_in(word))
            split = splits.named_in(" ".join(words)) or "train"
            found.setdefault((file.parent, rest), {})[split, kind] = file
    return found


def _origin(place: Path, files: Files, class_names: tuple[str, ...] | None) -> Origin:
    """Choose the files of each split. With no `class_names`, any labels will do."""
    chosen = splits.choose([split for split, kind in files if kind == "labels"])
    keys = [(split, kind) for split in chosen.values() for kind in ("images", "labels")]
    for key in keys:
        if key not in files:
            has = ", ".join(file.name for file in files.values())
            raise InputError(f"{place} has no IDX file of {' '.join(key)} to go with {has}.")

    def read() -> Dataset:
        found = {
            role: _split(files[name, "images"], files[name, "labels"], class_names)
            for role, name in chosen.items()
        }
        if class_names:
            return Dataset(found["train"], found["test"], class_names)
        x = {role: split.x for role, split in found.items()}
        return assemble(str(place), x, {f"y_{role}": split.y for role, split in found.items()})

    return Origin(place, [files[key] for key in keys], read, is_benchmark=True)


def _split(images: Path, labels: Path, class_names: tuple[str, ...] | None) -> Split:
    x = _read_idx(images, 3)
    y = _read_idx(labels, 1)
    if len(x) != len(y):
        raise InputError(f"{images} has {len(x)} images, but {labels} has {len(y)} labels.")
    if class_names and y.max() >= len(class_names):
        raise InputError(f"{labels} holds the label {y.max()}, but they should run from 0 to 9.")
    return Split(x[..., None], y.astype(np.int32))


def _read_idx(path: Path, rank: int) -> np.ndarray:
    """Read an IDX file, gzipped or not, whatever its name: browsers unpack and keep the name."""
    with reading(path), path.open("rb") as stored:
        file: BufferedIOBase = gzip.GzipFile(fileobj=stored)
        try:
            magic = file.read(4)
        except gzip.BadGzipFile:
            file = stored
            file.seek(0)
            magic = file.read(4)
        if magic != bytes([0, 0, 8, rank]):
            raise InputError(f"{path} is not an IDX file of bytes in {rank} dimensions.")
        shape = struct.unpack(f">{rank}I", file.read(4 * rank))
        size = math.prod(shape)
        check_memory(path, size)
        values = np.frombuffer(file.read(size + 1), np.uint8)
        if len(values) != size or not size:
            held = "more" if len(values) > size else len(values)
            raise ValueError(f"it holds {held} values, not {size or 'at least 1'}")
        return values.reshape(shape)
