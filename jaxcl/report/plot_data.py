"""What the figures and the page show: a line for each series, and its curves over time."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcl.errors import InputError, unknown
from jaxcl.report import curves, monitored, notes, style, switches
from jaxcl.report.comparison import Comparison, Series
from jaxcl.report.curves import Band
from jaxcl.report.provenance import provenance
from jaxcl.storage.trace import Record

_LONGEST_CLOSE_UP = 200  # Steps.


@dataclasses.dataclass(frozen=True, eq=False)
class Line:
    """A series' finished runs or, if it has none, those that have come furthest."""

    series: Series
    records: list[Record]
    label: str
    colour: str
    dash: str

    @functools.cached_property
    def accuracy(self) -> Band:
        """The columns are the average, WC-ACC, and then each task."""

        def columns(record: Record) -> np.ndarray:
            by_task = record.task_accuracy(self.series.model)
            overall = curves.mean_so_far(by_task), curves.worst_case(by_task, record.task)
            return np.column_stack([*overall, by_task])

        return curves.band(self.records, columns)

    @property
    def average(self) -> Band:
        return self.accuracy.column(0)

    @property
    def worst_case(self) -> Band:
        return self.accuracy.column(1)

    @property
    def tasks(self) -> Band:
        time, mean, deviation = self.accuracy
        return Band(time, mean[:, 2:], deviation[:, 2:])

    def classes(self, chosen: Sequence[int]) -> Band:
        """The mean over those of them that have started."""
        model = self.series.model
        return curves.band(
            self.records, lambda r: curves.mean_so_far(r.class_accuracy(model, chosen))
        )

    @property
    def scalar_names(self) -> tuple[str, ...]:
        return "loss", *self.records[0].scalar_names

    def scalar(self, name: str) -> Band:
        def values(record: Record) -> np.ndarray:
            logged = record.scalar_names
            return record.loss if name == "loss" else record.scalars[:, logged.index(name)]

        return curves.band(self.records, values, lambda record: np.arange(len(record.loss)) + 1)


