"""Mini-ImageNet in its four published formats. Each gives the classes in the order of their names.

Its few-shot splits share no class, so they are merged and split anew. A split by image is kept.
"""

import re
from collections.abc import Mapping, Sequence, Sized
from pathlib import Path

import numpy as np

from jaxcl.data.dataset import Dataset, Origin, Split, rank_in_class
from jaxcl.data.files import check_memory, first_file, listing, note_unused, open_to_load, walk
from jaxcl.data.inputs import Inputs, select
from jaxcl.data.readers import pickles
from jaxcl.data.readers.assembly import assemble
from jaxcl.data.readers.images import decoding, folder_tree, folders
from jaxcl.data.readers.images.decoding import Shape
from jaxcl.data.readers.images.finder import ImageFinder, check_listed_once
from jaxcl.data.readers.tables import csv_files, examples, parquet
from jaxcl.data.settings import Reading
from jaxcl.errors import InputError

SIDE = 84

Classes = dict[str, list[Path]]


def locate(folder: Path, side: int | None) -> Origin | None:
    files = list(walk(folder))
    shape = Shape(side or SIDE, side or SIDE, 3)
    found = _from_lists(folder, shape) or _from_pickles(folder) or _from_parquet(folder, shape)
    found = found or _from_class_folders(folder, files, shape)
    return found and note_unused(found, folder, files)


def _from_lists(folder: Path, shape: Shape) -> Origin | None:
    lists = {folder / f"{split}.csv": split for split in ("train", "val", "test")}
    if not all(path.is_file() for path in lists):
        return None
    data = Reading(image_size=shape.height)
    tables = [csv_files.read(path, data) for path in lists]
    for table in tables:
        if table.frame.empty or not {"filename", "label"} <= set(table.kept):
            raise InputError(f"{table.path} needs rows under the columns filename and label.")
    labels = [table.texts("label") for table in tables]
    if sum(len(set(own)) for own in labels) > len(set().union(*labels)):  # It is split by image.
        return examples.locate(folder, lists, data, ImageFinder(folder, None))
    listed = [(table, table.texts("filename")) for table in tables]
    check_listed_once(listed)
    by_class: dict[str, list[str]] = {}
    for (table, names), own in zip(listed, labels, strict=True):
        for row, name in enumerate(names):
            if "/" in name or "\\" in name:
                raise InputError(f"{table.where(row)}: {name!r} must be the bare name of an image.")
            by_class.setdefault(own[row], []).append(name)
    files = {label: _listed_files(folder, label, sorted(own)) for label, own in by_class.items()}
    return _from_files(folder, files, shape, *lists)


def _listed_files(folder: Path, label: str, names: list[str]) -> list[Path]:
    """Find a class's images: in one flat folder, in folders by class, or in ImageNet's train/."""
    places = [folder / inner for inner in ("images", "")]
    places += [split / label for split in (folder / "images", *_split_folders(folder), folder)]
    for place in places:
        if first_file(place, names[0]):
            return [place / name for name in names]
    # There, the last four digits of a listed name are a rank among the class's numbered files.
    matches = (re.fullmatch(r"n\d+_(\d+)", f.stem) for f in listing(folder / "train" / label)[1])
    numbered = sorted((int(match[1]), match[0]) for match in matches if match)
    ranks = [re.fullmatch(r"n\d+(\d{4})\.\w+", name) for name in names]
    if all(rank and 1 <= int(rank[1]) <= len(numbered) for rank in ranks):
        stems = [numbered[int(rank[1]) - 1][1] for rank in ranks if rank]
        return [folder / "train" / label / f"{stem}.JPEG" for stem in stems]
    return [folder / "images" / name for name in names]


def _split_folders(folder: Path) -> list[Path]:
    parents = folder, folder / "processed_images"
    names = "train", "val", "validation", "test"
    return [parent / name for parent in parents for name in names if (parent / name).is_dir()]


def _from_class_folders(folder: Path, files: Sequence[Path], shape: Shape) -> Origin | None:
    root = next((split.parent for split in _split_folders(folder)), folder)
    files = [file for file in files if file.is_relative_to(root)]
    pictures = [file for file in files if decoding.is_image(file) and file.parent != root]
    if not pictures:
        return None
    places = folder_tree.places(root, pictures, None)
    by_class: Classes = {}
    for place in places:
        if place.levels:
            by_class.setdefault(place.levels[0].name, []).extend(place.images)
    splits = {(place.levels[0].name, place.split) for place in places if place.levels}
    if len(splits) > len(by_class) or len(by_class) < 2:  # Its owner has split it by image.
        return folders.locate(root, files, places, Reading(image_size=shape.height))
    return _from_files(folder, {name: sorted(own) for name, own in by_class.items()}, shape)


