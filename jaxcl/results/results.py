"""Read a work directory, finished or not. Every metric is computed from the stored traces."""

import collections
import functools
import json
import math
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxcl.errors import InputError, unknown
from jaxcl.results import metrics, settings
from jaxcl.storage import files
from jaxcl.storage.description import swept_fields
from jaxcl.storage.files import AnyPath
from jaxcl.storage.trace import Measure, Record, RunId, Trace, seeds_by_method
from jaxcl.storage.workdir import Workdir
from jaxcl.utils.text import csv_text

if TYPE_CHECKING:
    from pandas import DataFrame


class Choice(NamedTuple):
    """What `--select` last chose for a method. Every table, figure and note reads it from here."""

    metric: str
    score: float  # Its mean over the seeds of the tuning.
    setting: dict[str, Any]  # The swept fields' values, as `settings.plain` names them.
    reruns: list[RunId]  # On fresh seeds. They need not have started.


class Results:
    """The runs of a work directory, as they were when `jaxcl.load` or `jaxcl.run` returned.

    Attributes:
        workdir: The directory's path.
        config: The content of its `config.json`, in the present format.
    """

    def __init__(self, workdir: AnyPath, config: dict[str, Any], records: list[Record]):
        self.workdir = workdir
        self.config = config
        self._swept = swept_fields(config)
        self._seeds = set(config["seeds"])
        self._records = sorted(records, key=self._order)
        self._computed: dict[tuple[Record, str], dict[str, float]] = {}

    @functools.cached_property
    def rows(self) -> list[dict[str, Any]]:
        """List the rows of `results.csv`: a dict for each evaluated model of each ended run.

        The keys are `method`, `seed`, `model`, each swept field, `status` (`"done"` or
        `"diverged"`), the metrics as fractions or in a score's own unit, `memory_bytes`,
        `at_chance`, the costs, the mean of each scalar that a part logs and, after `select`,
        `stage`. A value that is undefined is NaN. `at_chance` is true for a model that finished
        no better than a constant answer, as when its units have died.
        """
        ended = [record for record in self._records if record.status != "unfinished"]
        return [self._row(record, model) for record in ended for model in record.models]

    def to_pandas(self) -> "DataFrame":
        """Return `rows` as a pandas `DataFrame`, with the columns of `results.csv`."""
        import pandas

        return pandas.DataFrame(self.rows, columns=self._columns)

    def trace(
        self,
        method: str | None = None,
        seed: int | None = None,
        model: str | None = None,
        where: Mapping[str, Any] | None = None,
    ) -> Trace:
        """Look up one run's accuracies and loss over time.

        Arguments that are not needed to single out one run may be left out.

        Args:
            method: The method's name.
            seed: The run's seed.
            model: `"student"`, or `"ema"` for the exponential moving average of its weights.
                By default the student, or the model that a method such as `stable` serves.
            where: Values of swept fields, as in `{"memory.size": 500}`.

        Returns:
            The run's `Trace`, as far as it has come.

        Raises:
            InputError: If not exactly one run matches, or that model was not evaluated.
        """
        record = self._find(method, seed, where)
        return record.trace(record.model(model))

    def __repr__(self) -> str:
        return f"<jaxcl.Results: {len(self._records)} runs in {self.workdir}>"

    @functools.cached_property
    def _columns(self) -> list[str]:
        stage = ["stage"] if self.config["selected"] else []
        measured = *self._names, "memory_bytes", "at_chance", *self._extras
        every = "method", "seed", "model", *self._swept, "status", *measured, *stage
        return list(dict.fromkeys(every))

    @functools.cached_property
    def _measure(self) -> Measure:
        return Measure(**self.config.get("monitor", {}).get("metric", {}))

    @property
    def _names(self) -> tuple[str, ...]:
        return metrics.OF_SCORES if self._measure.name else metrics.NAMES

    @functools.cached_property
    def _extras(self) -> tuple[str, ...]:
        """Name the columns that are neither accuracies nor scores."""
        logged = {name for record in self._records for name in record.scalar_names}
        return *metrics.COSTS, *sorted(logged.difference(metrics.NAMES, metrics.COSTS))

    def _row(self, record: Record, model: str) -> dict[str, Any]:
        row = {"method": record.method, "seed": record.seed, "model": model}
        row |= self._setting(record) | {"status": record.status, "stage": self._stage(record)}
        row = self._metrics(record, model) | row | {"at_chance": self._at_chance(record, model)}
        row["memory_bytes"] = record.memory_bytes if record.memory_bytes >= 0 else math.nan
        return {column: row.get(column, math.nan) for column in self._columns}

    def _find(
        self, method: str | None, seed: int | None, where: Mapping[str, Any] | None
    ) -> Record:
        if not isinstance(where or {}, Mapping) or any(map(np.ndim, (where or {}).values())):
            raise InputError(f'where must look like {{"memory.size": 500}}, not {where!r}.')
        found = [r for r in self._records if method in (None, r.method) and seed in (None, r.seed)]
        for path, wanted in (where or {}).items():
            if f"recipes.{path}" in self._swept:  # As the tables head it.
                path = f"recipes.{path}"
            if path not in self._swept and isinstance(settings.at(self.config, path), dict):
                raise unknown("swept field", path, self._swept)
            found = [record for record in found if _same(self._value(record, path), wanted)]
        if len(found) != 1:
            asked = f"method={method!r} and seed={seed!r}" + (f", where {where}" if where else "")
            raise InputError(f"{len(found)} runs in {self.workdir} have {asked}. {self._remedy()}")
        return found[0]

    def _metrics(self, record: Record, model: str) -> dict[str, float]:
        if record.status == "done" and (record, model) not in self._computed:
            if record.metric:
                own = metrics.of_scores(record, model)
            else:
                own = metrics.compute([record.trace(model)])
            self._computed[record, model] = metrics.of_any_run(record) | own
        return self._computed.get((record, model), {})

    def _at_chance(self, record: Record, model: str) -> bool:
        if record.status != "done" or record.metric:
            return False
        last = record.at_evaluations(slice(-1, None))
        is_told_task = self._value(record, "evaluation.task_incremental") is True
        answers = len(record.task_end) if is_told_task else 1
        return metrics.at_chance(last.class_accuracy(model), answers)

    def _rank(self, by_seed: Sequence[Record], metric: str) -> tuple[bool, float]:
        """Give a key by which the better of two settings is the greater.

        One that ended at chance on any seed comes last, since what learns nothing has no dips.
        """
        learns = not any(self._at_chance(record, record.models[0]) for record in by_seed)
        sign = -1 if metric in metrics.LOWER_IS_BETTER else 1
        return learns, round(sign * self._score(by_seed, metric), 9)  # Rounding breaks no tie.

    def _score(self, by_seed: Sequence[Record], metric: str) -> float:
        return float(np.mean([self._metrics(r, r.models[0])[metric] for r in by_seed]))

    def _value(self, record: Record, path: str) -> Any:
        return settings.value(self.config, record.id, path)

    def _setting(self, record: Record) -> dict[str, Any]:
        values = {path: self._value(record, path) for path in self._swept}
        return {path: value for path, value in values.items() if value == value}

    def _stage(self, record: Record) -> str:
        if record.id in self._reruns:
            return "selected"
        return "superseded" if self._reruns and record.seed not in self._seeds else "sweep"

    @functools.cached_property
    def _choices(self) -> dict[str, Choice]:
        return {method: self._choice(method) for method in self.config["selected"]}

    def _choice(self, method: str) -> Choice:
        stored = self.config["selected"][method]
        wanted = settings.departures(self.config, method, stored["setting"])
        # Two commands may have swept one field under its shared and under the method's own path.
        # The choice stands for the spelling that has the most reruns.
        counts = collections.Counter[str]()
        for run in (record.id for record in self._records if record.method == method):
            if settings.departures(self.config, method, run.changes) == wanted:
                counts[run.setting] += run.seed in stored["seeds"]
        unstarted = RunId.from_changes(method, wanted, 0).setting
        spelling = max(counts, key=counts.__getitem__, default=unstarted)
        reruns = [RunId(method, spelling, seed) for seed in stored["seeds"]]
        return Choice(stored["metric"], stored["score"], settings.plain(stored["setting"]), reruns)

    @functools.cached_property
    def _reruns(self) -> list[RunId]:
        return [run for choice in self._choices.values() for run in choice.reruns]

    @functools.cached_property
    def _provenance(self) -> dict[str, Any]:
        """Read provenance.json. A report needs only the traces, so it may be missing or damaged."""
        try:
            stored = json.loads(files.read(self.workdir / "provenance.json") or "{}")
        except ValueError:
            return {}
        return stored if isinstance(stored, dict) else {}

    def _not_started(self) -> list[RunId]:
        """List the runs that some command has asked for, and that have no trace."""
        planned = [
            RunId.from_changes(grid["method"], changes, seed)
            for grid in self.config["planned"]
            for changes in grid["settings"]
            for seed in grid["seeds"]
        ]
        started = {record.id for record in self._records}
        return [run for run in dict.fromkeys([*planned, *self._reruns]) if run not in started]

    def _order(self, record: Record) -> tuple[Any, ...]:
        setting = [(v is not None, isinstance(v, str), v) for v in self._setting(record).values()]
        return self.config["methods"].index(record.method), setting, record.seed

    def _remedy(self) -> str:
        values: dict[str, dict[Any, None]] = {}
        for record in self._records:
            for path, value in self._setting(record).items():
                values.setdefault(path, {})[value] = None
        by_method = seeds_by_method(record.id for record in self._records)
        text = f"Name one of its methods and seeds (--method, --seed): {by_method}."
        if values:
            listed = {path: list(found) for path, found in values.items()}
            text += f" In where={{...}} or --where, name one value of each of {listed}."
        return text


