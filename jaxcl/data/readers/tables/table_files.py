"""Choose a data set's tables or lists: one that is named, or one for each split in a folder."""

import collections
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from jaxcl.data.dataset import Origin
from jaxcl.data.files import listing
from jaxcl.data.readers import inventory, names
from jaxcl.data.readers.assembly import TEST_NAMES, TRAIN_NAMES
from jaxcl.data.readers.images import image_lists
from jaxcl.data.readers.images.image_finder import Finder
from jaxcl.data.readers.tables import csv_files, parquet, table_rows
from jaxcl.data.settings import Data
from jaxcl.errors import InputError

Splits = dict[str, list[Path]]
_BEFORE_NUMBER = "|".join((*TRAIN_NAMES, *TEST_NAMES, "data"))
# Writers may add a hash to the number, and Spark its codec too.
_SHARD = re.compile(
    rf"(?:\d+-of-|^|(?<![a-z])(?:part|shard|chunk)[-_.]?|({_BEFORE_NUMBER})[-_.])\d+"
    r"(?:-[0-9a-f]{8}[-0-9a-f]*)?(?:\.[a-z]\w*)*$"
)


def is_table(path: Path) -> bool:
    return path.suffix.lower() in csv_files.SUFFIXES or csv_files.is_parquet(path)


def locate_file(path: Path, data: Data) -> Origin:
    notes = []
    if image_lists.is_list(path, data):
        try:
            origin = image_lists.locate(path, {path: "train"}, data, Finder(path.parent))
        except InputError as error:
            raise InputError(f"{error}{image_lists.other_reading(path, data)}") from error
        notes += image_lists.notes_on_unlisted(origin)
    else:
        origin = table_rows.locate(path, {path: "train"}, data)
    beside = [f for f in listing(path.parent)[1] if f.suffix == path.suffix and f != path]
    if names.split_of(path.stem) and (others := [f.name for f in beside if names.split_of(f.stem)]):
        notes.append(
            f"Only {path} is read, and not {', '.join(others[:4])} beside it. To read each "
            "split that has labels from its own file, name their folder."
        )
    return origin.with_notes(dict.fromkeys(notes, ()))


def by_split(root: Path, files: Sequence[Path], data: Data) -> Splits | None:
    """The Parquet files, or else a labelled text file each for training and for testing."""
    found: Splits = collections.defaultdict(list)
    for path in filter(csv_files.is_parquet, files):
        found[_split(root, path) or ""].append(path)
    if found:
        return {"train": found[""]} if list(found) == [""] else dict(found)
    found = _texts_by_split(root, files, lambda path: _is_labelled(path, data))
    return found if len(found.get("train", ())) == 1 and len(found) > 1 else None


def check_training_table(root: Path, files: Sequence[Path], data: Data) -> None:
    """Where `by_split` finds nothing, say why: there are two, or it has no column of labels."""
    labelled = _texts_by_split(root, files, lambda path: _is_labelled(path, data))
    if "train" in labelled:
        _one_set(root, labelled, "train")
    elif named := _texts_by_split(root, files, lambda path: path.suffix != ".txt").get("train"):
        table_rows.header_of(named[0], data)


def names_images(path: Path, data: Data) -> bool:
    """Whether it is a Parquet file that describes the images beside it, and so is no data set."""
    return csv_files.is_parquet(path) and bool(image_lists.parquet_file_column(path, data))


def locate(root: Path, files: Sequence[Path], splits: Splits, data: Data) -> Origin:
    if "train" not in splits:
        only = next(path for paths in splits.values() for path in paths)
        raise InputError(f"{root} has no table named train. To read {only.name} alone, name it.")
    chosen, notes = dict.fromkeys(_one_set(root, splits, "train"), "train"), {}
    for split in (split for split in TEST_NAMES if split in splits):
        paths = splits[split]
        if set(chosen.values()) != {"train"}:
            notes[f"{_in_words(paths)} is not used: another is the test set."] = paths
        elif any(_is_labelled(path, data) for path in paths):
            chosen |= dict.fromkeys(_one_set(root, splits, split), split)
        else:
            notes[f"{_in_words(paths)} is not used: it has no labels."] = paths
    listed = [path for path in chosen if image_lists.is_list(path, data)]
    if not listed:
        return table_rows.locate(root, chosen, data).with_notes(notes)
    for path in (path for path in chosen if path not in listed):
        raise InputError(f"{listed[0]} lists images, and {path} has no column of their files.")
    return image_lists.locate(root, chosen, data, Finder(root, files)).with_notes(notes)


def _texts_by_split(root: Path, files: Sequence[Path], fits: Callable[[Path], bool]) -> Splits:
    found: Splits = {}
    for path in files:
        near = len(path.parts) - len(root.parts) <= 2
        if is_table(path) and near and (split := _split(root, path)) and fits(path):
            found.setdefault(split, []).append(path)
    return found


def _is_labelled(path: Path, data: Data) -> bool:
    return table_rows.is_labelled(path, data) or image_lists.is_list(path, data)


def _split(root: Path, path: Path) -> str | None:
    above = filter(names.is_split, path.parent.parts[len(root.parts) :])
    return names.split_of(path.stem) or next(map(names.split_of, above), None)


def _one_set(root: Path, splits: Splits, split: str) -> list[Path]:
    """The split's files, if they are shards of one table.

    A download may hold several data sets, and numbers in names may be those of folds or tasks.
    """
    paths = splits[split]
    kinds = {(p.parent, _SHARD.sub(r"\1#", p.stem.lower())): p for p in paths}
    is_parquet = csv_files.is_parquet(paths[0])
    if len(others := list(kinds.values()) if is_parquet else paths) > 1:
        hint = f" If they are shards, name them {split}-1, {split}-2." if is_parquet else ""
        one, other = (inventory.relative_name(root, path) for path in others[:2])
        raise InputError(
            f"The layout of {root} is ambiguous: its {split} split could be {one} or {other}. "
            f"Name the folder of the one that you mean, or the other in data.exclude.{hint}"
        )
    parquet.check_shards(paths, split)
    return paths


def _in_words(paths: Sequence[Path]) -> str:
    return f"{paths[0]}, with {len(paths) - 1:,} more files," if paths[1:] else str(paths[0])