def _from_files(folder: Path, files: Classes, shape: Shape, *lists: Path) -> Origin:
    paths = [path for name in sorted(files) for path in files[name]]
    x = decoding.decode_lazily(paths, shape, as_seen=False)
    return Origin(folder, [*lists, *paths], lambda: _last_sixth(folder, x, files))


def _from_pickles(folder: Path) -> Origin | None:
    spellings = ["train"], ["validation", "val"], ["test"]
    names = ([f"mini-imagenet-cache-{split}.pkl" for split in own] for own in spellings)
    paths = list(filter(None, (first_file(folder, *own) for own in names)))
    if len(paths) < len(spellings):
        return None

    def read() -> Dataset:
        by_class: dict[str, np.ndarray] = {}
        for path in paths:
            with open_to_load(path) as file:
                x, rows = pickles.entries(file, "image_data", "class_dict")
                if x.dtype != np.uint8 or x.shape[1:] != (SIDE, SIDE, 3):
                    raise ValueError(f"its images are {x.dtype} of shape {x.shape}")
                for name, indices in rows.items():
                    if pickles.text(name) in by_class:
                        raise ValueError(f"class {pickles.text(name)} is in another file too")
                    by_class[pickles.text(name)] = np.asarray(x)[indices]
        x = np.concatenate([by_class[name] for name in sorted(by_class)])
        return _last_sixth(folder, x, by_class)

    return Origin(folder, paths, read)


def _from_parquet(folder: Path, shape: Shape) -> Origin | None:
    """Find timm's train and validation, of 500 and 100 a class. Its test is from ImageNet's."""
    names = "train", "validation"
    train, test = (sorted(folder.glob(f"**/{name}-*-of-*.parquet")) for name in names)
    if not train or not test:
        return None
    parquet.check_shards(train, "train")
    parquet.check_shards(test, "validation")

    def read() -> Dataset:
        x, y = _read_parquet(train, shape)
        x_test, y_test = _read_parquet(test, shape)
        return assemble(str(folder), {"train": x, "test": x_test}, {"y_train": y, "y_test": y_test})

    return Origin(folder, [*train, *test], read)


def _read_parquet(paths: Sequence[Path], shape: Shape) -> tuple[Inputs, np.ndarray]:
    """Return images and labels, sorted by label and then by file name as in the other forms."""
    labels: list[str] = []
    names: list[str] = []
    for path in paths:
        labels += parquet.read(path, Reading()).texts("label")
        with parquet.open_file(path) as file:
            names += [cell["path"] or "" for cell in file.read(["image.path"])[0].to_pylist()]
    check_memory(paths[0].parent, len(labels) * int(np.prod(shape)))
    x = decoding.decode_lazily(parquet.embedded_images(paths, "image"), shape, as_seen=False)
    order = np.lexsort((names, labels))
    return select(np.asarray(x), order), np.array(labels)[order]


def _last_sixth(folder: Path, x: Inputs, by_class: Mapping[str, Sized]) -> Dataset:
    """Test on the last sixth of each class. `x` has the classes in the order of their names."""
    names = tuple(sorted(by_class))
    sizes = np.array([len(by_class[name]) for name in names])
    is_even = sizes.min() == sizes.max()
    is_whole = len(names) == 100
    found = f"{folder} has {len(names)} classes of up to {sizes.max()} images"
    found += "" if is_even else f", with only {sizes.min()} of class {names[sizes.argmin()]!r}"
    found += ". Mini-ImageNet has 100 classes of equal size."
    # A list that was cut short has uneven classes. One that was reduced on purpose does not.
    if sizes.min() < 6 or not (is_even or is_whole):
        raise InputError(f"{found} A class needs 6. Is a label misspelt, or a file cut short?")
    y = np.repeat(np.arange(len(names), dtype=np.int32), sizes)
    is_test = rank_in_class(y) >= (sizes - sizes // 6)[y]
    dataset = Dataset(Split(x, y).take(~is_test), Split(x, y).take(is_test), names)
    return dataset if is_even and is_whole else dataset.with_notes(found)
