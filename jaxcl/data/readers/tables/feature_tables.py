"""Read a table's numeric columns as feature vectors."""

import io
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxcl.data.files import check_memory
from jaxcl.data.readers.tables import csv_files
from jaxcl.errors import InputError

Frame = Any  # Of pandas, which takes long to import.
_ROW_NUMBERS = re.compile(r"|id|idx|index|row|unnamed: \d+|__index_level_\d+__|.*[_ ]id")


def numbers_rows(column: str) -> bool:
    """Whether it is an index or id, which would leak the labels of rows that are sorted by them."""
    return bool(_ROW_NUMBERS.fullmatch(column))


def read_text(path: Path, header: csv_files.Header, texts: Sequence[str]) -> Frame:
    """Read a CSV file, indexed by line. Columns in `texts` stay text: NA and 007 are labels."""
    import pandas

    check_memory(path, 8 * path.stat().st_size, "Save it as Parquet, or as .npy files.")
    csv_files.check_distinct(path, header)
    names = [name or f"unnamed: {i}" for i, name in enumerate(header.names)]
    body = "".join(csv_files.text_of(path).split("\n", header.line)[header.line :])
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pandas.errors.DtypeWarning)
            warnings.simplefilter("error", pandas.errors.ParserWarning)
            frame = pandas.read_csv(
                io.StringIO(body),
                sep=header.delimiter,
                names=names,
                index_col=False,
                dtype=dict.fromkeys(texts, object),
                keep_default_na=False,
                na_values=[""],
                skip_blank_lines=False,
                skipinitialspace=True,
            )
    except (ValueError, pandas.errors.ParserWarning) as error:
        csv_files.rows_under(path, header)  # It is slower, and can name the line.
        raise InputError(f"{path} cannot be read as a table: {error}") from error
    frame.index += header.line + 1
    opening = frame.iloc[:, 0].astype(str).str.strip().str.lower()
    alone = frame.iloc[:, 1:].isna().all(axis=1)
    is_blank = alone & (frame.iloc[:, 0].isna() | (opening == ""))
    is_header = (opening == names[0]) & (frame.iloc[:, 1].astype(str).str.lower() == names[1])
    is_comment = opening.str.startswith("# ") | (alone & opening.str.startswith("#"))
    frame = frame[~(is_blank | is_header | is_comment)]
    if frame.empty:
        raise InputError(f"{path} has no rows under its header.")
    return frame if header.delimiter == "," else _with_decimal_points(path, frame, texts)


def features(frame: Frame, where: Callable[[int], str]) -> np.ndarray:
    """[rows, features] float32. A cell may hold a vector. `where` names a row by its place."""
    return np.hstack([_numbers(frame[name], where) for name in frame.columns])


def _with_decimal_points(path: Path, frame: Frame, texts: Sequence[str]) -> Frame:
    """Where commas do not separate cells, they may be decimal. 1,234 alone does not show that."""
    unparsed = [n for n in frame.columns if n not in texts and frame[n].dtype.kind not in "biuf"]
    cells = {name: frame[name].astype(str).str.strip() for name in unparsed}
    decimal = r"[-+]?(0,\d+|\d+,(\d{1,2}|\d{4,})|\d{4,},\d+)([eE][-+]?\d+)?"
    if not any(column.str.fullmatch(decimal).any() for column in cells.values()):
        return frame
    for name in (name for name in frame.columns if name not in texts):
        values = frame[name].dropna()
        pointed = (
            cells[name].str.fullmatch(r"[-+\d,]*\.[\d.,]+") if name in unparsed else values % 1 != 0
        )
        for line in pointed.index[pointed][:1]:
            raise InputError(
                f"{path}, line {line} has {values[line]} in the column {name}, and other cells "
                "have decimal commas. Use one decimal mark, and no mark for thousands."
            )
    points = {name: c.str.replace(",", ".").where(frame[name].notna()) for name, c in cells.items()}
    return frame.assign(**points)


def _numbers(column: Any, where: Callable[[int], str]) -> np.ndarray:
    import pandas

    with np.errstate(over="ignore"):
        if isinstance(column.iloc[0], np.ndarray):
            values = _vectors(column, where)
        elif column.dtype.kind in "mM":
            values = np.full((len(column), 1), np.nan, np.float32)
        else:
            numeric = pandas.to_numeric(column, errors="coerce")
            values = numeric.to_numpy(np.float32, na_value=np.nan)[:, None]
    for row in np.flatnonzero(~np.isfinite(values).all(1))[:1]:
        cell = column.iloc[row]
        what = "no value" if pandas.isna(cell) is True else repr(str(cell)[:40])
        raise InputError(
            f"{where(row)} has {what} in the column {column.name}, which needs a finite number. "
            f"Write one such as 1234.5, or if that is no feature, set data.exclude={column.name}."
        )
    return values


def _vectors(column: Any, where: Callable[[int], str]) -> np.ndarray:
    first = column.iloc[0]
    for row, cell in enumerate(column):
        if np.shape(cell) != first.shape or first.dtype.kind not in "biuf":
            raise InputError(
                f"{where(row)}: the column {column.name} needs flat lists of numbers, all of one "
                f"length. If that is no feature, set data.exclude={column.name}."
            )
    return np.stack(column.to_list()).astype(np.float32)
