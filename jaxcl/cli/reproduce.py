"""`jaxcl reproduce`: whether a command's runs came out as their paper and the manual have them."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxcl.config import expected
from jaxcl.config.expected import Expected
from jaxcl.errors import InputError
from jaxcl.prepare.sweep import Sweep
from jaxcl.report.cells import Estimate
from jaxcl.report.tables import TITLES
from jaxcl.results.ledger import Figure
from jaxcl.results.results import Results
from jaxcl.storage.trace import RunId
from jaxcl.utils.text import aligned, in_words

_WITHIN, _OUTSIDE, _UNFINISHED = "within", "outside", "unfinished"
_LEAST, _UNKNOWN = 1.0, 3.0  # Points. Another CPU's rounding alone can move a result by the first.
_BY_ANY_SCHEDULE = "acc", "class_acc", "val_acc", "forgetting", "forgetting_from_best"
_TITLES = ["method", "metric", "seeds", "now", "expected", "from", "difference", "margin", ""]
_NOTE = (
    f"In %. The margin is twice the expected standard deviation and at least {_LEAST:g}, "
    f"or {_UNKNOWN:g} where none is known."
)


class Row(NamedTuple):
    """The runs of one method and setting, and some figures that they should give."""

    label: str
    runs: Sequence[RunId]
    expected: Expected | None = None
    same_schedule: bool = True


def rows(experiment: str, sweep: Sweep) -> list[Row]:
    """Raises `InputError` unless some run has a figure to be compared with."""
    known = [*expected.published(experiment), *expected.recorded(experiment)]
    configs = [(each, each.config()) for each in known if each.method in sweep.config.methods]
    found = []
    for setting, first in {run[:2]: run for run in sweep.runs}.items():
        method, config = first.method, sweep.experiment(first).config
        label = ", ".join(filter(None, [method, in_words(sweep.setting(first))]))
        runs = [run for run in sweep.runs if run[:2] == setting]
        alike = [
            Row(label, runs, each, expected.evaluate_alike(config, theirs))
            for each, theirs in configs
            if each.method == method and expected.train_alike(config, theirs, method)
        ]
        found += alike or [Row(label, runs)]
    if not any(row.expected for row in found):
        plain = dict.fromkeys(each.experiment for each, _ in configs if not _trains_otherwise(each))
        raise InputError(
            f"No figure is known for {', '.join(sweep.config.methods)} with these settings. "
            + (f"There are some with --config {' or '.join(plain)}. " if plain else "")
            + "`jaxcl run` trains without comparing."
        )
    return found


def verdicts(found: Sequence[Row], results: Results | None) -> list[list[str]]:
    """A line for each figure, whose last cell is the verdict. A dry run has no `results`."""
    return [line for row in found for line in _lines(row, results)]


def missed(lines: list[list[str]]) -> bool:
    """Whether a figure is outside its margin, or all has run and none could be compared."""
    found = {line[-1] for line in lines}
    return _OUTSIDE in found or not found & {_WITHIN, _UNFINISHED}


def as_text(lines: list[list[str]]) -> str:
    return "\n".join([*map(str.rstrip, aligned([_TITLES, *lines])), "", _NOTE])


def margin(figure: Figure) -> float:
    return _UNKNOWN if math.isnan(figure.std) else max(2 * figure.std, _LEAST)


def _lines(row: Row, results: Results | None) -> Iterator[list[str]]:
    if not row.expected:
        yield [row.label, *"-" * (len(_TITLES) - 2), "no figure"]
        return
    records = [record for record in results._records if record.id in row.runs] if results else []
    done = [record for record in records if record.status == "done"]
    model = row.expected.model
    if done and model not in (None, *done[0].models):
        return
    label = row.label + (" (ema)" if model == "ema" else "")
    if results and (failed := sum(results._at_chance(r, model or r.models[0]) for r in done)):
        label += f" [{failed} at chance]"
    scores = [results._metrics(r, model or r.models[0]) for r in done] if results else []
    for metric, figure in row.expected.figures.items():
        now = Estimate.from_values([score[metric] for score in scores])
        difference = 100 * now.mean - figure.mean
        if any(record.status == "diverged" for record in records):
            verdict = _OUTSIDE
        elif not row.same_schedule and metric not in _BY_ANY_SCHEDULE:
            verdict = "another schedule"
        elif len(done) < len(row.runs):
            verdict = _UNFINISHED if results else ""
        elif math.isnan(difference):
            verdict = "undefined"
        else:
            verdict = _WITHIN if abs(difference) <= margin(figure) else _OUTSIDE
        measured = label, TITLES[metric], str(len(done)), str(now)
        shown = "-" if math.isnan(difference) else f"{difference:+z.1f}"
        yield [*measured, str(figure), row.expected.source, shown, f"{margin(figure):.1f}", verdict]


def _trains_otherwise(figures: Expected) -> bool:
    return any(not path.startswith("evaluation.") for path in figures.overrides)