def load(workdir: str | os.PathLike[str]) -> Results:
    """Read a work directory, also while it is being filled.

    This needs neither the data nor the experiment file.

    Args:
        workdir: A path or a bucket's URL, as given to `jaxcl.run`.

    Returns:
        Its runs. Unfinished ones have traces, but are not among the `rows`.

    Raises:
        InputError: If it is no work directory, is damaged, or has a newer format.
    """
    return Reader(Workdir(workdir)).read()


class Reader:
    """Reads a directory again and again. A finished run is read, and its metrics computed, once."""

    def __init__(self, workdir: Workdir):
        self._workdir = workdir
        self._redos = 0
        self._finished: dict[str, Record] = {}
        self._computed: dict[tuple[Record, str], dict[str, float]] = {}

    def read(self) -> Results:
        workdir = self._workdir
        config = workdir.description()
        if config["redos"] != self._redos:
            self._redos = config["redos"]
            self._finished = {}
        paths = [path for method in config["methods"] for path in workdir.run_paths(method)]
        found = {path: self._finished.get(path) or workdir.record(path) for path in paths}
        records = {path: record for path, record in found.items() if record}
        self._finished = {path: r for path, r in records.items() if r.status != "unfinished"}
        results = Results(workdir.path, config, list(records.values()))
        results._computed = self._computed
        return results

    def write_csv(self) -> Results:
        """Rewrite `results.csv` until it is current, so that no slower process leaves it stale."""
        written = None
        while True:
            results = self.read()
            text = csv_text([results._columns, *(row.values() for row in results.rows)])
            if text == written:
                return results
            files.write(self._workdir.path / "results.csv", text.encode())
            written = text


def _same(a: Any, b: Any) -> bool:
    return bool(a == b or (a != a and b != b))
