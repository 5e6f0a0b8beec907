"""Read images whose folders give their classes and ids, with any lists that lie beside them."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxcl.data import labels
from jaxcl.data.dataset import Dataset, Origin
from jaxcl.data.files import matches, relative_name
from jaxcl.data.readers import splits
from jaxcl.data.readers.assembly import assemble_images
from jaxcl.data.readers.images import decoding, folder_tree
from jaxcl.data.readers.images.finder import ImageFinder
from jaxcl.data.readers.images.folder_tree import ImageFolder
from jaxcl.data.readers.tables import examples
from jaxcl.data.settings import Reading
from jaxcl.errors import InputError, some

Labelled = dict[Path, tuple[str, ...]]  # Each image's name at each level of the layout.


class ImageList(NamedTuple):
    path: Path
    labels: dict[Path, str]  # Empty if it has none.
    splits: dict[Path, str]  # Likewise.
    signs: list[str]


def locate(
    root: Path, files: Sequence[Path], places: Sequence[ImageFolder], data: Reading
) -> Origin:
    """Label and split the images of `places`. `files` are all under `root` that may be used."""
    layout = (data.layout or "class").split("/")
    level = layout.index("class")
    training = [place for place in places if place.split == "train"]
    try:
        train = _label_images(root, training, layout)
        classes = {names[level] for names in train.values()}
        if len(classes) < 2:
            has = f"the one class {classes.pop()!r}" if classes else "only folders of test images"
            raise InputError(f"{root} has {has}, and needs a folder for each of two or more.")
        if not data.layout:
            folder_tree.check_classes_by_name(root, training)
    except InputError as error:
        raise InputError(f"{error} If a list has the labels, make that the source.") from None
    folder_tree.check_none_lost(root, {place.levels[level] for place in training}, files, data)
    if not matches("masks", data.trust):
        folder_tree.check_no_masks(root, training, level)
    listed = list(_lists_beside(root, files, data))
    in_split = {image: place.split for place in places for image in place.images}
    # A class may be named test once the layout says that it is one.
    skipped = classes if data.layout else ()
    named = {
        image: splits.in_path([p for p in image.parts[len(root.parts) :] if p not in skipped])
        for image in train
    }
    labelled = train | _label_held_out(root, places, classes, layout, listed)
    if not data.layout:
        _check_labels_agree(root, labelled, listed, data)
    if data.split == "names":
        in_split |= {image: split or "train" for image, split in named.items()}
    elif data.split != "random":
        in_split |= _listed_splits(listed, {image: in_split[image] for image in labelled})
    chosen = splits.choose({in_split[image] for image in labelled})
    by_role = {
        role: {image: own for image, own in labelled.items() if in_split[image] == split}
        for role, split in chosen.items()
    }
    signs = [sign for each in listed for sign in each.signs]
    if splits.divide(named.values()):
        signs.append(splits.NAMES_SIGN)
    if not data.layout:
        signs += folder_tree.signs_of_groups(training)
    read = [each.path for each in listed if each.labels or each.splits]
    used = list(itertools.chain(read, *by_role.values()))
    return Origin(root, used, lambda: _dataset(root, by_role, data), signs=signs)


def _lists_beside(root: Path, files: Sequence[Path], data: Reading) -> Iterator[ImageList]:
    """Read each table near the top that names some of the images."""
    finder = ImageFinder(root, None, files)
    tables = list(filter(examples.is_table, files))
    # A file that is named after an image describes that one, as its bounding boxes do.
    stems = {file.stem for file in files if decoding.is_image(file)} if tables else set()
    for path in tables:
        is_near = root in path.parents[: 1 if path.suffix.lower() == ".txt" else 2]
        is_named = splits.named_in(path.stem) and path.stem not in stems
        if (is_near or is_named) and "submission" not in path.name.lower():
            try:
                yield from _read_list(path, finder, data)
            except InputError as error:
                if is_named or path.suffix.lower() != ".txt":  # Any other may be no table at all.
                    remedy = f"To do without it, set data.exclude={path.name}."
                    raise InputError(f"{error} {remedy}") from error


def _read_list(path: Path, finder: ImageFinder, data: Reading) -> Iterator[ImageList]:
    named = splits.named_in(path.stem)
    if named in splits.LOOSE_NAMES and not splits.is_split(path.stem):  # As eval_results.csv is.
        named = None
    table = examples.read_table(path, data, head=True)
    column = table.file_column()
    names = table.frame[column].dropna().astype(str) if column else ()
    if not any(finder.candidates(path.parent, name) for name in names):
        return
    table = examples.read_table(path, data)
    found = table.label_columns()
    rows = len(table.frame)
    labels = table.texts(found[0]) if len(found) == 1 else []
    in_splits = table.row_splits() or ([named] * rows if named else [])
    images = []
    if labels or in_splits:
        images = finder.images(table, labels or [""] * rows, in_splits or [""] * rows)
    label_of = dict(zip(images, labels, strict=False))
    split_of = dict(zip(images, in_splits, strict=False))
    yield ImageList(path, label_of, split_of, [] if in_splits else table.signs())


def _label_images(root: Path, places: Sequence[ImageFolder], layout: Sequence[str]) -> Labelled:
    labelled: Labelled = {}
    for place in places:
        if len(place.levels) >= len(layout):
            labelled |= dict.fromkeys(place.images, place.names[: len(layout)])
            continue
        image = place.images[0]
        if len(layout) > 1:
            raise InputError(
                f"data.layout={'/'.join(layout)} needs {len(layout)} levels of folders besides "
                f"the splits, and {image} has {len(place.levels)}."
            )
        if not any(other.levels for other in places):
            raise InputError(f"{image.parent} has images, but no folders of classes.")
        raise InputError(
            f"The layout of {image.parent} is ambiguous: {image.name} is in no class's folder. "
            f"If it is no example, set data.exclude={relative_name(root, image)}."
        )
    return labelled


def _label_held_out(
    root: Path,
    places: Sequence[ImageFolder],
    classes: set[str],
    layout: Sequence[str],
    listed: Sequence[ImageList],
) -> Labelled:
    """Label the other splits by their folders, or else by a list. A competition's has neither."""
    given = {image: label for each in listed for image, label in each.labels.items()}
    labelled: Labelled = {}
    for split in splits.TEST_NAMES:
        own = [place for place in places if place.split == split]
        folders = {place.names[0] for place in own if place.levels}
        in_list = {image: given[image] for place in own for image in place.images if image in given}
        if any(classes.intersection(place.names) for place in own):
            labelled |= _label_images(root, own, layout)
        elif len(layout) == 1 and classes.intersection(in_list.values()):
            labelled |= {image: (label,) for image, label in in_list.items()}
        elif not labelled and (len(folders) > 1 or in_list):
            raise InputError(
                f"In {root}, {split} has the classes {some(sorted(in_list.values() or folders))}, "
                f"and train has {some(sorted(classes))}. A test set needs the same names. To do "
                "without it, name its folder in data.exclude."
            )
    return labelled


