"""A folder of images for each class, with or without train/ and test/ above them."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxcl.data import images, labels
from jaxcl.data.assembly import TEST_NAMES, TRAIN_NAMES, assemble
from jaxcl.data.dataset import Dataset, Origin
from jaxcl.data.files import listing
from jaxcl.errors import InputError

Classes = dict[str, list[Path]]


def locate(root: Path, side: int | None) -> Origin | None:
    if not holds_images(root):
        return None
    notes: list[str] = []
    splits = {name: classes(folder, notes) for name, folder in _splits(root, notes).items()}
    if len(splits["train"]) == 1:
        raise InputError(
            f"{root} has the one class {next(iter(splits['train']))!r}, and needs a folder for "
            "each of two or more. If they lie further down, name the folder that holds them."
        )
    files = {name: [f for own in split.values() for f in own] for name, split in splits.items()}
    columns = {
        f"y_{name}": np.repeat(list(split), [len(own) for own in split.values()])
        for name, split in splits.items()
    }
    return origin(root, files, columns, side, notes)


def origin(
    place: Path,
    files: Mapping[str, Sequence[Path]],
    columns: Mapping[str, np.ndarray],
    side: int | None,
    notes: Sequence[str],
) -> Origin:
    """Given each split's files, and the columns that `assemble` takes."""
    every = [file for own in files.values() for file in own]

    def read() -> Dataset:
        shape, resized = images.common_shape(every, side)
        x = {split: images.decoded(own, shape) for split, own in files.items()}
        return assemble(str(place), x, columns).noting(*notes, *resized)

    return Origin(place, [place, *every], read)


def holds_images(root: Path) -> bool:
    return any(images.is_image(file) for folder in listing(root)[0] for file in _walk(folder))


def classes(parent: Path, notes: list[str]) -> Classes:
    """The images anywhere under each folder of `parent`. Adds to `notes` what is passed over."""
    folders, loose = listing(parent)
    if stray := next(filter(images.is_image, loose), None):
        raise InputError(
            f"The layout of {parent} is ambiguous: {stray.name} is in no class's folder. "
            "Move it into one or away, or list the files with their labels in a CSV file."
        )
    if not folders:
        raise InputError(f"{parent} has no folders of classes.")
    found: Classes = {}
    others = []
    for folder in folders:
        files = sorted(_walk(folder), key=lambda file: labels.natural(file.as_posix()))
        others += [file for file in files if not images.is_image(file)]
        if (name := labels.composed(folder.name).strip()) in found:
            raise InputError(f"{parent} is ambiguous: two of its folders are named {name!r}.")
        found[name] = list(filter(images.is_image, files))
        if not found[name]:
            raise InputError(f"The class {folder} is empty: it has no images. Fill or remove it.")
    if others:
        notes.append(
            f"Files that are not images were left out: {len(others):,}, such as {others[0]}."
        )
    return {name: found[name] for name in labels.in_order(found)}


def _splits(root: Path, notes: list[str]) -> dict[str, Path]:
    folders = listing(root)[0]
    # "train" may as well be a class, beside "bus". A split has folders in it and no images.
    named = [f for f in folders if f.name.lower() in (*TRAIN_NAMES, *TEST_NAMES)]
    nested = [f for f in named if listing(f)[0] and not any(map(images.is_image, listing(f)[1]))]
    if not nested and len(named) < len(folders):
        return {"train": root}
    train = [folder for folder in named if folder.name.lower() in TRAIN_NAMES]
    strays = [f for f in folders if f not in named and any(map(images.is_image, _walk(f)))]
    if len(train) != 1 or strays:
        raise InputError(
            f"The layout of {root} is ambiguous: it has {', '.join(f.name for f in folders[:9])}. "
            "It should hold either a folder for each class, or one train/ and maybe test/."
        )
    tests = sorted(set(named) - set(train), key=lambda f: (TEST_NAMES.index(f.name.lower()), f))
    if tests[1:]:
        notes.append(f"{tests[1]} is not used: {tests[0].name} is the test set.")
    return dict(zip(("train", "test"), (*train, *tests), strict=False))


def _walk(folder: Path, above: frozenset[str] = frozenset()) -> Iterator[Path]:
    """Links are followed, but not round in a circle."""
    if (real := os.path.realpath(folder)) not in above:
        folders, files = listing(folder)
        yield from files
        for inner in folders:
            yield from _walk(inner, above | {real})
