"""Group the runs of one or more work directories into series that differ only in their seeds."""

import collections
import dataclasses
import functools
import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcl.errors import InputError, unknown
from jaxcl.report import monitored
from jaxcl.report.cells import Estimate
from jaxcl.report.options import Options, only
from jaxcl.report.provenance import remarks
from jaxcl.results.results import Results
from jaxcl.results.settings import at, field_of, without_repeats
from jaxcl.storage import edits
from jaxcl.storage.description import (
    data_fingerprints,
    differences,
    identity,
    is_monitored,
    overrides_in,
)
from jaxcl.storage.trace import Record, RunId

DIRECTORY = "directory"  # A field, where nothing else tells two directories' methods apart.
_TASKS = "stream.tasks"
_SECTIONS = "model", "optimizer", "augmentation", "memory", "stream"  # A method may have its own.

# The fields that decide which examples are scored. The others are about training.
_SCORED = (
    *("data.classes", "data.train_per_class", "evaluation.probe", "evaluation.task_incremental"),
    *("stream.scenario", "stream.tasks", "stream.first_task_classes", "stream.classes_per_task"),
    *("stream.task_classes", "stream.visits", "stream.rotation", "stream.run"),
    *("stream.class_order", "stream.domain_order", "stream.disjoint"),
)
_MOST_OF_A_METHOD, _MOST_SHOWN = 4, 12  # Series in a figure. There are four kinds of line.


class Run(NamedTuple):
    results: Results
    record: Record

    def value(self, path: str) -> Any:
        """A config field's value in this run. Another method's hyperparameter is NaN."""
        if path == DIRECTORY:
            return str(self.results.workdir)
        if path == _TASKS and self.is_monitored:
            return len(self.record.task_end)
        return self.results._value(self.record, path)

    @property
    def is_monitored(self) -> bool:
        return is_monitored(self.results.config)


@dataclasses.dataclass(frozen=True, eq=False)
class Series:
    method: str
    model: str
    setting: dict[str, Any]  # The fields that vary in the comparison, as far as it has them.
    stage: str  # "sweep", or "selected" for the reruns of `--select`.
    runs: list[Run]
    sources: dict[Results, RunId]  # One of its runs in each directory that has some.
    given_name: str | None = None

    @property
    def own_name(self) -> str:
        return f"{self.method} (ema)" if self.model == "ema" else self.method

    @property
    def name(self) -> str:
        """A name that the user gave stands alone for the model that the method serves."""
        if not self.given_name:
            return self.own_name
        return self.given_name + ("" if self.model == self.runs[0].record.models[0] else " (ema)")

    @property
    def circumstances(self) -> str:
        """Its setting, without the method's own hyperparameters."""
        return str({p: v for p, v in self.setting.items() if not p.startswith("recipes.")})

    @property
    def problem(self) -> str:
        """The part of its setting that decides which examples are scored."""
        return str({p: v for p, v in self.setting.items() if p in (*_SCORED, "data.source")})

    @property
    def done(self) -> list[Run]:
        return self.with_status("done")

    @functools.cached_property
    def at_chance(self) -> list[Run]:
        """Its finished runs that ended at chance. They are in its means."""
        return [run for run in self.done if run.results._at_chance(run.record, self.model)]

    @property
    def is_tuning(self) -> bool:
        """Whether a selection has chosen among its runs, whose best is therefore partly luck."""
        return self.stage == "sweep" and any(self.method in r._choices for r in self.sources)

    @property
    def is_chosen(self) -> bool:
        """Whether a selection has chosen its setting."""
        return any(
            rerun[:2] == run[:2]
            for results, run in self.sources.items()
            for rerun in results._reruns
        )

    def with_status(self, status: str) -> list[Run]:
        return [run for run in self.runs if run.record.status == status]

    def values(self, metric: str) -> dict[int, float]:
        """The metric of each finished run, by seed."""
        return {r.seed: results._metrics(r, self.model)[metric] for results, r in self.done}

    def estimate(self, metric: str) -> Estimate:
        return Estimate.from_values(list(self.values(metric).values()))

    @functools.cached_property
    def score(self) -> float:
        """To rank a method's settings: validation accuracy, but last if a run has not finished."""
        final = list(self.values("val_acc").values())
        return float(np.mean(final)) - (len(final) < len(self.runs)) if final else -2.0


