"""A folder of images for each class, with or without train/ and test/ above them."""

import os
import re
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
    train, *tests = map(_unwrapped, _splits(_unwrapped(root), notes))
    splits = {"train": classes(train, notes)}
    if len(splits["train"]) == 1:
        raise InputError(
            f"{train} has the one class {next(iter(splits['train']))!r}, and needs a folder for "
            "each of two or more. If a CSV file has the labels, name that file."
        )
    for test in tests:  # A competition's is one heap of images.
        labelled = any(_name(folder) in splits["train"] for folder in listing(test)[0])
        if "test" not in splits and labelled:
            splits["test"] = classes(test, notes)
        else:
            why = "another is the test set" if labelled else "it has no folders of these classes"
            notes.append(f"{test} is not used: {why}.")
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

    return Origin(place, [*[place] * place.is_file(), *every], read)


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
    inside = {frozenset(map(_name, listing(folder)[0])) for folder in folders}
    if len(folders) > 1 and len(inside) == 1 and len(shared := sorted(*inside)) > 1:
        raise InputError(
            f"The layout of {parent} is ambiguous: each of {folders[0].name}, {folders[1].name}, "
            f"... holds {shared[0]}, {shared[1]}, ..., and either could be the classes. Name one "
            "of those folders, or list the files with their labels in a CSV file."
        )
    found: Classes = {}
    others = []
    for folder in folders:
        files = sorted(_walk(folder), key=lambda file: labels.natural(file.as_posix()))
        others += [file for file in files if not images.is_image(file)]
        if (name := _name(folder)) in found:
            raise InputError(f"{parent} is ambiguous: two of its folders are named {name!r}.")
        found[name] = list(filter(images.is_image, files))
        if not found[name]:
            raise InputError(f"The class {folder} is empty: it has no images. Fill or remove it.")
    if others:
        notes.append(
            f"Files of other types were left out: {len(others):,}, such as {others[0]}. "
            f"The types that are read: {images.FORMATS}."
        )
    return {name: found[name] for name in labels.in_order(found)}


def _splits(root: Path, notes: list[str]) -> list[Path]:
    """The training folder, and then any others in the order in which they serve as a test set."""
    folders, names = listing(root)[0], (*TRAIN_NAMES, *TEST_NAMES)
    words = {folder: re.findall("[a-z]+", folder.name.lower()) for folder in folders}
    rank = {f: min(map(names.index, own)) for f in folders if (own := set(words[f]) & set(names))}
    # "train" may as well be a class, beside "bus". A split has folders in it and no images.
    if not any(map(_only_folders, rank)) and any(f.name.lower() not in names for f in folders):
        return [root]
    named = sorted(rank, key=rank.__getitem__)
    strays = [f for f in folders if f not in rank and any(map(images.is_image, _walk(f)))]
    if sum(rank[f] < len(TRAIN_NAMES) for f in named) != 1 or len(strays) >= min(2, len(named)):
        raise InputError(
            f"The layout of {root} is ambiguous: it has {', '.join(f.name for f in folders[:9])}. "
            "It should hold either a folder for each class, or one train/ and maybe test/."
        )
    notes += [f"{folder} is not used: it is named neither train nor test." for folder in strays]
    return named


def _unwrapped(folder: Path) -> Path:
    """Unzipping often leaves a folder within a folder."""
    for _ in range(3):
        inner = listing(folder)[0]
        if len(inner) == 1 and _only_folders(folder) and listing(inner[0])[0]:
            folder = inner[0]
    return folder


def _only_folders(folder: Path) -> bool:
    folders, files = listing(folder)
    return bool(folders) and not any(map(images.is_image, files))


def _name(folder: Path) -> str:
    return labels.composed(folder.name).strip()


def _walk(folder: Path, above: frozenset[str] = frozenset()) -> Iterator[Path]:
    """Links are followed, but not round in a circle."""
    if (real := os.path.realpath(folder)) not in above:
        folders, files = listing(folder)
        yield from files
        for inner in folders:
            yield from _walk(inner, above | {real})
