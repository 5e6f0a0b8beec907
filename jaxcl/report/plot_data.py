"""What the figures and the page show: a line for each series, and its curves over time."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from jaxcl.errors import InputError, unknown
from jaxcl.report import curves, notes
from jaxcl.report.comparability import check_same_numbering
from jaxcl.report.comparison import Comparison, Series
from jaxcl.report.curves import Band
from jaxcl.storage.trace import Record

# Petroff's ten (2021), which are far apart under the common kinds of colour blindness.
_COLOURS = (
    *("#3f90da", "#ffa90e", "#bd1f01", "#94a4a2", "#832db6"),
    *("#a96b59", "#e76300", "#b9ac70", "#717581", "#92dadd"),
)
# So that a paper's figures from several reports agree.
_USUAL_COLOUR = {
    **{"steady": 0, "stable": 0, "er_ed": 1, "er": 2, "finetune": 3, "er_mt_ed": 4, "er_lwf": 5},
    **{"er_clip": 7, "joint": 8, "ar1_class_weight": 0, "ar1_undersample": 1, "ar1": 2},
}
Dash = Literal["solid", "dashed", "dotted", "dashdot"]
_DASHES = get_args(Dash)
_MOST_LINES = 12
_LONGEST_CLOSE_UP = 200  # Steps.


class Pen(NamedTuple):
    colour: str
    dash: Dash = "solid"


@dataclasses.dataclass(frozen=True, eq=False)
class PlotLine:
    """The curves of one series, over the runs that it draws. Accuracies are in %."""

    series: Series
    label: str
    pen: Pen
    records: Sequence[Record]

    @functools.cached_property
    def _accuracy(self) -> Band:
        def columns(record: Record) -> np.ndarray:
            by_task = record.task_accuracy(self.series.model)
            overall = curves.mean_so_far(by_task), curves.worst_case(by_task, record.task)
            return np.column_stack([*overall, by_task])

        return curves.band(self.records, columns).scaled(100)

    @property
    def average(self) -> Band:
        return self._accuracy.column(0)

    @property
    def worst_case(self) -> Band:
        return self._accuracy.column(1)

    @property
    def tasks(self) -> Band:
        return self._accuracy.column(slice(2, None))

    def task(self, number: int) -> Band | None:
        return self.tasks.column(number) if number < self.tasks.mean.shape[1] else None

    @property
    def current(self) -> Band:
        """Return the accuracy on the task that is being learnt, or its domains' mean score."""

        def own(record: Record) -> np.ndarray:
            return record.task_accuracy(self.series.model)[np.arange(len(record.step)), record.task]

        return curves.band(self.records, own).scaled(self.records[0].measure.factor)

    def domain(self, name: str) -> Band:
        """Return one domain's score, from any baseline on."""
        records = self.records
        model = self.series.model
        curve = curves.band(records, lambda r: r.scores(model)[:, r.domain_names.index(name)])
        before = [record.baseline[record.domain_names.index(name)] for record in records]
        first = 0, np.mean(before), np.std(before, ddof=min(1, len(before) - 1))
        return Band(*map(np.append, first, curve)) if np.isfinite(first[1]) else curve

    @property
    def probe_loss(self) -> Band | None:
        """Return the `[points, tasks]` loss on the probe, if it was recorded."""
        records = self.records
        if not all(record.probe_loss.shape[-1] for record in records):
            return None
        return curves.band(records, lambda record: record.task_loss(self.series.model))

    @property
    def scalar_names(self) -> tuple[str, ...]:
        return "loss", *self.records[0].scalar_names

    def scalar(self, name: str) -> Band:
        def values(record: Record) -> np.ndarray:
            logged = record.scalar_names
            return record.loss if name == "loss" else record.scalars[:, logged.index(name)]

        return curves.band(self.records, values, every_step=True)