class Comparison:
    """All the series. Raises `InputError` if the directories' accuracies are not comparable."""

    def __init__(self, sources: Sequence[Results], options: Options = Options()):
        self.options, chosen = options, options.methods
        self.loaded = loaded = [only(each, chosen) for each in sources] if chosen else sources
        swept = [path for results in loaded for path in results._swept]
        pairs = itertools.combinations(loaded, 2)
        others = [path for pair in pairs for path in _differing_fields(*pair)]
        others += [_TASKS] if any(map(monitored.task_counts_differ, loaded)) else []
        self.fields = list(dict.fromkeys([*swept, *others]))
        self.twins = 0  # Runs that were made twice, as in two directories.
        self.series = self._gather_series()
        if chosen:
            self.series.sort(key=lambda series: chosen.index(series.method))
            self.fields = [p for p in self.fields if any(p in s.setting for s in self.series)]
        self._by_method: dict[str, list[Series]] = {}
        for series in self.series:
            self._by_method.setdefault(series.method, []).append(series)
        self.methods = list(self._by_method)

    def at_stage(self, stage: str) -> list[Series]:
        return [series for series in self.series if series.stage == stage]

    @property
    def has_choices(self) -> bool:
        return any(results._choices for results in self.loaded)

    @functools.cached_property
    def remarks(self) -> dict[Results, list[str]]:
        return {results: remarks(results) for results in self.loaded}

    @functools.cached_property
    def reported(self) -> list[Series]:
        """All the series but the tuning of a method that has been selected."""
        return [series for series in self.series if not series.is_tuning]

    @property
    def unselected(self) -> list[Series]:
        """The series that are reported although no selection chose them."""
        return [series for series in self.reported if series.stage == "sweep"]

    @functools.cached_property
    def shown(self) -> list[Series]:
        """The series to draw: those reported, and of many unselected settings only the best."""
        hidden = set()
        for method in self.methods:
            own = [series for series in self.unselected if series.method == method]
            if len(own) > _MOST_OF_A_METHOD or len(self.reported) > _MOST_SHOWN:
                ranked = sorted(own, key=lambda series: -series.score)
                best = {series.problem: series.setting for series in reversed(ranked)}
                hidden |= {series for series in own if series.setting != best[series.problem]}
        return [series for series in self.reported if series not in hidden]

    def settings(self, series: Series, among: Sequence[Series]) -> list[str]:
        """As text, its fields that differ from those of `among` or its method's other series."""
        if not self.options.settings:
            return self.told_apart(series, among)
        return _in_words(series, differing(series, [*among, *self._by_method[series.method]]))

    def told_apart(self, series: Series, among: Sequence[Series]) -> list[str]:
        """As text, only the fields without which it could be taken for another of `among`."""
        return _in_words(series, differing(series, [s for s in among if s.name == series.name]))

    def baseline(self, name: str | None) -> str | None:
        if name is not None and name not in self.methods:
            raise unknown("baseline", name, self.methods)
        return name or ("er" if "er" in self.methods else next(iter(self.methods), None))

    def pairs(self, baseline: str | None) -> list[tuple[Series, Series]]:
        """Pair each series with the baseline's counterpart, which is at the same stage."""
        bases = [
            s for s in self.series if s.method == baseline and s.model == s.runs[0].record.models[0]
        ]
        rivals = collections.defaultdict(list)
        for base in bases:
            rivals[base.stage, base.problem].append(base)
        return [
            (series, base)
            for series in self.series
            if series not in bases
            for base in _counterparts(series, rivals[series.stage, series.problem])
        ]

    def _gather_series(self) -> list[Series]:
        found: dict[tuple[str, str, str, str], dict[int, Run]] = {}
        settings = {}
        sources: dict[tuple[str, ...], dict[Results, RunId]] = collections.defaultdict(dict)
        for run in (Run(results, record) for results in self.loaded for record in results._records):
            if (stage := run.results._stage(run.record)) == "superseded":
                continue
            values = {path: run.value(path) for path in self.fields}
            setting = {path: value for path, value in values.items() if value == value}
            for model in run.record.models:
                key = run.record.method, model, stage, json.dumps(setting)
                settings[key], seeds = setting, found.setdefault(key, {})
                sources[key][run.results] = run.record.id
                twin = seeds.get(run.record.seed)
                self.twins += bool(twin) and model == run.record.models[0]
                seeds[run.record.seed] = max(twin or run, run, key=lambda r: len(r.record.loss))
        runs = {key: [seeds[seed] for seed in sorted(seeds)] for key, seeds in found.items()}
        return [
            Series(
                method=key[0],
                model=key[1],
                stage=key[2],
                setting=settings[key],
                runs=runs[key],
                sources=sources[key],
                given_name=self.options.names.get(key[0]),
            )
            for key in found
        ]


