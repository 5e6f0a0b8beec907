"""Tables as a learner takes them: numbers, switches and categories, any of which may be missing."""

import dataclasses
import datetime
import functools
import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from numbers import Number
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from jaxcl.data.labels import as_whole, name_of
from jaxcl.data.readers import arrays
from jaxcl.data.readers.arrays import ColumnNames
from jaxcl.data.readers.tables import csv_files, examples
from jaxcl.data.settings import Data
from jaxcl.errors import InputError

_MOST_CATEGORIES = 100  # With a feature of their own. The others get a code, as later ones do.
CODE = 16  # Its features.
_FEWEST_IDS = 20
_WORDS = {"true": "1", "false": "0"} | dict.fromkeys(["", "na", "n/a", "#n/a", "null"], "nan")
_NUMBER = re.compile(r"[-+]?((0|[1-9]\d*)([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|nan")  # 007 is a name.
_THOUSANDS = re.compile(r"[-+]?[1-9]\d?\d?(,\d\d\d)+")


class Column(NamedTuple):
    """Its field names are a stored format."""

    mean: float  # Stands for a missing number.
    std: float
    marks_gaps: bool  # With one more feature.
    categories: Sequence[str] | None  # None for numbers. "" is a missing one.


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Turns rows into features: the numbers as they are, and each category as a unit vector."""

    names: ColumnNames
    columns: Sequence[Column]

    @classmethod
    def for_sample(cls, sample: Any) -> Self:
        sample = sample.to_pandas() if hasattr(sample, "to_pandas") else sample
        names, cells = _by_column(sample, "sample", None)
        if not (cells and len(cells[0])):
            raise InputError("sample is empty.")
        chosen = [str(dtype) == "category" for dtype in getattr(sample, "dtypes", cells)]
        described = zip(names or range(len(cells)), cells, chosen, strict=True)
        return cls(names, [_column(*each) for each in described])

    @classmethod
    def from_about(cls, about: Mapping[str, Any]) -> Self:
        return cls(tuple(about["names"] or ()) or None, [Column(*c) for c in about["columns"]])

    def named(self, names: ColumnNames) -> Self:
        """Give the columns these names, if the sample gave them none."""
        is_open = names and arrays.are_unnamed(self.names)
        return dataclasses.replace(self, names=names) if is_open else self

    def about(self) -> dict[str, Any]:
        return {"names": self.names, "columns": self.columns}

    def scale(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Return each feature's mean and deviation. Only the numbers are standardised."""
        pairs = []
        for column in self.columns:
            if column.categories is None:
                pairs += [(column.mean, column.std)] + [(0.0, 1.0)] * column.marks_gaps
            else:
                pairs += [(0.0, 1.0)] * (len(column.categories) + CODE)
        mean, std = zip(*pairs, strict=True)
        return mean, std

    def features(self, x: Any, where: str) -> np.ndarray:
        """Return [rows, features] float32."""
        names, cells = _by_column(x, where, self.names)
        if not cells:
            return np.zeros((0, len(self.scale()[0])), np.float32)
        (order,) = arrays.reorder_columns(np.arange(len(cells))[None], names, self.names, where)
        if len(order) != len(self.columns):
            raise InputError(
                f"{where} has {len(order)} columns, and the model takes {len(self.columns)}."
            )
        features = []
        for i, column in enumerate(self.columns):
            place = f"The column {self.names[i] if self.names else i} of {where}"
            if column.categories is not None:
                features.append(_category_features(cells[order[i]], tuple(column.categories)).T)
                continue
            numbers = _numbers(cells[order[i]], place)
            gaps = np.isnan(numbers)
            features += [np.where(gaps, column.mean, numbers)] + [gaps] * column.marks_gaps
        return np.ascontiguousarray(np.vstack(features).T, np.float32)


def is_table(x: Any) -> bool:
    """Tell a table from an array of numbers that has no gaps."""
    if isinstance(x, str | os.PathLike):
        return examples.is_table(Path(x))
    if arrays.column_names(x) or _are_records(x):
        return True
    if isinstance(x, list | tuple) and not isinstance(next(iter(x), None), Sequence | np.ndarray):
        return False  # Such as images, which NumPy would decode.
    array = arrays.as_array("sample", x)
    has_gaps = array.dtype.kind == "f" and np.isnan(array).any()
    return array.ndim == 2 and (array.dtype.kind in "OUT" or bool(has_gaps))


def names_in(x: Any) -> ColumnNames:
    """Return the column names of a table in any form."""
    return _by_column(x, "x", None)[0]


def digest(category: str) -> np.ndarray:
    """Return the [CODE] int8 that stand for a category. The hash is a stored format."""
    hashed = hashlib.blake2b(category.encode(errors="replace"), digest_size=CODE)
    return np.frombuffer(hashed.digest(), np.int8)


def _are_records(x: Any) -> bool:
    return isinstance(x, list | tuple) and any(isinstance(row, Mapping) for row in x[:1])


def _by_column(x: Any, where: str, wanted: ColumnNames) -> tuple[ColumnNames, list[np.ndarray]]:
    if isinstance(x, Mapping):
        raise InputError(f"{where} is a dict. Pass a list with one for each row, or a DataFrame.")
    if _are_records(x):  # A row may leave out what it lacks.
        keys = {str(key): key for row in x for key in row}
        names = tuple(dict.fromkeys([*(wanted or ()), *keys]))
        return names, [np.array([row.get(keys.get(n)) for row in x], object) for n in names]
    if isinstance(x, str | os.PathLike):
        x = _read(Path(os.path.expanduser(x)))
    if arrays.column_names(x):
        frame = x.to_pandas() if hasattr(x, "to_pandas") else x
        return arrays.column_names(x), [np.asarray(column) for _, column in frame.items()]
    array = arrays.as_array(where, x, may_be_empty=True)
    if array.size and array.ndim != 2:
        raise InputError(f"{where} has shape {array.shape}, and should be (rows, columns).")
    return None, list(array.T) if array.size else []


