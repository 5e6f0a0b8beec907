"""Tell which columns of a table or a list hold the labels, the split and the ids."""

import collections
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxcl.data.readers import inventory, names
from jaxcl.data.readers.assembly import TEST_NAMES, TRAIN_NAMES, choose_splits
from jaxcl.data.settings import Data
from jaxcl.errors import InputError

IDS = "group", "domain", "task"
_LABELS = "label", "labels", "class", "target", "category", "y"
_SPLIT_WORDS = {"split", "fold", "kfold", "partition", "subset"}
_MOST_FOLDS = 20


def label_names(data: Data) -> tuple[str, ...]:
    """The names that the label column may have, in lower case like all column names."""
    return (data.label_column.strip().lower(),) if data.label_column else _LABELS


def drop_excluded(columns: Sequence[str], data: Data) -> list[str]:
    return [name for name in columns if not inventory.matches(name, data.exclude)]


def label(path: Path, columns: Sequence[str], data: Data) -> str:
    found = [name for name in label_names(data) if name in columns]
    if "y" in found and len(found) > 1 and "x" in columns:  # It is a coordinate.
        found.remove("y")
    if len(found) > 1:
        raise InputError(
            f"{path} is ambiguous: its labels could be in the column {found[0]} or {found[1]}. "
            "Set data.label_column to one, and if the other is no feature, data.exclude to that."
        )
    if not found or (found == ["y"] and "x" in columns and not data.label_column):
        raise no_label(path, columns, data)
    return found[0]


def no_label(path: Path, columns: Sequence[str], data: Data) -> InputError:
    shown = [*columns[:6], "...", *columns[-3:]] if len(columns) > 10 else columns
    return InputError(
        f"{path} has no column named {data.label_column or 'label'}, only: {', '.join(shown)}. "
        "Set data.label_column to the one with the classes."
    )


def repeats_label(frame: Any, column: str, label: str) -> bool:
    """Whether it is the label again, as class_idx is beside class. That would leak the labels."""
    if set(_LABELS[:-1]).isdisjoint(names.words(column)):
        return False
    pairs = frame[[column, label]].astype(str).drop_duplicates()
    return bool(len(pairs) == pairs[column].nunique() == pairs[label].nunique())


def fields(split: str) -> Mapping[str, str]:
    """Map each column to its field of a `Split`. Only the training set has tasks."""
    return {"label": "y"} | {name: name for name in IDS if (name, split) != ("task", "test")}


def names_split(column: str) -> bool:
    """Whether the column's name suggests a split, as is_test and fold do."""
    has_word = names.split_of(column) or _SPLIT_WORDS.intersection(names.words(column))
    return bool(has_word) or column == "set"


def split_column(path: Path, columns: Mapping[str, Sequence[str]]) -> str | None:
    """Find the column that holds the split under another name. Refuse one that is in doubt."""
    counts = {name: collections.Counter(cells) for name, cells in columns.items()}
    found = [name for name in counts if name != "split" and _may_be_split(name, counts[name])]
    if not found:
        return None
    cells = {cell.strip().lower() for cell in counts[found[0]]}
    is_plain = cells <= {*TRAIN_NAMES, *TEST_NAMES} and not cells.isdisjoint(TRAIN_NAMES)
    if is_plain and len(found) == 1 and "split" not in columns:
        return found[0]
    raise InputError(
        f"{path} is ambiguous: its column {found[-1]} may hold a split. If it does, name it split, "
        f"with the values train and test. If not, set data.exclude={found[-1]}, or to keep it as a "
        "feature, rename it."
    )


def parse_split(where: str, name: str) -> str:
    if (name := name.strip().lower()) not in (*TRAIN_NAMES, *TEST_NAMES):
        raise InputError(f"{where}: the split is {name!r}, and should be train, val or test.")
    return "train" if name in TRAIN_NAMES else name


def _may_be_split(column: str, counts: collections.Counter[str]) -> bool:
    """False of a test_score with many values, of valid and invalid, and of bus and train."""
    if not 0 < len(counts) <= _MOST_FOLDS:
        return False
    if names_split(column) and 2 * len(counts) <= counts.total():
        return not any(re.search(r"\.\d*[1-9]", cell) for cell in counts)
    splits = [cell for cell in counts if names.split_of(cell)]
    is_clear = any(names.split_of(c) != "train" and not names.is_loose(c) for c in splits)
    is_clear |= len(set(map(names.split_of, splits))) > 1
    most = 2 * sum(counts[cell] for cell in splits) > counts.total() - counts[""]
    return len(counts) > 1 and is_clear and most


def partition_rows(
    place: Path, splits: Sequence[str], unused_columns: Iterable[str]
) -> tuple[dict[str, np.ndarray], list[str]]:
    """From each row's split to the rows of "train" and maybe "test", with notes on what is left."""
    found, each = set(splits), np.array(splits)
    if "train" not in found:
        raise InputError(f"{place} has no training rows.")
    chosen = choose_splits(found)
    others = [name for name in TEST_NAMES if name in found and name != chosen["test"]]
    notes = [f"In {place}, the split {name!r} is not used." for name in others]
    if unused := dict.fromkeys(unused_columns):
        notes.append(f"In {place}, these columns are not used: {', '.join(unused)}.")
    return {split: np.flatnonzero(each == name) for split, name in chosen.items()}, notes
