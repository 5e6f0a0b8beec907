"""Read MNIST, and other data sets in its IDX format, under its file names or their own."""

import math
import re
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxcl.data.dataset import Dataset, Origin, Split
from jaxcl.data.files import check_memory, first, listing, open_unzipped
from jaxcl.data.readers import names
from jaxcl.data.readers.assembly import assemble, choose_splits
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
_KINDS = {
    **dict.fromkeys(("images", "image", "imgs", "x", "data"), "images"),
    **dict.fromkeys(("labels", "label", "y"), "labels"),
}
_FORMAT = re.compile(r"idx\d?|ubyte|\.gz$")

Files = dict[tuple[str, str], Path]  # By split and kind.


def locate(folder: Path, class_names: tuple[str, ...] | None = None) -> Origin | None:
    """Find files with MNIST's own names. With no `class_names`, any labels will do."""
    # Some unpackers restore the name that is inside the archive, which has a dot.
    found = [first(folder, f"{name}.gz", name, name.replace("-idx", ".idx")) for name in _NAMES]
    if len(paths := [path for path in found if path]) < len(found):
        return None
    return _origin(folder, {"train": paths[:2], "test": paths[2:]}, class_names)


def locate_among(folder: Path, files: Sequence[Path]) -> Origin | None:
    """The one set of IDX files in `folder`, or in a folder within it such as raw/."""
    sets = _sets([file for file in files if len(file.parts) <= len(folder.parts) + 2])
    for usual in filter(None, map(locate, (folder, folder / "raw"))):
        if set(usual.files) <= set(files):
            return usual
    if len(sets) > 1:
        one, other = (next(iter(one_set.values())) for one_set in list(sets.values())[:2])
        raise InputError(
            f"The layout of {folder} is ambiguous: it has {len(sets)} sets of IDX files. Name a "
            f"file of the one that you mean, such as {one} or {other}."
        )
    return next((_from_set(place, one_set) for (place, _), one_set in sets.items()), None)


def locate_by_file(path: Path) -> Origin | None:
    """The set that this file is one of."""
    for key in _sets([path]):
        return _from_set(path, _sets(listing(path.parent)[1])[key])
    return None


def _sets(files: Sequence[Path]) -> dict[tuple[Path, tuple[str, ...]], Files]:
    """Group IDX files by their folder, and by what their names say besides a split and a kind."""
    found: dict[tuple[Path, tuple[str, ...]], Files] = {}
    for file in files:
        name = file.name.lower().replace("t10k", "test")
        if not re.search(r"(idx\d?|ubyte)(\.gz)?$", name):
            continue
        words = names.words(_FORMAT.sub(" ", name))
        if kind := next((_KINDS[word] for word in reversed(words) if word in _KINDS), None):
            rest = tuple(word for word in words if word not in _KINDS and not names.split_of(word))
            split = names.split_of(" ".join(words)) or "train"
            found.setdefault((file.parent, rest), {})[split, kind] = file
    return found


def _from_set(place: Path, files: Files) -> Origin:
    splits = choose_splits([split for split, kind in files if kind == "labels"])
    for key in ((split, kind) for split in splits.values() for kind in ("images", "labels")):
        if key not in files:
            has = ", ".join(file.name for file in files.values())
            raise InputError(f"{place} has no IDX file of {' '.join(key)} to go with {has}.")
    pairs = {role: [files[name, "images"], files[name, "labels"]] for role, name in splits.items()}
    origin = _origin(place, pairs, None)
    why = "another is the test set" if "test" in splits else "it has no labels"
    unused = [file for file in files.values() if file not in origin.files]
    return origin.with_notes({f"{file} is not used: {why}.": [file] for file in unused})


def _origin(
    place: Path, pairs: Mapping[str, Sequence[Path]], class_names: tuple[str, ...] | None
) -> Origin:
    def read() -> Dataset:
        splits = {name: _split(x, y, class_names) for name, (x, y) in pairs.items()}
        if class_names:
            return Dataset(splits["train"], splits["test"], class_names)
        x = {name: split.x for name, split in splits.items()}
        return assemble(str(place), x, {f"y_{name}": split.y for name, split in splits.items()})

    return Origin(place, [path for pair in pairs.values() for path in pair], read)


def _split(images: Path, labels: Path, class_names: tuple[str, ...] | None) -> Split:
    x, y = _read_idx(images, 3), _read_idx(labels, 1)
    if len(x) != len(y):
        raise InputError(f"{images} has {len(x)} images, but {labels} has {len(y)} labels.")
    if class_names and y.max() >= len(class_names):
        raise InputError(f"{labels} holds the label {y.max()}, but they should run from 0 to 9.")
    return Split(x[..., None], y.astype(np.int32))


def _read_idx(path: Path, rank: int) -> np.ndarray:
    with open_unzipped(path) as file:
        if file.read(4) != bytes([0, 0, 8, rank]):
            raise InputError(f"{path} is not an IDX file of bytes in {rank} dimensions.")
        shape = struct.unpack(f">{rank}I", file.read(4 * rank))
        check_memory(path, size := math.prod(shape))
        values = np.frombuffer(file.read(size + 1), np.uint8)
        if len(values) != size or not size:
            held = "more" if len(values) > size else len(values)
            raise ValueError(f"it holds {held} values, not {size or 'at least 1'}")
        return values.reshape(shape)
