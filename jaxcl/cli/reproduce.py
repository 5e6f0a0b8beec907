"""`jaxcl reproduce`: whether a command's runs came out as their paper and the manual have them."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxcl.config import loading
from jaxcl.config.loading import Expected
from jaxcl.errors import InputError
from jaxcl.prepare.sweep import Sweep
from jaxcl.report.formats import estimate
from jaxcl.report.tables import TITLES
from jaxcl.results.results import Results
from jaxcl.storage.trace import RunId
from jaxcl.utils.text import aligned, in_words

_LEAST = 1.0  # Points of margin. Another CPU's rounding alone can move a result so far.
_UNKNOWN = 3.0
_BY_ANY_SCHEDULE = "acc", "class_acc", "val_acc", "forgetting", "forgetting_from_best"
_TITLES = ["method", "metric", "seeds", "now", "expected", "from", "difference", "margin", ""]
_NOTE = (
    f"In %. The margin is twice the expected standard deviation and at least {_LEAST:g}, "
    f"or {_UNKNOWN:g} where none is known."
)


class Target(NamedTuple):
    """The runs of one method and setting, and some figures that they should give."""

    label: str
    runs: Sequence[RunId]
    expected: Expected | None = None
    same_schedule: bool = True


def targets(experiment: str, sweep: Sweep) -> list[Target]:
    """Pair the runs with known figures. Raises `InputError` unless some run has one."""
    known = [*loading.published(experiment), *loading.recorded(experiment)]
    configs = [(each, each.config()) for each in known if each.method in sweep.config.methods]
    found = []
    for point, ids in itertools.groupby(sweep.runs, sweep.experiment):
        label = ", ".join(filter(None, [point.method, in_words(sweep.swept_values(point))]))
        runs = list(ids)
        alike = [
            Target(label, runs, each, loading.evaluate_alike(point.config, theirs))
            for each, theirs in configs
            if each.method == point.method
            and loading.train_alike(point.config, theirs, point.method)
        ]
        found += alike or [Target(label, runs)]
    if not any(target.expected for target in found):
        plain = dict.fromkeys(each.experiment for each, _ in configs if not _trains_otherwise(each))
        raise InputError(
            f"No figure is known for {', '.join(sweep.config.methods)} with these settings. "
            + (f"There are some with --config {' or '.join(plain)}. " if plain else "")
            + "`jaxcl run` trains without comparing."
        )
    return found


def verdicts(found: Sequence[Target], results: Results | None) -> list[list[str]]:
    """Make a line for each figure, which ends with its verdict. A dry run has no `results`."""
    return [line for target in found for line in _lines(target, results)]


def missed(lines: list[list[str]]) -> bool:
    """Tell whether a figure is outside its margin, or all has run and none could be compared."""
    found = {line[-1] for line in lines}
    return "outside" in found or not found & {"within", "unfinished"}


def as_text(lines: list[list[str]]) -> str:
    return "\n".join([*map(str.rstrip, aligned([_TITLES, *lines])), "", _NOTE])


def _lines(target: Target, results: Results | None) -> Iterator[list[str]]:
    if not target.expected:
        yield [target.label, *"-" * (len(_TITLES) - 2), "no figure"]
        return
    records = [record for record in results._records if record.id in target.runs] if results else []
    done = [record for record in records if record.status == "done"]
    model = target.expected.model
    if done and model not in (None, *done[0].models):
        return
    label = target.label + (" (ema)" if model == "ema" else "")
    failed = sum(results._at_chance(r, model or r.models[0]) for r in done) if results else 0
    if failed:
        label += f" [{failed} at chance]"
    scores = [results._metrics(r, model or r.models[0]) for r in done] if results else []
    for metric, figure in target.expected.figures.items():
        now = estimate([score[metric] for score in scores])
        difference = 100 * now.value - figure.mean
        margin = _UNKNOWN if math.isnan(figure.std) else max(2 * figure.std, _LEAST)
        if any(record.status == "diverged" for record in records):
            verdict = "outside"
        elif not target.same_schedule and metric not in _BY_ANY_SCHEDULE:
            verdict = "another schedule"
        elif len(done) < len(target.runs):
            verdict = "unfinished" if results else ""
        elif math.isnan(difference):
            verdict = "undefined"
        else:
            verdict = "within" if abs(difference) <= margin else "outside"
        measured = label, TITLES.get(metric, metric), str(len(done)), str(now)
        shown = "-" if math.isnan(difference) else f"{difference:+z.1f}"
        yield [*measured, str(figure), target.expected.source, shown, f"{margin:.1f}", verdict]


def _trains_otherwise(figures: Expected) -> bool:
    return any(not path.startswith("evaluation.") for path in figures.overrides)
