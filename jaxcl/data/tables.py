"""Reading columns from a CSV file, as editors and spreadsheets save it."""

import codecs
import csv
import io
from collections.abc import Iterator
from pathlib import Path

from jaxcl.data.files import reading
from jaxcl.errors import InputError


def read_columns(path: Path, *columns: str) -> list[tuple[int, list[str]]]:
    """For each row under the header, its line number and its cells in the given columns."""
    with reading(path):
        text = _decode(path.read_bytes())
        for delimiter in ",;\t|":
            rows = _rows(text, delimiter)
            for _, header in rows:  # Titles and comments may come first.
                names = [cell.lower() for cell in header]
                if set(columns) <= set(names):
                    places = {column: names.index(column) for column in columns}
                    return [
                        (n, _pick(f"{path}, line {n}", c, places)) for n, c in rows if c != header
                    ]
    raise InputError(f"{path} has no header with the columns {' and '.join(columns)}.")


def _decode(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252")


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    file = io.StringIO(text.rstrip("\x1a"), newline=None)
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells) and not cells[0].startswith("#"):
            yield reader.line_num, cells


def _pick(where: str, cells: list[str], places: dict[str, int]) -> list[str]:
    for column, place in places.items():
        if place >= len(cells) or not cells[place]:
            raise InputError(f"{where} has no {column}.")
    return [cells[place] for place in places.values()]
