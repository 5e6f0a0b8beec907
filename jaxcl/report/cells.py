"""A table whose cells keep their numbers, and its output as text, CSV, Markdown and LaTeX."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from jaxcl.utils.text import aligned, csv_text


class Estimate(NamedTuple):
    """A mean and standard deviation over seeds, as fractions. They are shown in %."""

    mean: float
    std: float

    @classmethod
    def from_values(cls, values: Any) -> "Estimate":
        values = np.asarray(values, float)
        mean = values.mean() if len(values) else math.nan
        return cls(float(mean), float(values.std(ddof=1)) if len(values) > 1 else math.nan)

    def __str__(self) -> str:
        spread = "" if math.isnan(self.std) else f" ± {100 * self.std:.1f}"
        return "-" if math.isnan(self.mean) else f"{100 * self.mean:.1f}{spread}"


class Interval(NamedTuple):
    """Student's 95% interval for a mean."""

    mean: float
    low: float
    high: float

    @classmethod
    def from_values(cls, values: Sequence[float]) -> "Interval":
        (mean, std), n = Estimate.from_values(values), len(values)
        half = float(stdtrit(n - 1, 0.975)) * std / math.sqrt(n) if n > 1 else math.nan
        return cls(mean, mean - half, mean + half)

    def __str__(self) -> str:
        ends = "" if math.isnan(self.low) else f" [{100 * self.low:+.1f}, {100 * self.high:+.1f}]"
        return "-" if math.isnan(self.mean) else f"{100 * self.mean:+.1f}{ends}"


class Shown(NamedTuple):
    """A value for the CSV file, with another text for people."""

    value: Any
    text: str

    def __str__(self) -> str:
        return self.text


ABSENT = Shown(math.nan, "-")


class Table(NamedTuple):
    columns: dict[str, str]  # Each one's title, by its key in the rows.
    rows: list[dict[str, Any]]  # Keys that are not in `columns` go only to the CSV file.
    notes: list[str]
    caveats: Sequence[str] = ()  # The summary's, for a file that is read without it.

    @property
    def lines(self) -> list[list[str]]:
        """The titles, and then the rows."""
        body = [[str(row[key]) for key in self.columns] for row in self.rows]
        return [list(self.columns.values()), *body]

    @property
    def records(self) -> list[dict[str, Any]]:
        """The rows, with one plain value in each cell."""
        return [dict(pair for item in row.items() for pair in _plain(*item)) for row in self.rows]


def _plain(key: str, cell: Any) -> list[tuple[str, Any]]:
    if isinstance(cell, Estimate | Interval):
        return [(key, cell.mean), *((f"{key}_{n}", getattr(cell, n)) for n in cell._fields[1:])]
    return [(key, cell.value if isinstance(cell, Shown) else cell)]


def as_text(table: Table) -> str:
    return "\n\n".join("\n".join(part) for part in (aligned(table.lines), table.notes) if part)


def as_csv(table: Table) -> str:
    records = table.records
    return csv_text([records[0].keys(), *(record.values() for record in records)])


def as_markdown(table: Table) -> str:
    def escape(text: str) -> str:
        # An underscore within a word is no emphasis, nor a bracket with no link after it.
        special = r"[\\`*<>|&~$]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_])"
        return re.sub(special, r"\\\g<0>", " ".join(text.split()))

    titles, *rows = ([escape(cell) for cell in line] for line in table.lines)
    rule = ["---", *["--:"] * (len(titles) - 1)]
    body = [f"| {' | '.join(line)} |" for line in (titles, rule, *rows)]
    return "\n".join([*body, "", *map(escape, [*table.notes, *table.caveats]), ""])


_LATEX = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
)


def as_latex(table: Table) -> str:
    """A `tabular` for the booktabs package, with the notes as comments."""

    def line(cells: list[str]) -> str:
        escaped = (" ".join(cell.split()).translate(_LATEX) for cell in cells)
        return " & ".join(re.sub(r"(?<![\w-])-(?=\d)", "$-$", cell) for cell in escaped) + r" \\"

    titles, *rows = map(line, table.lines)
    begin = rf"\begin{{tabular}}{{l{'r' * (len(table.columns) - 1)}}}"
    notes = [f"% {' '.join(note.split())}" for note in [*table.notes, *table.caveats]]
    body = begin, r"\toprule", titles, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"
    return "\n".join([*notes, *body, ""])


FORMATS = {"md": as_markdown, "tex": as_latex, "csv": as_csv}
