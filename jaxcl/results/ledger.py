"""`experiments/results.csv`: the runs behind the manual's figures, a line for each.

Metrics are in %. A line may also stand for several seeds, and then has cells like `90.4 ± 0.2`.
`python -m tools.results` writes the file.
"""

import csv
import math
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from jaxcl.utils import paths

FILE = paths.EXPERIMENTS / "results.csv"
METRICS = (
    *("acc", "min_acc", "wc_acc", "aaa", "plasticity", "val_acc"),
    *("class_acc", "class_min_acc", "class_min_acc_inclusive"),
)
ABOUT = "model", "status", "commit", "data", "hardware"


class Figure(NamedTuple):
    """A mean over seeds and their standard deviation, in %."""

    mean: float
    std: float = math.nan

    def __str__(self) -> str:
        return f"{self.mean:.1f}" + ("" if math.isnan(self.std) else f" ± {self.std:.1f}")


class LedgerLine(NamedTuple):
    experiment: str  # With its variants.
    method: str
    seeds: tuple[int, ...]
    overrides: Mapping[str, str]
    model: str
    status: str
    commit: str
    data: str  # Which copy.
    hardware: str
    figures: Mapping[str, Figure]

    @property
    def setting(self) -> dict[str, str]:
        """Return the overrides, less those that make a folder stand for the experiment's data."""
        copy = "data.source", "data.sample"
        return {path: value for path, value in self.overrides.items() if path not in copy}


def read(file: Path = FILE) -> list[LedgerLine]:
    with file.open(encoding="utf-8", newline="") as text:
        return [_parse(row) for row in csv.DictReader(text)]


def pooled(lines: Iterable[LedgerLine], metric: str) -> Figure | None:
    """Pool a metric over all the lines' seeds. It is None unless each finished line has it."""
    done = [line for line in lines if line.status == "done"]
    if not done or any(metric not in line.figures for line in done):
        return None
    parts = [(len(line.seeds), line.figures[metric]) for line in done]
    count = sum(n for n, _ in parts)
    mean = sum(n * figure.mean for n, figure in parts) / count
    between = sum(n * (figure.mean - mean) ** 2 for n, figure in parts)
    within = sum((n - 1) * figure.std**2 for n, figure in parts if n > 1)
    return Figure(mean, math.sqrt((between + within) / (count - 1)) if count > 1 else math.nan)


def _parse(row: dict[str, str]) -> LedgerLine:
    _, _, _, experiment, _, method, _, listed, *flags = shlex.split(row["command"])
    first, dash, last = listed.partition("-")
    seeds = range(int(first), int(last) + 1) if dash else map(int, listed.split(","))
    overrides = dict(flag.removeprefix("--config.").split("=", 1) for flag in flags)
    figures = {name: Figure(*map(float, row[name].split("±"))) for name in METRICS if row[name]}
    about = {key: row[key] for key in ABOUT}
    return LedgerLine(experiment, method, tuple(seeds), overrides, figures=figures, **about)
