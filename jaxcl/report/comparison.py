"""Group the runs of one or more work directories into series that differ only in their seeds."""

import collections
import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcl.errors import unknown
from jaxcl.report import curves
from jaxcl.report.comparability import DIRECTORY, OLD_DOMAINS, SCORED, varying_fields
from jaxcl.report.options import Options
from jaxcl.results import dips
from jaxcl.results.results import Results
from jaxcl.results.settings import at, field_of, without_repeats
from jaxcl.storage.description import is_monitored
from jaxcl.storage.trace import Record


class StoredRun(NamedTuple):
    results: Results
    record: Record

    def value(self, path: str) -> Any:
        """Return a config field's value in this run. Another method's hyperparameter is NaN."""
        if path == DIRECTORY:
            return str(self.results.workdir)
        if path == OLD_DOMAINS:
            return dips.old_domains(self.record) if len(self.record.baseline) else np.nan
        if path == "stream.tasks" and is_monitored(self.results.config):
            return len(self.record.task_end)
        return self.results._value(self.record, path)


@dataclasses.dataclass(eq=False)
class Series:
    """One model of the runs that have the same method, setting and stage."""

    method: str
    model: str
    stage: str  # "sweep", or "selected" for the reruns of `--select`.
    setting: dict[str, Any]  # The fields that vary in the comparison, as far as it has them.
    given_name: str | None  # By the user.
    copies: list[StoredRun]  # A seed may have been run twice, as in two directories.

    @functools.cached_property
    def runs(self) -> list[StoredRun]:
        """Return one run of each seed: the copy that has come furthest."""
        furthest_first = sorted(self.copies, key=lambda run: -len(run.record.loss))
        by_seed = {run.record.seed: run for run in reversed(furthest_first)}
        return [by_seed[seed] for seed in sorted(by_seed)]

    def with_status(self, status: str) -> list[StoredRun]:
        return [run for run in self.runs if run.record.status == status]

    @property
    def done(self) -> list[StoredRun]:
        return self.with_status("done")

    @functools.cached_property
    def at_chance(self) -> list[StoredRun]:
        return [run for run in self.done if run.results._at_chance(run.record, self.model)]

    @functools.cached_property
    def drawn(self) -> list[Record]:
        """Return its finished runs or, if it has none, those that have come furthest."""
        if self.done:
            return [record for _, record in self.done]
        records = [record for _, record in self.with_status("unfinished") or self.runs]
        # A monitored run has only the tasks that it has reached.
        reached = {record: (len(record.loss), len(record.task_end)) for record in records}
        furthest = max(reached.values())
        return [record for record in records if reached[record] == furthest]

    @functools.cached_property
    def switches(self) -> list[curves.Switches]:
        return [curves.measure_switches(r, r.task_accuracy(self.model)) for r in self.drawn]

    @property
    def is_served(self) -> bool:
        return self.model == self.runs[0].record.models[0]

    @property
    def own_name(self) -> str:
        return f"{self.method} (ema)" if self.model == "ema" else self.method

    @property
    def name(self) -> str:
        if not self.given_name:
            return self.own_name
        return self.given_name if self.is_served else f"{self.given_name} (ema)"

    @property
    def shared_setting(self) -> dict[str, Any]:
        return {p: value for p, value in self.setting.items() if not p.startswith("recipes.")}

    @property
    def problem(self) -> str:
        """Return the part of its setting that decides which examples are scored, as a key."""
        return str({p: v for p, v in self.setting.items() if p in (*SCORED, "data.source")})

    @functools.cached_property
    def is_tuning(self) -> bool:
        """Tell whether a selection has chosen among its runs, whose best is then partly luck."""
        return self.stage == "sweep" and any(self.method in r._choices for r, _ in self.copies)

    @functools.cached_property
    def is_chosen(self) -> bool:
        """Tell whether a selection has chosen its setting."""
        return any(rerun[:2] == record.id[:2] for r, record in self.copies for rerun in r._reruns)

    def values(self, metric: str) -> dict[int, float]:
        """Return a metric of each finished run, by seed."""
        return {r.seed: own._metrics(r, self.model).get(metric, np.nan) for own, r in self.done}

    @functools.cached_property
    def score(self) -> float:
        """Rank it among its method's: by validation accuracy, but last if a run is not done."""
        final = list(self.values("val_acc").values())
        if self.runs[0].record.metric:  # A monitored method has no settings to rank.
            return 0.0
        return float(np.mean(final)) - (len(final) < len(self.runs)) if final else -2.0

    def differing(self, others: Sequence["Series"]) -> list[str]:
        """List its fields that one of the others has with another value."""
        fields = self.setting.items()
        return [p for p, value in fields if any(s.setting.get(p, value) != value for s in others)]

    def telling(self, among: Sequence["Series"]) -> list[str]:
        """List only the fields without which it could be taken for another of `among`."""
        return self.differing([other for other in among if other.name == self.name])


