"""Read images whose folders give their classes, and maybe their split, domain, group and task."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxcl.data import labels
from jaxcl.data.dataset import Notes, Origin
from jaxcl.data.readers import inventory, names
from jaxcl.data.readers.assembly import TEST_NAMES
from jaxcl.data.readers.images import (
    decoding,
    folder_checks,
    folder_levels,
    image_files,
    lists_beside,
)
from jaxcl.data.readers.images.folder_levels import Place
from jaxcl.data.readers.images.folder_tree import Folder, some
from jaxcl.data.settings import Data
from jaxcl.errors import InputError

Labelled = dict[Path, tuple[str, ...]]  # Each image's name at each level of the layout.


class Reading(NamedTuple):
    origin: Origin
    own_test_set: bool  # The folders themselves set one apart.


def read(root: Path, files: Sequence[Path], data: Data) -> Reading:
    """`files` are all those under `root` that may be used, and some are images."""
    layout = (data.layout or "class").split("/")
    pictures, level = list(filter(decoding.is_image, files)), layout.index("class")
    lists = lists_beside.Lists(root, files, data)
    places, found, odd = folder_levels.places(root, pictures, data.layout)
    training = [place for place in places if not place.held_out]
    if not data.layout:
        folder_checks.check_one_reading(root, training)
    train = _label_images(root, training, layout, lists)
    classes = {levels[level] for levels in train.values()}
    if len(classes) < 2:
        has = f"the one class {classes.pop()!r}" if classes else "only folders of test images"
        raise InputError(
            f"{root} has {has}, and needs a folder of training images for each of two or more "
            f"classes. {lists.advice()}"
        )
    if not data.layout:
        folder_checks.check_class_names(root, classes, odd, lists.advice)
    folder_checks.check_class_folders(root, training, level, data.exclude)
    doubts = folder_checks.doubts(training, layout, bool(data.layout), odd)
    notes = {**found, **dict.fromkeys(doubts, ())}
    test, unused = _test_set(root, [p for p in places if p.held_out], classes, layout, lists)
    own_test_set = bool(test)
    if not data.layout:
        class_of = {file: levels[level] for file, levels in (train | test).items()}
        lists.check_agreement(class_of, own_test_set)
    if own_test_set:
        lists.check_none_tested(train)
    else:
        trained, tested, unused_too = lists.split(list(train))
        train, test = ({file: train[file] for file in part} for part in (trained, tested))
        unused = {**unused, **unused_too}
    images, columns = _tabulate({"train": train} | ({"test": test} if test else {}), layout)
    used = list(itertools.chain(lists.used, *images.values()))
    origin = Origin(root, used, lambda: image_files.dataset(root, images, columns, data.image_size))
    return Reading(origin.with_notes({**notes, **unused}), own_test_set)


def _label_images(
    root: Path, places: Sequence[Place], layout: Sequence[str], lists: lists_beside.Lists
) -> Labelled:
    for place in (place for place in places if len(place.levels) < len(layout)):
        folder, name = place.images[0].parent, inventory.relative_name(root, place.images[0])
        if len(layout) > 1:
            raise InputError(
                f"data.layout={'/'.join(layout)} needs {len(layout)} levels of folders besides "
                f"the splits, and {place.images[0]} has {len(place.levels)}."
            )
        if not any(other.levels and other.split is place.split for other in places):
            raise InputError(f"{folder} has images, but no folders of classes. {lists.advice()}")
        raise InputError(
            f"The layout of {folder} is ambiguous: {place.images[0].name} is in no class's folder. "
            f"If it is no example, set data.exclude={name}. {lists.advice()}"
        )
    labelled: Labelled = {}
    for place in places:
        levels = tuple(folder.name for folder in place.levels[: len(layout)])
        labelled |= dict.fromkeys(place.images, levels)
    return labelled


def _test_set(
    root: Path,
    held_out: Sequence[Place],
    classes: set[str],
    layout: Sequence[str],
    lists: lists_beside.Lists,
) -> tuple[Labelled, Notes]:
    """Use the first split in `TEST_NAMES` that has labels. A competition's test set has none."""
    by_split: dict[Folder, list[Place]] = {}
    for place in held_out:
        by_split.setdefault(place.split or Folder(root), []).append(place)
    test: Labelled = {}
    chosen: dict[Path, str | None] = {}  # Each class or domain may have its own splits.
    unused: dict[tuple[str, str], list[Folder]] = {}
    for split in sorted(by_split, key=lambda f: TEST_NAMES.index(names.split_of(f.name))):
        places, kind = by_split[split], names.split_of(split.name)
        if split.path.parent in chosen or set(chosen.values()) - {kind}:
            unused.setdefault((split.name, "another is the test set"), []).append(split)
            continue
        if any(folder.name in classes for place in places for folder in place.levels):
            found = _label_images(root, places, layout, lists)
        else:
            listed = lists.labels_in(split, classes) if len(layout) == 1 else {}
            found = {file: (label,) for file, label in listed.items()}
        if found:
            test, chosen[split.path.parent] = test | found, kind
        else:
            unused.setdefault((split.name, "it has no folders of these classes"), []).append(split)
    others = list(dict.fromkeys(place.levels[0].name for place in held_out if place.levels))
    if not test and len(others) > 1:
        split = next(iter(by_split))
        raise InputError(
            f"{split.path} has the folders {some(others)}, and the training classes are "
            f"{some(sorted(classes))}. A test set needs the same names. To have one split off the "
            f"training images instead, set data.exclude={split.name}."
        )
    notes = {}
    for (_, why), folders in unused.items():
        more = f" The same goes for {len(folders) - 1:,} more of its name." if folders[1:] else ""
        files = [file for folder in folders for file in folder.every_image()]
        notes[f"{folders[0].path} is not used: {why}.{more}"] = files
    return test, notes


def _tabulate(
    splits: Mapping[str, Labelled], layout: Sequence[str]
) -> tuple[dict[str, list[Path]], dict[str, np.ndarray]]:
    """Each split's files, sorted by class and then by path, and their columns for `assemble`."""
    level, files, columns = layout.index("class"), {}, {}
    for split, images in splits.items():
        classes = labels.sort_names({levels[level] for levels in images.values()})
        order = {name: i for i, name in enumerate(classes)}
        keys = {f: (order[images[f][level]], labels.natural_key(f.as_posix())) for f in images}
        files[split] = sorted(keys, key=keys.__getitem__)
        for i, field in enumerate(layout):
            if field != "*" and (field, split) != ("task", "test"):
                key = f"{'y' if field == 'class' else field}_{split}"
                columns[key] = np.array([images[file][i] for file in files[split]])
    return files, columns