def _counterparts(series: Series, bases: Sequence[Series]) -> list[Series]:
    """Choose among the baseline's series of the same stage that score the same examples."""
    if any(base.method == series.method for base in bases):  # This is its moving average.
        return [base for base in bases if base.setting == series.setting]
    if series.stage == "selected":  # Each has its own best setting, so equal ones mean nothing.
        alike = [base for base in bases if base.sources.keys() & series.sources.keys()]
        alike = alike or [base for base in bases if _given(base) == _given(series)]
    else:
        alike = [base for base in bases if base.circumstances == series.circumstances]
    return alike or (list(bases) if len(bases) == 1 else [])


def _given(series: Series) -> dict[str, Any]:
    """Return what its directory's config has for the shared fields that vary."""
    config = series.runs[0].results.config
    return {path: at(config, path) for path in series.setting if not path.startswith("recipes.")}


def differing(series: Series, others: Sequence[Series]) -> list[str]:
    """Its fields that one of the others has with another value."""
    fields = series.setting.items()
    return [p for p, value in fields if any(s.setting.get(p, value) != value for s in others)]


def _in_words(series: Series, paths: Sequence[str]) -> list[str]:
    return [f"{short(path)}={series.setting[path]}" for path in without_repeats(paths)]


def short(path: str) -> str:
    """A field's name, without the sections that it is clear without."""
    keys = path.split(".")
    if keys[0] == "recipes" and keys[2] not in _SECTIONS:
        return field_of(path)
    path = field_of(path)
    return keys[-1] if "_" in keys[-1] and keys[-1] != "batch_size" else path


def _differing_fields(a: Results, b: Results) -> list[str]:
    """The fields in which two directories differ."""
    if is_monitored(a.config) or is_monitored(b.config):
        monitored.check_same_tasks(a, b)
        # Nothing shows that a name means the same method in both.
        return [DIRECTORY] if set(a.config["methods"]) & set(b.config["methods"]) else []
    found = list(differences(identity(a.config), identity(b.config)))
    reasons = [
        f"{path} is {json.dumps(one)} in the first and {json.dumps(other)} in the second"
        for path, one, other in found
        if path in _SCORED and not (path in a._swept and path in b._swept)
    ]
    if not reasons and data_fingerprints(a.config).isdisjoint(data_fingerprints(b.config)):
        one, other = (results.config["data"] for results in (a, b))
        reasons = [f"their data differ ({one['source']} and {other['source']}, by fingerprint)"]
    if reasons:
        raise InputError(
            f"The runs of {a.workdir} and {b.workdir} cannot be compared: {'; '.join(reasons)}. "
            "Report on each alone, or put them in one table with --side-by-side."
        )
    for name in a.config["recipes"]:
        if name in b.config["recipes"]:
            found += differences(_recipe(a, name), _recipe(b, name), f"recipes.{name}")
    both = a.config["weight_fingerprints"].keys() & b.config["weight_fingerprints"].keys()
    one, other = ({name: r.config["weight_fingerprints"][name] for name in both} for r in (a, b))
    found += differences(one, other, "weight_fingerprints")
    known = [{*r.config["source_fingerprints"], *r.config["code_fingerprints"]} for r in (a, b)]
    verdicts = (edits.verdict(a.config, b.config, path) for path in known[0] & known[1])
    # A method may be built of other parts, or of other code, under the same name.
    fields = [DIRECTORY] if "edited" in verdicts else []
    return fields + [
        DIRECTORY if "fingerprints." in path or dict in (type(one), type(other)) else path
        for path, one, other in found
        if path != "data.source"
    ]


def _recipe(results: Results, name: str) -> dict[str, Any]:
    """Return a stored method, with each of its overrides as a field that is not None."""
    recipe = results.config["recipes"][name]
    if not (overrides := overrides_in(recipe)):
        return recipe
    return recipe | {"overrides": None} | {path: [value] for path, value in overrides.items()}
