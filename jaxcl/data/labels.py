"""Turn labels and ids of any type into names, and numbers from 0."""

import datetime
import decimal
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxcl.errors import InputError


def encode(
    columns: Mapping[str, np.ndarray], whole: bool = False
) -> tuple[tuple[str, ...], list[np.ndarray]]:
    """Return the sorted names in all columns together, and each column as indices into them.

    A column's key says where it is from, for messages. `whole` refuses fractions, which cannot name
    a class.
    """
    found = [_distinct(where, _flat(where, column), whole) for where, column in columns.items()]
    every = {name for distinct, _ in found for name in distinct}
    found = [([_shortest(name, every) for name in distinct], index) for distinct, index in found]
    names = sort_names({name for distinct, _ in found for name in distinct})
    place = {name: i for i, name in enumerate(names)}
    numbers = [np.array([place[n] for n in distinct], np.int32)[i] for distinct, i in found]
    return tuple(names), numbers


def sort_names(names: Iterable[str]) -> list[str]:
    """Sort numbers by value, also within text: "day2" comes before "day10"."""
    listed = sorted(names)
    if all(re.fullmatch(r"-?[0-9]{1,15}(\.[0-9]+(e[-+][0-9][0-9])?)?", name) for name in listed):
        return sorted(listed, key=float)
    return sorted(listed, key=natural_key)


def natural_key(text: str) -> list[Any]:
    pieces = re.split(r"([0-9]{1,30})", normalise_accents(text))
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)]


def normalise_accents(text: str) -> str:
    """Spell each accented letter with one code point, where macOS has two."""
    return unicodedata.normalize("NFC", text)


def as_whole(name: str) -> str:
    """Spell 1.0 as 1, and leave any name that is no whole number. Programs write floats so."""
    if not re.fullmatch(r"-?[0-9]+\.0+|-?[0-9]\.[0-9]+e\+[0-9][0-9]", name):
        return name
    number = decimal.Decimal(name)
    return str(int(number)) if number == int(number) else name


def _shortest(name: str, every: set[str]) -> str:
    """Return 1 for 1.0, where both occur."""
    return as_whole(name) if as_whole(name) in every else name


def _flat(where: str, column: np.ndarray) -> np.ndarray:
    if column.ndim == 1 or (column.ndim == 2 and 1 in column.shape):
        return column.reshape(-1)
    is_table = column.ndim == 2 and column.dtype.kind in "biuf"
    if is_table and np.isin(column, (0, 1)).all() and (column.sum(1) == 1).all():
        return column.argmax(1)
    raise InputError(f"{where} has shape {column.shape}, and should have one value for each row.")


def _distinct(where: str, column: np.ndarray, whole: bool) -> tuple[list[str], np.ndarray]:
    values = column
    index = np.arange(len(column))
    if column.dtype != object:  # Objects may be of mixed types, which do not sort.
        values, index = np.unique(column, return_inverse=True)
    names = [name_of(value, whole) for value in values.tolist()]
    if "" in names:
        row = int(np.flatnonzero(index == names.index(""))[0])
        raise InputError(
            f"{where} has {column[row : row + 1].tolist()[0]!r} in row {row}. "
            f"Each value should be a {'whole number' if whole else 'number'} or a name."
        )
    return names, index


def name_of(value: Any, whole: bool = False) -> str:
    """Return the value as a name, or "" if it cannot be one."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float):
        if value.is_integer():
            return str(int(value))
        return str(value) if math.isfinite(value) and not whole else ""
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    is_name = isinstance(value, int | str | datetime.date)
    return normalise_accents(str(value)).strip() if is_name else ""