class PlotData:
    """The lines to draw, and the task, classes and span of tasks that they show.

    Raises `InputError` if the runs do not have those.
    """

    def __init__(
        self,
        comparison: Comparison,
        task: int | None,
        classes: Sequence[Any] | None,
        span: tuple[int, int] | None,
    ):
        self.comparison, self.colours = comparison, style.colours(comparison.methods)
        self.lines = self._lines()
        ends = [record.task_end for line in self.lines for record in line.records]
        self.tasks = max(map(len, ends), default=0)
        # Time is in steps only where all runs agree on them.
        alike = ends and all(np.array_equal(end, ends[0]) for end in ends)
        self.task_end = ends[0] if alike else None
        if task is not None and classes is not None:
            raise InputError("Choose a task or some classes to follow, not both.")
        self.task, self.span = task or 0, span or (0, self.tasks - 1)
        for number in (self.task, *self.span) if self.lines else ():
            if not 0 <= number < self.tasks:
                raise InputError(f"There is no task {number}: they are 0 to {self.tasks - 1}.")
        self.classes = None if classes is None else _resolve_classes(classes, comparison)
        self.switches = functools.cache(self._switches)

    @property
    def subject(self) -> str:
        if self.classes is None:
            return f"task {self.task}"
        names = list(self.classes.values())
        listed = ", ".join(names) if len(", ".join(names)) <= 40 else f"{names[0][:30]} and others"
        return f"classes {listed}" if len(names) > 1 else f"class {listed}"

    def followed_accuracy(self, line: Line) -> Band | None:
        """The accuracy on `subject`."""
        if self.classes is not None:
            return line.classes(list(self.classes))
        return line.tasks.column(self.task) if self.task < line.tasks.mean.shape[1] else None

    @property
    def time_title(self) -> str:
        return "task" if self.task_end is None else "step"

    def x(self, time: Any) -> np.ndarray:
        return time if self.task_end is None else curves.in_steps(time, self.task_end)

    @property
    def limits(self) -> tuple[int, int]:
        return self.span[0], self.span[1] + 1

    def within_span(self, curve: Band) -> Band:
        first, last = self.limits
        return curve.at(np.flatnonzero((curve.time >= first) & (curve.time <= last)))

    @functools.cached_property
    def novel(self) -> np.ndarray:
        """[tasks] Whether each brings a class or a domain that is new, in every run."""
        novel = np.ones(self.tasks, bool)
        for record in (record for line in self.lines for record in line.records):
            known = np.logical_or.accumulate(record.task_classes).sum(1)
            novel[: len(known)] &= np.diff(known, prepend=0) > 0
        return novel

    def close_up(self, line: Line) -> Band | None:
        """The old tasks' accuracy by steps since a switch, as a mean over each seed's switches."""
        first, last = max(self.span[0], 1) - 1, self.span[1]
        found = self.switches(line.series, *line.records)
        by_seed = [run.close_up[first:last] for run in found]
        if not all(by_seed):
            return None
        # A few short tasks are left out, so that they do not cut the others off.
        lengths = [len(curve) for views in by_seed for curve in views]
        length = min(
            int(np.quantile(lengths, 0.1, method="lower")),
            *(max(map(len, views)) for views in by_seed),
            switches.BEFORE + _LONGEST_CLOSE_UP,
        )
        if np.median([run.first[first:last].mean() for run in found]) >= length - switches.BEFORE:
            return None  # It would be a line between two evaluations.
        means = np.array(
            [np.mean([c[:length] for c in views if len(c) >= length], axis=0) for views in by_seed]
        )
        deviation = means.std(0, ddof=min(1, len(means) - 1))
        return Band(np.arange(length) + 1 - switches.BEFORE, means.mean(0), deviation)

    @functools.cached_property
    def caption(self) -> list[str]:
        seeds = sorted({len(line.records) for line in self.lines})
        count = " or ".join(map(str, seeds)) if len(seeds) < 3 else f"{seeds[0]} to {seeds[-1]}"
        said = ["One seed." if seeds == [1] else f"Mean ± deviation over {count} seeds."]
        shown = self.comparison.shown
        unselected = [series for series in shown if series.stage == "sweep"]
        if len(unselected) < len(shown):
            selected = {series.name for series in shown if series.stage == "selected"}
            others = (
                _label(self.comparison, series, shown) if series.name in selected else series.name
                for series in unselected
            )
            names = "; ".join(dict.fromkeys(others))
            but = f"; not selected: {names}" if names else ""
            said.append(f"The settings that were selected, on fresh seeds{but}.")
        if len(unselected) < len(self.comparison.unselected):
            said.append("Best settings by val_acc.")
        drawn = [line.series for line in self.lines]
        if unseen := [_label(self.comparison, s, shown) for s in shown if s not in drawn]:
            said.append(f"No evaluation to draw: {'; '.join(dict.fromkeys(unseen))}.")
        return said + notes.on_schedule(self.comparison, "dips may be deeper")

    def _switches(self, series: Series, *records: Record) -> list[switches.Switches]:
        return [switches.measure(record, record.task_accuracy(series.model)) for record in records]

    def _lines(self) -> list[Line]:
        drawn = {series: _records_to_draw(series) for series in self.comparison.shown}
        chosen = [series for series, records in drawn.items() if len(records[0].step)]
        colours = [self.colours[series.method] for series in chosen]
        return [
            Line(series, drawn[series], _label(self.comparison, series, chosen), *look)
            for series, *look in zip(chosen, colours, style.dashes(colours), strict=True)
        ]


def _records_to_draw(series: Series) -> list[Record]:
    if series.done:
        return [record for _, record in series.done]
    records = [record for _, record in series.with_status("unfinished") or series.runs]
    # A monitored run has only the tasks that it has reached.
    reached = {record: (len(record.loss), len(record.task_end)) for record in records}
    furthest = max(reached.values())
    return [record for record in records if reached[record] == furthest]


def _label(comparison: Comparison, series: Series, among: Sequence[Series]) -> str:
    """The legend's text. Counts of runs come before the settings, which may be cut short."""
    drawn = _records_to_draw(series)
    rest = collections.Counter(record.status for _, record in series.runs if record not in drawn)
    words = [] if series.done else [f"{len(drawn)} {drawn[0].status}"]
    words += [f"less {count} {status}" for status, count in rest.items()]
    words += [f"{len(series.at_chance)} at chance"] if series.at_chance else []
    name = f"{series.name} [{', '.join(words)}]" if words else series.name
    return ", ".join([name, *comparison.settings(series, among)])


def _resolve_classes(classes: Sequence[Any], comparison: Comparison) -> dict[int, str]:
    """Map the classes' numbers to names. A name counts before a number, as in `class_order`."""
    monitored.check_same_numbering(comparison.loaded)
    records = [record for series in comparison.series for _, record in series.runs]
    count = min((len(record.probe_size) // record.domains for record in records), default=0)
    names = provenance(comparison.loaded[0]).get("data", {}).get("class_names", [])[:count]
    names = names if len(names) == count else list(map(str, range(count)))
    places = {str(i): i for i in range(count)} | {name: i for i, name in enumerate(names)}
    for name in classes:
        if str(name) not in places:
            raise unknown("class", str(name), names)
    if not len(classes):
        raise InputError("Name at least one class to follow.")
    return {places[str(name)]: names[places[str(name)]] for name in classes}