class Comparison:
    """All the series. Raises `InputError` if the directories' accuracies are not comparable."""

    def __init__(self, sources: Sequence[Results], options: Options):
        chosen = options.methods
        self.options = options
        self.loaded = [_only(results, chosen) for results in sources] if chosen else sources
        self.has_choices = any(results._choices for results in self.loaded)
        self.fields = varying_fields(self.loaded)
        self.measure = sources[0]._measure
        self.metrics = sources[0]._names
        extras = (name for results in self.loaded for name in results._extras)
        self.columns = list(dict.fromkeys([*self.metrics, *extras]))
        self.series = self._gather()
        if chosen:
            self.series.sort(key=lambda series: chosen.index(series.method))
            self.fields = [p for p in self.fields if any(p in s.setting for s in self.series)]
        self.reported = [series for series in self.series if not series.is_tuning]
        self.done = [run for series in self.series for run in series.done]
        self.methods = list(dict.fromkeys(series.method for series in self.series))
        if options.baseline not in (None, *self.methods):
            raise unknown("baseline", str(options.baseline), self.methods)
        default = "er" if "er" in self.methods else next(iter(self.methods), None)
        self.baseline = options.baseline or default

    def in_percent(self, column: str) -> bool:
        return column in self.metrics and not self.measure.name

    def at_stage(self, stage: str) -> list[Series]:
        return [series for series in self.series if series.stage == stage]

    def settings(self, series: Series, among: Sequence[Series]) -> list[str]:
        """Spell out the fields in which a series differs from `among` or its method's others."""
        if not self.options.settings:
            return self.in_words(series.setting, series.telling(among))
        siblings = [other for other in self.series if other.method == series.method]
        return self.in_words(series.setting, series.differing([*among, *siblings]))

    def in_words(self, setting: dict[str, Any], paths: Sequence[str]) -> list[str]:
        """Write fields as `name=value`, without the sections that a name is clear without."""
        words = []
        for path in without_repeats(paths):
            name = field_of(path)
            keys = name.split(".")
            # A hyperparameter of a method's part keeps the part's name.
            in_section = any(keys[0] in results.config for results in self.loaded)
            if in_section and "_" in keys[-1] and keys[-1] != "batch_size":
                name = keys[-1]
            words.append(f"{name}={setting[path]}")
        return words

    def pairs(self) -> list[tuple[Series, Series]]:
        """Pair each series with the baseline's counterpart, which is at the same stage."""
        bases = [s for s in self.series if s.method == self.baseline and s.is_served]
        rivals = collections.defaultdict(list)
        for base in bases:
            rivals[base.stage, base.problem].append(base)
        others = [series for series in self.series if series not in bases]
        return [(s, base) for s in others for base in _counterparts(s, rivals[s.stage, s.problem])]

    def _gather(self) -> list[Series]:
        found: dict[tuple[str, ...], Series] = {}
        for run in (StoredRun(each, record) for each in self.loaded for record in each._records):
            stage = run.results._stage(run.record)
            if stage == "superseded":
                continue
            method = run.record.method
            values = {path: run.value(path) for path in self.fields}
            setting = {path: value for path, value in values.items() if value == value}
            for model in run.record.models:
                key = method, model, stage, json.dumps(setting)
                new = Series(method, model, stage, setting, self.options.names.get(method), [])
                found.setdefault(key, new).copies.append(run)
        return list(found.values())


def _only(results: Results, methods: Sequence[str]) -> Results:
    """Leave the other methods out of the runs and the config, so that no note names one."""
    config = results.config
    kept = {
        "methods": [name for name in methods if name in config["methods"]],
        "planned": [grid for grid in config["planned"] if grid["method"] in methods],
        "recipes": {name: each for name, each in config["recipes"].items() if name in methods},
        "selected": {name: each for name, each in config["selected"].items() if name in methods},
    }
    records = [record for record in results._records if record.method in methods]
    return Results(results.workdir, config | kept, records)


def _counterparts(series: Series, bases: list[Series]) -> list[Series]:
    """Choose among the baseline's series of the same stage that score the same examples."""

    def unswept(each: Series) -> dict[str, Any]:
        return {path: at(each.runs[0].results.config, path) for path in each.shared_setting}

    if any(base.method == series.method for base in bases):  # This is its moving average.
        return [base for base in bases if base.setting == series.setting]
    if series.stage == "selected":  # Each has its own best setting, so equal ones mean nothing.
        directories = {results for results, _ in series.copies}
        alike = [base for base in bases if any(r in directories for r, _ in base.copies)]
        alike = alike or [base for base in bases if unswept(base) == unswept(series)]
    else:
        alike = [base for base in bases if base.shared_setting == series.shared_setting]
    return alike or (bases if len(bases) == 1 else [])
