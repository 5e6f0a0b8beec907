"""A table whose cells keep their numbers, and its output as text, CSV, Markdown and LaTeX."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy  # It loads `special` on first use, which spares a run's start.

from jaxcl.utils.text import aligned, csv_text


class Cell(NamedTuple):
    """A value for the CSV file, with a text for people. A plain value in a row serves as both."""

    value: Any
    text: str
    spread: Mapping[str, float] = {}  # Further columns of the CSV file, by their suffix.
    bold: bool = False

    def __str__(self) -> str:
        return self.text


ABSENT = Cell(math.nan, "-")


def number(value: float, in_percent: bool, sign: str = "") -> str:
    if math.isnan(value):
        return "-"
    if in_percent:
        return f"{100 * value:{sign}.1f}"
    return f"{value:{sign},.0f}" if 1000 <= abs(value) < 1e9 else f"{value:{sign}.4g}"


def estimate(values: Sequence[float] | np.ndarray, in_percent: bool = True) -> Cell:
    """Make the cell of some values' mean and standard deviation."""
    mean = float(np.mean(values)) if len(values) else math.nan
    std = float(np.std(values, ddof=1)) if len(values) > 1 else math.nan
    spread = "" if math.isnan(std) else f" ± {number(std, in_percent)}"
    return Cell(mean, number(mean, in_percent) + spread, {"std": std})


def interval(values: Sequence[float], in_percent: bool = True) -> Cell:
    """Make the cell of some values' mean and its 95% interval by Student's t."""
    mean, _, spread, _ = estimate(values)
    n = len(values)
    quantile = float(scipy.special.stdtrit(n - 1, 0.975)) if n > 1 else math.nan
    half = quantile * spread["std"] / math.sqrt(n or 1)
    middle, low, high = (number(v, in_percent, "+") for v in (mean, mean - half, mean + half))
    ends = "" if math.isnan(half) else f" [{low}, {high}]"
    return Cell(mean, middle + ends, {"low": mean - half, "high": mean + half})


class ReportTable(NamedTuple):
    columns: dict[str, str]  # Each one's title, by its key in the rows.
    rows: list[dict[str, Any]]  # Keys that are not in `columns` go only to the CSV file.
    notes: list[str]
    caveats: Sequence[str] = ()  # The summary's notes, for a file that is read without it.
    groups: Sequence[str] = ()  # Titles over equal shares of the columns after the first.
    all_rows: Sequence[dict[str, Any]] = ()  # For the CSV file, if it has more than people see.

    @property
    def group_width(self) -> int:
        return (len(self.columns) - 1) // len(self.groups)

    def lines(self, escape: Callable[[str], str] = str, bold: str = "{}") -> list[list[str]]:
        """Write the titles, each after its group's, and the rows. `bold` has a `{}` for a cell."""

        def text(cell: Any) -> str:
            is_bold = isinstance(cell, Cell) and cell.bold
            return (bold if is_bold else "{}").format(escape(str(cell)))

        titles = list(self.columns.values())
        if self.groups:
            above = np.repeat(self.groups, self.group_width)
            titles[1:] = map("{} {}".format, above, titles[1:])
        rows = [titles, *([row[key] for key in self.columns] for row in self.rows)]
        return [list(map(text, row)) for row in rows]

    def records(self) -> list[dict[str, Any]]:
        """Return the rows of the CSV file, with one plain value in each cell."""
        return list(map(_plain, self.all_rows or self.rows))


def _plain(row: dict[str, Any]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, cell in row.items():
        value, _, spread, _ = cell if isinstance(cell, Cell) else Cell(cell, "")
        record |= {key: value} | {f"{key}_{suffix}": each for suffix, each in spread.items()}
    return record


def as_text(table: ReportTable) -> str:
    return paragraphs(aligned(table.lines()), table.notes)


def paragraphs(*blocks: Sequence[str]) -> str:
    return "\n\n".join("\n".join(lines) for lines in blocks if lines)


def as_csv(table: ReportTable) -> str:
    records = table.records()
    return csv_text([records[0].keys(), *(record.values() for record in records)])


def as_markdown(table: ReportTable) -> str:
    def escape(text: str) -> str:
        # An underscore within a word is no emphasis, nor a bracket with no link after it.
        special = r"[\\`*<>|&~$]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_])"
        return re.sub(special, r"\\\g<0>", " ".join(text.split()))

    titles, *rows = table.lines(escape, "**{}**")
    rule = ["---", *["--:"] * (len(titles) - 1)]
    body = [f"| {' | '.join(line)} |" for line in (titles, rule, *rows)]
    return "\n".join([*body, "", *map(escape, [*table.notes, *table.caveats]), ""])


_LATEX = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
)


def as_latex(table: ReportTable) -> str:
    """Write a `tabular` for the booktabs package, with the notes as comments."""

    def escape(text: str) -> str:
        return re.sub(r"(?<![\w-])-(?=\d)", "$-$", " ".join(text.split()).translate(_LATEX))

    def line(cells: Iterable[str]) -> str:
        # The line before ends in a command that would take a [ or a * for its own.
        return re.sub(r"^(?=[\[*])", "{}", " & ".join(cells)) + r" \\"

    head = [f"% {' '.join(note.split())}" for note in [*table.notes, *table.caveats]]
    head += [rf"\begin{{tabular}}{{l{'r' * (len(table.columns) - 1)}}}", r"\toprule"]
    if table.groups:
        width = table.group_width
        above = (rf"\multicolumn{{{width}}}{{c}}{{{escape(group)}}}" for group in table.groups)
        starts = range(2, len(table.columns) + 1, width)
        rules = (rf"\cmidrule(lr){{{first}-{first + width - 1}}}" for first in starts)
        head += [line(["", *above]), " ".join(rules)]
    titles, *rows = map(line, table._replace(groups=()).lines(escape, r"\textbf{{{}}}"))
    return "\n".join([*head, titles, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])


FORMATS = {"md": as_markdown, "tex": as_latex, "csv": as_csv}