class PlotData:
    """The lines to draw, and the task, classes and span of tasks that they show.

    Raises `InputError` if the runs do not have those.
    """

    def __init__(self, comparison: Comparison):
        self.comparison = comparison
        self.options = options = comparison.options
        self.measure = comparison.measure
        chosen = [series for series in self.shown if len(series.drawn[0].step)]
        labels = [self._label(series, chosen) for series in chosen]
        drawn = [series.drawn for series in chosen]
        if all(len(record.task_end) == 1 for own in drawn for record in own):
            # With no switches to line up, time stays in steps however long each run is.
            longest = np.array([max((r.task_end[0] for own in drawn for r in own), default=0)])
            drawn = [[record.replace(task_end=longest) for record in own] for own in drawn]
        self.lines = list(map(PlotLine, chosen, labels, self.pens(chosen), drawn))
        self.records = [record for own in drawn for record in own]
        ends = [record.task_end for record in self.records]
        # Time is in steps only where all runs agree on them.
        alike = ends and all(np.array_equal(end, ends[0]) for end in ends)
        self.task_end = ends[0] if alike else None
        self.time_title = "step" if alike else "task"
        tasks = max(map(len, ends), default=0)
        first, last = options.span or (0, tasks - 1)
        self.span = range(first, last + 1)
        self.task = options.task or 0
        for number in self.task, first, last:
            if self.lines and not 0 <= number < tasks:
                raise InputError(f"There is no task {number}: they are 0 to {tasks - 1}.")
        self.classes = {} if options.classes is None else _classes(options.classes, comparison)

    @functools.cached_property
    def shown(self) -> list[Series]:
        """List the series that are reported, but of many unselected settings only the best."""
        reported = self.comparison.reported
        hidden = set()
        for method in self.comparison.methods:
            own = [s for s in reported if s.method == method and s.stage == "sweep"]
            if len(own) > len(_DASHES) or len(reported) > _MOST_LINES:
                ranked = sorted(own, key=lambda series: -series.score)
                best = {series.problem: series.setting for series in reversed(ranked)}
                hidden |= {series for series in own if series.setting != best[series.problem]}
        return [series for series in reported if series not in hidden]

    @property
    def scalar_names(self) -> list[str]:
        return list(dict.fromkeys(name for line in self.lines for name in line.scalar_names))

    @property
    def domain_names(self) -> tuple[str, ...]:
        return self.records[0].domain_names if self.records else ()

    def pens(self, chosen: Sequence[Series]) -> list[Pen]:
        """Give each series its method's colour, and a dash that differs from that colour's last."""
        by_method = colours(self.comparison.methods)
        used = [by_method[series.method] for series in chosen]
        return [Pen(c, _DASHES[used[:i].count(c) % len(_DASHES)]) for i, c in enumerate(used)]

    def x(self, time: Any) -> np.ndarray:
        """Convert times in tasks to the unit of `time_title`."""
        ends = self.task_end
        return time if ends is None else np.interp(time, np.arange(len(ends) + 1), [0, *ends])

    def within_span(self, curve: Band) -> Band:
        return curve.at((curve.time >= self.span.start) & (curve.time <= self.span.stop))

    @property
    def followed_title(self) -> str:
        names = list(self.classes.values())
        if not names:
            return f"accuracy on task {self.task}, %"
        listed = ", ".join(names) if len(", ".join(names)) <= 40 else f"{names[0][:30]} and others"
        return f"accuracy on {'classes' if len(names) > 1 else 'class'} {listed}, %"

    def followed(self, line: PlotLine) -> Band | None:
        """Return the accuracy on the chosen task, or the mean over the chosen classes so far."""

        def mean(record: Record) -> np.ndarray:
            return curves.mean_so_far(record.class_accuracy(line.series.model, list(self.classes)))

        if not self.classes:
            return line.task(self.task)
        return curves.band(line.records, mean).scaled(100)

    @functools.cached_property
    def novel(self) -> np.ndarray:
        """Tell for each task whether it brings a new class or domain, in every run."""
        novel = np.ones(max(len(record.task_end) for record in self.records), bool)
        for record in self.records:
            known = np.logical_or.accumulate(record.task_classes).sum(1)
            novel[: len(known)] &= np.diff(known, prepend=0) > 0
        return novel

    def close_up(self, line: PlotLine) -> Band | None:
        """Return the old tasks' accuracy by steps since a switch, over each seed's switches."""
        span = slice(max(self.span.start - 1, 0), self.span.stop - 1)
        by_seed = [run.close_up[span] for run in line.series.switches]
        if not all(by_seed):
            return None
        # A few short tasks are left out, so that they do not cut the others off.
        lengths = [len(curve) for views in by_seed for curve in views]
        length = min(
            int(np.quantile(lengths, 0.1, method="lower")),
            *(max(map(len, views)) for views in by_seed),
            curves.BEFORE + _LONGEST_CLOSE_UP,
        )
        time = np.arange(length) + 1 - curves.BEFORE
        if np.median([run.first[span].mean() for run in line.series.switches]) >= time[-1]:
            return None  # It would be a line between two evaluations.
        means = [np.mean([c[:length] for c in views if len(c) >= length], 0) for views in by_seed]
        deviation = np.std(means, 0, ddof=min(1, len(means) - 1))
        return Band(time, np.mean(means, 0), deviation).scaled(100)

    @functools.cached_property
    def caption(self) -> list[str]:
        seeds = sorted({len(line.series.drawn) for line in self.lines})
        count = " or ".join(map(str, seeds)) if len(seeds) < 3 else f"{seeds[0]} to {seeds[-1]}"
        said = ["One seed." if seeds == [1] else f"Mean ± deviation over {count} seeds."]
        shown = self.shown
        selected = {series.name for series in shown if series.stage == "selected"}
        if selected:
            others = [series for series in shown if series.stage == "sweep"]
            names = [self._label(s, shown) if s.name in selected else s.name for s in others]
            but = f"; not selected: {'; '.join(dict.fromkeys(names))}" if names else ""
            said.append(f"The settings that were selected, on fresh seeds{but}.")
        if len(shown) < len(self.comparison.reported):
            said.append("Best settings by val_acc.")
        unseen = [self._label(series, shown) for series in shown if not len(series.drawn[0].step)]
        if unseen:
            said.append(f"No evaluation to draw: {'; '.join(dict.fromkeys(unseen))}.")
        return said + notes.on_schedule(self.comparison, "dips may be deeper")

    def _label(self, series: Series, among: Sequence[Series]) -> str:
        """Write a legend's text. Counts of runs come first, as the settings may be cut short."""
        drawn = series.drawn
        rest = collections.Counter(r.status for _, r in series.runs if r not in drawn)
        words = [] if series.done else [f"{len(drawn)} {drawn[0].status}"]
        words += [f"less {count} {status}" for status, count in rest.items()]
        words += [f"{len(series.at_chance)} at chance"] if series.at_chance else []
        name = f"{series.name} [{', '.join(words)}]" if words else series.name
        return ", ".join([name, *self.comparison.settings(series, among)])