def _read(path: Path) -> Any:
    settings = Data(header=True, label_column="0")
    if path.suffix.lower() in csv_files.SUFFIXES:  # The sample says what each column is.
        table = csv_files.read(path, settings, as_text=True)
        table.check_encoding(table.kept, "pass a DataFrame")
    else:
        table = examples.read_table(path, settings)
    return table.frame.rename(columns=table.spelling)


def _column(name: object, cells: np.ndarray, is_category: bool) -> Column:
    import pandas

    present = cells[~pandas.isna(cells)]
    if not len(present):
        raise _no_value(name)
    if any(isinstance(cell, list | tuple | dict | np.ndarray) for cell in present):
        raise InputError(f"The sample's column {name} has lists. Give each number a column.")
    times = datetime.date, datetime.time, datetime.timedelta, pandas.Period
    if not is_category and (cells.dtype.kind in "mM" or isinstance(present[0], times)):
        raise InputError(
            f"The sample's column {name} has times. Turn them into numbers, such as the hour or "
            "the weekday, or drop it."
        )
    is_number = np.array([_is_number(cell) for cell in present])
    if is_number.all() and not is_category:
        numbers = _numbers(cells, f"The sample's column {name}")
        known = numbers[numbers == numbers]
        if not len(known):
            raise _no_value(name)
        # Equal float32s have an exact mean in float64, and so a deviation of exactly 0.
        std = float(np.float32(known.astype(np.float32).std(dtype=float))) or 1.0
        return Column(float(known.mean()), std, len(known) < len(cells), None)
    values, counts = np.unique(_category_names(cells), return_counts=True)
    gaps = sum(isinstance(cell, str) and _plain(cell) == "nan" for cell in present)
    if is_number.sum() - gaps > (~is_number).sum() and not is_category:
        raise InputError(
            f"The sample's column {name} has numbers, and also {present[~is_number][0]!r}. Make "
            'that None if it is a missing value, or else give the column the type "category".'
        )
    if len(values) > max(_FEWEST_IDS, 0.8 * len(cells)) and not is_category:
        raise InputError(
            f"The sample's column {name} has another text in nearly every row. If those are ids, "
            'drop it. If sentences, pass it alone, as a list. Or give it the type "category".'
        )
    commonest = values[np.argsort(-counts, kind="stable")[:_MOST_CATEGORIES]]
    return Column(0.0, 1.0, False, commonest.tolist())


def _no_value(name: object) -> InputError:
    return InputError(f"The sample's column {name} has no value. Add rows that have one.")


def _is_number(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(_NUMBER.fullmatch(_plain(cell)))
    return isinstance(cell, Number | np.bool_)


def _plain(text: str) -> str:
    return _WORDS.get(word := text.strip().lower(), word)


def _numbers(cells: np.ndarray, where: str) -> np.ndarray:
    """Return float64, with NaN for what is missing."""
    if cells.dtype.kind in "OUT":
        cells = np.array(_without_commas(cells.tolist(), where), object)
    try:
        numbers = cells.astype(float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{where} should have numbers, as the sample's had: {error}") from error
    if (np.abs(numbers) > np.finfo(np.float32).max).any():
        raise InputError(f"{where} has a value that is infinite in float32.")
    return numbers


def _without_commas(cells: list[Any], where: str) -> list[Any]:
    """Write cells as `float` reads them. 1,5 is 1.5, unless the comma could mark thousands."""
    cells = [_plain(cell) if isinstance(cell, str) else cell for cell in cells]
    texts = [cell for cell in cells if isinstance(cell, str)]
    commas = [text for text in texts if "," in text and _NUMBER.fullmatch(text)]
    if commas and (all(map(_THOUSANDS.fullmatch, commas)) or any("." in text for text in texts)):
        raise InputError(
            f"{where} has {commas[0]!r}, where a comma may be decimal or mark thousands. Pass a "
            "DataFrame, as from pandas.read_csv with decimal= or thousands=."
        )
    cells = [None if type(cell).__name__ == "NAType" else cell for cell in cells]  # Of pandas.
    return [cell.replace(",", ".") if isinstance(cell, str) else cell for cell in cells]


def _category_names(cells: np.ndarray) -> list[str]:
    import pandas

    gaps = pandas.isna(cells)
    names = (as_whole(name_of(c)) or str(c).strip() for c in cells)  # A gap makes 7 into 7.0.
    return ["" if gap else name for name, gap in zip(names, gaps, strict=True)]


def _category_features(cells: np.ndarray, categories: tuple[str, ...]) -> np.ndarray:
    vectors = [_vector(name, categories) for name in _category_names(cells)]
    return np.reshape(vectors, (len(cells), len(categories) + CODE))


@functools.lru_cache(2**14)
def _vector(name: str, categories: tuple[str, ...]) -> np.ndarray:
    """Give a category that the sample lacked a direction by its hash, so that no state changes."""
    vector = np.zeros(len(categories) + CODE, np.float32)
    if name in categories:
        vector[categories.index(name)] = 1
    else:
        code = digest(name) + 0.5
        vector[-CODE:] = code / np.linalg.norm(code)
    return vector
