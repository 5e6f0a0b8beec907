"""Reading columns from a CSV file, as editors and spreadsheets save it."""

import codecs
import csv
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxcl.data.files import reading
from jaxcl.errors import InputError


class Row(NamedTuple):
    where: str  # The file and the line.
    cells: dict[str, str]

    def need(self, column: str) -> str:
        if not self.cells[column]:
            raise InputError(f"{self.where} has no {column}.")
        return self.cells[column]


def read_rows(path: Path, columns: Sequence[str], optional: Sequence[str] = ()) -> list[Row]:
    """The rows under the header, with these columns and those optional ones that it has."""
    with reading(path):
        text = _decode(path.read_bytes())
        for delimiter in ",;\t|":
            lines = _lines(text, delimiter)
            for _, header in lines:  # Titles and comments may come first.
                names = [cell.lower() for cell in header]
                if set(columns) <= set(names):
                    body = [(f"{path}, line {n}", cells) for n, cells in lines if cells != header]
                    return [_row(*line, names, columns, optional) for line in body]
    raise InputError(f"{path} has no header with the columns {' and '.join(columns)}.")


def _decode(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252")


def _lines(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    file = io.StringIO(text.rstrip("\x1a"), newline=None)
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells) and not (cells[0].startswith("#") and _is_comment(cells)):
            yield reader.line_num, cells


def _is_comment(cells: list[str]) -> bool:
    """A file may be named "#1.png", and a label "#ff0000"."""
    return cells[0][1:2] in ("", " ", "#") or not any(cells[1:])


def _row(
    where: str, cells: list[str], names: list[str], columns: Sequence[str], optional: Sequence[str]
) -> Row:
    if any(cells[len(names) :]):
        raise InputError(f"{where} has more cells than the header. Put quotes around its text.")
    padded = cells + [""] * len(names)
    row = Row(where, {c: padded[names.index(c)] for c in (*columns, *optional) if c in names})
    for column in columns:
        row.need(column)
    return row
