"""Reading columns from a CSV file, as editors and spreadsheets save it."""

import codecs
import csv
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxcl.data.files import reading
from jaxcl.errors import InputError

_SPREADSHEET_ERRORS = "#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!"


class Row(NamedTuple):
    where: str  # The file and the line.
    cells: dict[str, str]  # By the header's names, in lower case.

    def need(self, column: str) -> str:
        if (cell := self.cells[column]) in ("", *_SPREADSHEET_ERRORS):
            raise InputError(f"{self.where} has no {column}{f', only {cell}' * bool(cell)}.")
        return cell


def read_rows(path: Path, *columns: str) -> list[Row]:
    """The rows under the header that has these columns, each with a value in all of them."""
    with reading(path):
        text = decode(path.read_bytes())
        for delimiter in ",;\t|":
            lines = _lines(text, delimiter)
            for number, header in lines:  # Titles and comments may come first.
                names = [cell.lower() for cell in header]
                if not set(columns) <= set(names):
                    continue
                if twice := [name for name in names if name and names.count(name) > 1]:
                    raise InputError(f"{path}, line {number} has the column {twice[0]} twice.")
                body = ((f"{path}, line {n}", cells) for n, cells in lines if cells != header)
                return [_row(where, cells, names, columns) for where, cells in body]
    raise InputError(
        f"{path} has no header with the columns {' and '.join(columns)}. If it seems to, "
        "save it as UTF-8."
    )


def decode(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252")


def _lines(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    file = io.StringIO(text.rstrip("\x1a"), newline=None)
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
    last = 0
    for row in reader:
        cells, first, last = [cell.strip() for cell in row], last + 1, reader.line_num
        if last > first or (any(cells) and not _is_comment(cells)):
            yield first, cells


def _is_comment(cells: list[str]) -> bool:
    """A file may be named "#1.png", and a label "#ff0000"."""
    return cells[0][:1] == "#" and (cells[0][1:2] in ("", " ", "#") or not any(cells[1:]))


def _row(where: str, cells: list[str], names: list[str], columns: Sequence[str]) -> Row:
    if any("\n" in cell for cell in cells):  # It has swallowed the rows that follow.
        raise InputError(f"{where} opens a quote that it does not close.")
    if any(cells[len(names) :]):
        raise InputError(f"{where} has more cells than the header. Put quotes around its text.")
    row = Row(where, dict(zip(names, cells + [""] * len(names), strict=False)))
    for column in columns:
        row.need(column)
    return row
