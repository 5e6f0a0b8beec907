"""Turn a table's numeric columns into feature vectors."""

import re
from collections.abc import Sequence

import numpy as np

from jaxcl.data.readers import inventory
from jaxcl.data.readers.tables.table import Frame, Table
from jaxcl.errors import InputError

_ROW_NUMBERS = re.compile(r"id|idx|index|row|unnamed: \d+|__index_level_\d+__|.*[_ ]id")
_WITH_COMMA = r"[-+\d.]*,[-+\d.,eE]+\s*"
_GROUPED = r"[-+]?[1-9]\d?\d?({}\d\d\d)+([.,]\d*)?\s*"  # In thousands, by the mark given.


def choose(table: Table, columns: Sequence[str]) -> list[str]:
    """Leave out row numbers, columns with nothing or one word all down, and the labels renamed."""
    labels = table.frame[table.label_column()].astype(str).str.strip().factorize()[0]
    # With one class, or one row of each, many a column pairs with the labels.
    can_tell = 2 <= labels.max() + 1 <= len(labels) / 2

    def is_feature(name: str) -> bool:
        column = table.frame[name]
        if name in table.class_names or column.first_valid_index() is None:
            return False
        if inventory.matches(name, table.data.trust) or isinstance(column.iloc[0], np.ndarray):
            return True
        # Both are numbered in order of appearance, so one differs unless it is the other renamed.
        codes = column.factorize()[0]
        repeats_labels = can_tell and np.array_equal(codes, labels)
        is_remark = not codes.any() and re.fullmatch(r"(?!True|False)\D+", str(column.iloc[0]))
        return not (_ROW_NUMBERS.fullmatch(name) or repeats_labels or is_remark)

    return list(filter(is_feature, columns))


def read(table: Table, columns: Sequence[str]) -> np.ndarray:
    """Return [rows, features] float32. A cell may hold a vector."""
    frame = _with_decimal_points(table, table.frame[list(columns)])
    return np.hstack([_numbers(table, frame[name]) for name in columns])


def _with_decimal_points(table: Table, frame: Frame) -> Frame:
    """Read 1,5 as 1.5. Where a comma may mark thousands instead, `data.decimal` must say."""
    unparsed = frame.select_dtypes(exclude=["number", "bool", "datetime"])
    cells = {n: own.astype(str) for n, own in unparsed.items() if type(own.iloc[0]) in (str, float)}
    if table.data.decimal:
        mark = {"point": ",", "comma": "."}[table.data.decimal]
        for name, own in cells.items():
            is_grouped = own.str.fullmatch(_GROUPED.format(re.escape(mark)), na=False)
            cells[name] = own.str.replace(mark, "").where(is_grouped, own.str.replace(mark, "?"))
    commas = [own[own.str.fullmatch(_WITH_COMMA, na=False)] for own in cells.values()]
    if (commas := [own for own in commas if len(own)]) and not table.data.decimal:
        has_points = any(own.str.contains(".", regex=False).any() for own in cells.values())
        has_points |= (frame.select_dtypes(float) % 1 > 0).any(axis=None)
        if has_points or all(own.str.fullmatch(_GROUPED.format(",")).all() for own in commas):
            raise InputError(
                f"{table.path}, line {commas[0].index[0]} has {commas[0].iloc[0]!r} in the column "
                f"{commas[0].name}, where a comma may be decimal or mark thousands. Set "
                "data.decimal=comma or data.decimal=point."
            )
    return frame.assign(**{name: own.str.replace(",", ".") for name, own in cells.items()})


def _numbers(table: Table, column: Frame) -> np.ndarray:
    import pandas

    with np.errstate(over="ignore"):
        if isinstance(column.iloc[0], np.ndarray):
            values = _vectors(table, column)
        elif column.dtype.kind in "mM":
            values = np.full((len(column), 1), np.nan, np.float32)
        else:
            numeric = pandas.to_numeric(column, errors="coerce")
            values = numeric.to_numpy(np.float32, na_value=np.nan)[:, None]
    for row in np.flatnonzero(~np.isfinite(values).all(1))[:1]:
        cell = table.frame[column.name].iloc[row]
        what = "no value" if pandas.isna(cell) is True else repr(str(cell)[:40])
        may_be_header = row == 0 and "0" in table.spelling
        header = " If that line is a header, set data.header=true." if may_be_header else ""
        raise InputError(
            f"{table.where(row)} has {what} in the column {column.name}, which needs a finite "
            f"number such as 1234.5. If that is no feature, set data.exclude={column.name}.{header}"
        )
    return values


def _vectors(table: Table, column: Frame) -> np.ndarray:
    first = column.iloc[0]
    for row, cell in enumerate(column):
        if np.shape(cell) != first.shape or first.dtype.kind not in "biuf":
            raise InputError(
                f"{table.where(row)}: the column {column.name} needs flat lists of numbers, all of "
                f"one length. If that is no feature, set data.exclude={column.name}."
            )
    return np.stack(column.to_list()).astype(np.float32)
