"""Find the header and the rows of a CSV file, as editors and spreadsheets save it."""

import codecs
import csv
import io
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxcl.data.files import check_memory, reading
from jaxcl.data.readers.images import decoding
from jaxcl.errors import InputError

SUFFIXES = ".csv", ".tsv", ".txt"
SPREADSHEET_ERRORS = "#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!"
_DELIMITERS = ",;\t|"
_HEAD_LINES = 200


class Row(NamedTuple):
    where: str  # The file and the line.
    cells: dict[str, str]  # By the header's names, in lower case.

    def need(self, column: str) -> str:
        if (cell := self.cells.get(column, "")) in ("", *SPREADSHEET_ERRORS):
            only = f", only {cell}" if cell else ""
            raise InputError(f"{self.where} has no {column}{only}.")
        return cell


class Header(NamedTuple):
    delimiter: str
    line: int
    names: list[str]  # In lower case.
    first_row: list[str]
    spelling: list[str]  # The names as they are written.


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def read_rows(path: Path, *columns: str) -> list[Row]:
    """The rows under the header that has these columns, each with a value in all of them."""
    header = find_header(path, columns[-1:])
    if not header or not set(columns) <= set(header.names):
        raise InputError(f"{path} has no header with the columns {' and '.join(columns)}.")
    return rows_under(path, header, *columns)


def find_header(path: Path, wanted: Collection[str]) -> Header | None:
    """The first line with any of these columns, and another. Titles and comments may come first."""
    text = "\n".join(head(path))
    for delimiter in f"{_DELIMITERS} ":
        lines = _head_lines(text, delimiter)
        for i, (number, cells) in enumerate(lines):
            names = [cell.lower() for cell in cells]
            if set(wanted) & set(names) and _is_header(cells, lines[:i], delimiter):
                first_row = lines[i + 1][1] if lines[i + 1 :] else []
                return Header(delimiter, number, names, first_row, cells)
    return None


def any_header(path: Path, wanted: Collection[str]) -> Header | None:
    """The header with one of these columns, or else the file's widest line."""
    return find_header(path, wanted) or find_header(path, [c.lower() for c in widest_line(path)])


def widest_line(path: Path) -> list[str]:
    """What may be meant as the header of a file in which none is found."""
    text = "\n".join(head(path))
    found = (cells for delimiter in _DELIMITERS for _, cells in _head_lines(text, delimiter)[:10])
    return max(found, key=len, default=[])


def rows_under(path: Path, header: Header, *columns: str) -> list[Row]:
    """Read the rows below the header. Each needs a value in all of `columns`."""
    check_distinct(path, header)
    with reading(path):
        return [
            _row(f"{path}, line {number}", cells, header.names, columns)
            for number, cells in _lines(text_of(path), header.delimiter)
            if number > header.line and [cell.lower() for cell in cells] != header.names
        ]


def check_distinct(path: Path, header: Header) -> None:
    seen = set()
    for name in filter(None, header.names):
        if name in seen:
            raise InputError(f"{path}, line {header.line} has the column {name} twice.")
        seen.add(name)


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?", cell))


def head(path: Path) -> list[str]:
    return text_of(path).split("\n", _HEAD_LINES)[:_HEAD_LINES]


def text_of(path: Path) -> str:
    """Read and decode the file, with all line endings as in Unix."""
    with reading(path):
        check_memory(path, 4 * path.stat().st_size, "Save it as Parquet, or as .npy files.")
        try:
            text = decode(path.read_bytes())
        except UnicodeError:
            raise InputError(f"{path} is no text in UTF-8, UTF-16 or Windows-1252.") from None
    return text.rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def decode(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252")


def _is_header(cells: list[str], earlier: list[tuple[int, list[str]]], delimiter: str) -> bool:
    """False of a row whose label happens to be y or target."""
    if sum(map(bool, cells)) < 2 or any(cell.lower().endswith(decoding.SUFFIXES) for cell in cells):
        return False
    if delimiter == " " and set(_DELIMITERS) & set("".join(cells)):
        return False
    width = sum(map(bool, cells))
    is_widest = all(sum(map(bool, line)) < width for _, line in earlier)
    return is_widest or not any(map(is_number, cells))


def _head_lines(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    try:
        return list(_lines(text, delimiter)) if delimiter in text else []
    except csv.Error:  # With another delimiter than its own, a long line is too long a cell.
        return []


def _lines(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    file = io.StringIO(text)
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
