"""Mini-ImageNet in its four published formats. Each gives the classes in the order of their names.

Its few-shot splits are merged and split anew, which must never happen to a user's own split. So a
path is read here only if it has the benchmark's name or its classes.
"""

import contextlib
import functools
import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence, Sized
from pathlib import Path

import numpy as np

from jaxcl.data.dataset import Dataset, Origin, Split, rank_in_class
from jaxcl.data.files import check_memory, first, listing, open_to_load
from jaxcl.data.inputs import Inputs, select
from jaxcl.data.readers import inventory, pickles
from jaxcl.data.readers.images import decoding, folder_levels, image_folders, image_lists
from jaxcl.data.readers.images.decoding import Embedded, Shape
from jaxcl.data.readers.images.image_finder import Finder
from jaxcl.data.readers.tables import parquet
from jaxcl.data.readers.tables.csv_files import Row, read_rows
from jaxcl.data.settings import Data
from jaxcl.errors import InputError

SIDE = 84
# Of its 100 WordNet ids in order, each on a line.
_CLASSES_SHA256 = "01be89a8f69ce3bf1f361d701c84ba5eb3b73993fdc56f30641256103dc45e57"
_TIMM_ROWS = [50_000, 10_000]

Classes = dict[str, list[Path]]


def locate(folder: Path, side: int | None) -> Origin | None:
    """Find it for `data.source=mini_imagenet`."""
    files, shape = list(inventory.walk(folder)), _shape(side)
    found = _from_lists(folder, shape) or _from_pickles(folder) or _from_parquet(folder, shape)
    found = found or _from_class_folders(folder, files, shape)
    return found and inventory.note_unused(found, folder, files)


def recognise(folder: Path, files: Sequence[Path], data: Data) -> Origin | None:
    """Tell whether a user's path, which may hold anything, is Mini-ImageNet."""
    shape = _shape(data.image_size)
    named = "miniimagenet" in re.sub(r"[\W_]", "", folder.name.lower())
    if _are_few_shot(_listed_classes(folder), named):
        return _from_lists(folder, shape)
    if found := _from_pickles(folder):
        return found
    if (shards := _shards(folder)) and (named or _is_timms(shards)):
        return _from_parquet(folder, shape)
    classes = [{inner.name for inner in listing(split)[0]} for split in _split_folders(folder)]
    return _from_class_folders(folder, files, shape) if _are_few_shot(classes, named) else None


def _are_few_shot(splits: Sequence[set[str]], named: bool) -> bool:
    """Whether splits with these classes are the benchmark's three few-shot splits."""
    proved = named or _are_its_classes(set().union(*splits))
    return len(splits) == 3 and all(splits) and _are_disjoint(splits) and proved


def _are_disjoint(splits: Sequence[set[str]]) -> bool:
    return sum(map(len, splits)) == len(set().union(*splits))


def _are_its_classes(names: Iterable[str]) -> bool:
    text = "".join(f"{name}\n" for name in sorted(names))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest() == _CLASSES_SHA256


def _is_timms(shards: Sequence[Sequence[Path]]) -> bool:
    if not _are_its_classes(parquet.schema(shards[0][0]).class_names.get("label", ())):
        return False
    return [sum(parquet.schema(path).rows for path in split) for split in shards] == _TIMM_ROWS


def _lists(folder: Path) -> dict[Path, str]:
    lists = {folder / f"{split}.csv": split for split in ("train", "val", "test")}
    return lists if all(path.is_file() for path in lists) else {}


def _listed_classes(folder: Path) -> list[set[str]]:
    with contextlib.suppress(InputError):  # Any other table is left to the general reader.
        lists = (read_rows(path, "filename", "label") for path in _lists(folder))
        return [{row.cells["label"] for row in rows} for rows in lists]
    return []


def _shape(side: int | None) -> Shape:
    return Shape(side or SIDE, side or SIDE, 3)


def _from_lists(folder: Path, shape: Shape) -> Origin | None:
    if not (lists := _lists(folder)):
        return None
    if not _are_disjoint(_listed_classes(folder)):  # Split by image: its owner has chosen.
        return image_lists.locate(folder, lists, Data(image_size=shape.height), Finder(folder))
    by_class: dict[str, list[Row]] = {}
    listed: dict[str, Row] = {}
    for path in lists:
        if not (rows := read_rows(path, "filename", "label")):
            raise InputError(f"{path} lists no images.")
        for row in rows:
            file = row.cells["filename"]
            if "/" in file or "\\" in file:
                raise InputError(f"{row.where}: {file!r} must be the bare name of an image.")
            image_lists.check_listed_once(listed, file, row, file)
            by_class.setdefault(row.cells["label"], []).append(row)
    notes = _irregular(f"The CSV files in {folder} list", by_class)
    files = {name: _listed_files(folder, name, rows) for name, rows in by_class.items()}
    found = _from_files(folder, files, shape, notes)
    return found._replace(files=[*lists, *found.files])


def _listed_files(folder: Path, label: str, rows: list[Row]) -> list[Path]:
    """Find a class's images: in one flat folder, in folders by class, or in ImageNet's train/."""
    names = sorted(row.cells["filename"] for row in rows)
    places = [folder / inner for inner in ("images", "")]
    places += [split / label for split in (folder / "images", *_split_folders(folder), folder)]
    for place in places:
        if first(place, names[0]):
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
    parents, names = (folder, folder / "processed_images"), ("train", "val", "validation", "test")
    return [parent / name for parent in parents for name in names if (parent / name).is_dir()]