def colours(methods: Sequence[str]) -> dict[str, str]:
    """Give each method a colour. They repeat only beyond ten methods."""
    # Of two methods with one usual colour, the first gets it.
    usual = {_USUAL_COLOUR[m]: m for m in reversed(methods) if m in _USUAL_COLOUR}
    chosen = {method: _COLOURS[place] for place, method in usual.items()}
    others = [method for method in methods if method not in chosen]
    free = [colour for colour in _COLOURS if colour not in chosen.values()]
    return chosen | dict(zip(others, [*free, *_COLOURS * len(others)], strict=False))


def _classes(wanted: Sequence[str], comparison: Comparison) -> dict[int, str]:
    """Map the classes' numbers to names. A name counts before a number, as in `class_order`."""
    if not wanted:
        raise InputError("Name at least one class to follow.")
    if comparison.measure.name:
        raise InputError(f"Runs with a {comparison.measure.name} have no classes to follow.")
    check_same_numbering(comparison.loaded)
    records = [record for series in comparison.series for _, record in series.runs]
    count = min((len(record.probe_size) // record.domains for record in records), default=0)
    names = comparison.loaded[0]._provenance.get("data", {}).get("class_names", [])[:count]
    names = names if len(names) == count else list(map(str, range(count)))
    places = {str(i): i for i in range(count)} | {name: i for i, name in enumerate(names)}
    for name in wanted:
        if name not in places:
            raise unknown("class", name, names)
    return {places[name]: names[places[name]] for name in wanted}
