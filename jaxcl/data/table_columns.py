"""What the columns of a table or a list mean."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxcl.data.assembly import TEST_NAMES, TRAIN_NAMES
from jaxcl.data.settings import Data
from jaxcl.errors import InputError

IDS = "group", "domain", "task"
_LABELS = "label", "labels", "class", "target", "category", "y"


def label_names(data: Data) -> tuple[str, ...]:
    """In lower case, as all columns' names are held."""
    return (data.label_column.strip().lower(),) if data.label_column else _LABELS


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


def fields(split: str) -> Mapping[str, str]:
    """From a column to its field in a `Split`. Tasks are of training."""
    return {"label": "y"} | {name: name for name in IDS if (name, split) != ("task", "test")}


def split_named(where: str, name: str) -> str:
    if (name := name.strip().lower()) not in (*TRAIN_NAMES, *TEST_NAMES):
        raise InputError(f"{where}: the split is {name!r}, and should be train, val or test.")
    return "train" if name in TRAIN_NAMES else name


def parted(place: Path, splits: Sequence[str]) -> tuple[dict[str, np.ndarray], list[str]]:
    """Given each row's split: the rows of "train" and maybe "test", and notes on the others."""
    found, each = set(splits), np.array(splits)
    if "train" not in found:
        raise InputError(f"{place} has no training rows.")
    tests = [name for name in TEST_NAMES if name in found]
    chosen = {"train": "train"} | ({"test": tests[0]} if tests else {})
    notes = [f"In {place}, the split {name!r} is not used." for name in tests[1:]]
    return {split: np.flatnonzero(each == name) for split, name in chosen.items()}, notes
