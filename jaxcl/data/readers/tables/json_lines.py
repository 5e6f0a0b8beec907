"""JSON Lines: a table with an object on each line."""

import json
from pathlib import Path

import numpy as np

from jaxcl.data.files import check_memory, reading
from jaxcl.data.readers.tables.table import TableFile
from jaxcl.data.settings import Data
from jaxcl.errors import InputError

SUFFIXES = ".jsonl", ".ndjson"
_HEAD_LINES = 64


def read(path: Path, data: Data, head: bool = False) -> TableFile:
    """Read all its rows, or with `head` the first few."""
    import pandas

    with reading(path):
        check_memory(path, 8 * path.stat().st_size, "Save it as Parquet.")
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    rows = {n: _row(path, n, line) for n, line in filled[: _HEAD_LINES if head else None]}
    if not rows:
        raise InputError(f"{path} is empty.")
    frame = pandas.DataFrame(list(rows.values()), pandas.Index(rows, name="line"))
    spelling = {name.strip().lower(): name for name in frame.columns}
    if len(spelling) < len(frame.columns):
        raise InputError(f"{path} has two keys that differ only in case.")
    return TableFile(path, data, frame.set_axis(list(spelling), axis=1), spelling)


def _row(path: Path, number: int, line: str) -> dict[str, object]:
    try:
        cells = json.loads(line).items()
        return {key: np.array(cell) if isinstance(cell, list) else cell for key, cell in cells}
    except (ValueError, AttributeError) as error:
        raise InputError(
            f'{path}, line {number} is not one object such as {{"text": "Hello", "label": "a"}}: '
            f"{line[:40]!r}."
        ) from error