def _check_labels_agree(
    root: Path, labelled: Labelled, listed: Sequence[ImageList], data: Reading
) -> None:
    """Refuse a list with other classes: the folders may be only the shards of a download."""
    for each in listed:
        pairs = {(labelled[f][0], label) for f, label in each.labels.items() if f in labelled}
        ours, theirs = ({pair[i] for pair in pairs} for i in (0, 1))
        if len(theirs) > 1 and len(pairs) > min(len(ours), len(theirs)):
            setting = f"source={each.path}"
            if splits.named_in(each.path.stem) and len(listed) > 1:
                setting = f"label_column={examples.read_table(each.path, data).label_column()}"
            raise InputError(
                f"The layout of {root} is ambiguous. If {each.path.name} has the classes "
                f"({some(sorted(theirs))}), set data.{setting}. If the folders are the classes "
                f"({some(sorted(ours))}), set data.layout=class."
            )


def _listed_splits(listed: Sequence[ImageList], by_folder: dict[Path, str]) -> dict[Path, str]:
    """Return each image's split where only the lists give one, and refuse a contradiction."""
    has_own = set(by_folder.values()) != {"train"}
    found = {split for each in listed for split in each.splits.values()}
    tested = "test" if has_own else splits.choose(found).get("test")
    merged = dict(by_folder) if has_own else {}
    for each in listed:
        for image, split in each.splits.items():
            both = {split, merged.get(image, split)}
            if both == {"train", tested}:
                raise InputError(
                    f"{image} is for {split} in {each.path.name}, and not by its folder or another "
                    f"list. To do without that list, set data.exclude={each.path.name}."
                )
            merged[image] = splits.choose(both).get("test", "train")
    if has_own or not tested:
        return {}
    return dict.fromkeys(by_folder, "unlisted" if "train" in found else "train") | merged


def _dataset(root: Path, by_split: dict[str, Labelled], data: Reading) -> Dataset:
    """Make the data set, with each split's files sorted by class and then by path."""
    layout = (data.layout or "class").split("/")
    level = layout.index("class")
    files = {}
    columns = {}
    for split, images in by_split.items():
        classes = labels.sort_names({levels[level] for levels in images.values()})
        order = {name: i for i, name in enumerate(classes)}
        keys = {f: (order[images[f][level]], labels.natural_key(f.as_posix())) for f in images}
        files[split] = sorted(keys, key=keys.__getitem__)
        for i, field in enumerate(layout):
            if field != "*" and (field, split) != ("task", "test"):
                key = f"{'y' if field == 'class' else field}_{split}"
                columns[key] = np.array([images[file][i] for file in files[split]])
    return assemble_images(root, files, columns, data)