def _from_class_folders(folder: Path, files: Sequence[Path], shape: Shape) -> Origin | None:
    root = next((split.parent for split in _split_folders(folder)), folder)
    files = [file for file in files if file.is_relative_to(root)]
    pictures = [file for file in files if decoding.is_image(file) and file.parent != root]
    if not pictures:
        return None
    places, notes, _ = folder_levels.places(root, pictures, None)
    by_class: Classes = {}
    splits = set()
    for place in (place for place in places if place.levels):
        by_class.setdefault(place.levels[0].name, []).extend(place.images)
        splits.add((place.levels[0].name, place.split))
    if len(splits) > len(by_class) or len(by_class) < 2:  # Its owner has split it by image.
        return image_folders.read(root, files, Data(image_size=shape.height)).origin
    by_class = {name: sorted(paths) for name, paths in by_class.items()}
    irregular = _irregular(f"{folder} holds", by_class)
    return _from_files(folder, by_class, shape, irregular).with_notes(notes)


def _from_files(folder: Path, files: Classes, shape: Shape, notes: list[str]) -> Origin:
    names = sorted(files)
    paths = [path for name in names for path in files[name]]
    sizes = {name: len(files[name]) for name in names}
    x = decoding.decode_lazily(paths, shape, as_seen=False)
    return Origin(folder, paths, lambda: _last_sixth(x, sizes).with_notes(*notes))


def _from_pickles(folder: Path) -> Origin | None:
    spellings = ["train"], ["validation", "val"], ["test"]
    found = [first(folder, *(f"mini-imagenet-cache-{s}.pkl" for s in split)) for split in spellings]
    if len(paths := [path for path in found if path]) < len(found):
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
        notes, names = _irregular(f"The pickles in {folder} hold", by_class), sorted(by_class)
        x = np.concatenate([by_class[name] for name in names])
        return _last_sixth(x, {name: len(by_class[name]) for name in names}).with_notes(*notes)

    return Origin(folder, paths, read)


def _from_parquet(folder: Path, shape: Shape) -> Origin | None:
    """timm's train and validation are 500 and 100 a class. Its test is from ImageNet's own."""
    if not (shards := _shards(folder)):
        return None
    train, test = shards
    parquet.check_shards(train, "train")
    parquet.check_shards(test, "validation")

    def read() -> Dataset:
        x, labels = _read_parquet(train, shape)
        x_test, test_labels = _read_parquet(test, shape)
        names, numbers = np.unique([*labels, *test_labels], return_inverse=True)
        y, y_test = np.split(numbers.astype(np.int32), [len(labels)])
        return Dataset(Split(x, y), Split(x_test, y_test), tuple(names.tolist()))

    return Origin(folder, [*train, *test], read)


def _shards(folder: Path) -> list[list[Path]]:
    """The Parquet files of train and of validation, if there are both."""
    files = [*listing(folder)[1], *listing(folder / "data")[1]]
    found = [
        [path for path in files if re.fullmatch(rf"{split}-\d+-of-\d+(-\w+)?\.parquet", path.name)]
        for split in ("train", "validation")
    ]
    return found if all(found) else []


def _read_parquet(paths: Sequence[Path], shape: Shape) -> tuple[Inputs, list[str]]:
    """Images and labels, sorted by label and then by file name as in the other forms."""
    blocks: list[np.ndarray] = []
    keys: list[tuple[str, str]] = []
    for path in paths:
        schema = parquet.schema(path)
        if "image" not in schema.images or not (names := schema.class_names.get("label")):
            raise InputError(
                f"{path} lacks timm/mini-imagenet's columns: image, and label with class names."
            )
        with parquet.open_file(path) as table:
            check_memory(path, (len(keys) + schema.rows) * int(np.prod(shape)))
            for batch in table.iter_batches(256, columns=["image", "label"]):
                rows = batch.to_pylist()
                if not all(0 <= row["label"] < len(names) for row in rows):
                    raise ValueError(f"it has labels outside 0 to {len(names) - 1}")
                keys += [(names[row["label"]], row["image"]["path"] or "") for row in rows]
                files = [
                    Embedded(f"{image['path']} in {path}", functools.partial(bytes, image["bytes"]))
                    for image in (row["image"] for row in rows)
                ]
                blocks.append(decoding.decode_lazily(files, shape, as_seen=False)[:])
    order = sorted(range(len(keys)), key=keys.__getitem__)
    return select(np.concatenate(blocks), np.array(order)), [keys[row][0] for row in order]


def _last_sixth(x: Inputs, sizes: Mapping[str, int]) -> Dataset:
    """The few-shot splits are by class, so they are merged, and each class is split anew."""
    counts = np.array(list(sizes.values()))
    y = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    is_test = rank_in_class(y) >= (counts - counts // 6)[y]
    return Dataset(Split(x, y).take(~is_test), Split(x, y).take(is_test), tuple(sizes))


def _irregular(subject: str, by_class: Mapping[str, Sized]) -> list[str]:
    """Check the classes' sizes, and return any warning.

    A list that was cut short still parses, but has uneven classes. One that was reduced on purpose
    does not.
    """
    sizes = {name: len(images) for name, images in by_class.items()}
    rarest, most = min(sizes, key=sizes.__getitem__), max(sizes.values())
    even, whole = sizes[rarest] == most, len(sizes) == 100
    found = f"{subject} {len(sizes)} classes of up to {most} images"
    if not even:
        found += f", with only {sizes[rarest]} of class {rarest!r}"
    found += ". Mini-ImageNet has 100 classes of equal size."
    if sizes[rarest] < 6:
        raise InputError(f"{found} A class needs at least 6. Is a label misspelt?")
    if not even and not whole:
        raise InputError(f"{found} Is a file cut short?")
    return [] if even and whole else [found]
