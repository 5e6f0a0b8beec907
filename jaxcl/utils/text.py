"""Format values for a terminal's columns, a sentence or a CSV file."""

import csv
import io
from collections.abc import Iterable, Mapping
from typing import Any

from rich.cells import cell_len
from rich.text import Text


def aligned(lines: list[list[str]]) -> list[str]:
    """Align the first column to the left, and the others to the right."""
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

    def pad(column: int, text: str) -> str:
        cell = Text(text)  # Never read as markup.
        cell.align("right" if column else "left", widths[column])
        return cell.plain

    return ["  ".join(pad(*cell) for cell in enumerate(line)) for line in lines]


def in_words(setting: Mapping[str, Any]) -> str:
    return ", ".join(f"{path}={value}" for path, value in setting.items())


def csv_text(lines: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_csv_cell, line) for line in lines)
    return text.getvalue()


def _csv_cell(value: Any) -> str:
    """Format a cell: empty for NaN, and quoted where a spreadsheet would see a formula."""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"
    return str(value) if value == value else ""
