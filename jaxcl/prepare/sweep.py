"""A config spread into its runs, with their data read, and the description of them all."""

import dataclasses
import functools
import hashlib
import json
import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxcl.config import axes
from jaxcl.config.checks import validate
from jaxcl.config.fields import as_dict, for_method, is_traced, lost_to_stand_in, value_at
from jaxcl.config.hashing import fingerprints
from jaxcl.config.schema import Config, Data, method_named
from jaxcl.data import sources
from jaxcl.data.dataset import Dataset
from jaxcl.errors import InputError
from jaxcl.methods.recipes import BUILT_IN
from jaxcl.models import pretrained
from jaxcl.models.pretrained import Pretrained, sentences
from jaxcl.models.settings import Model
from jaxcl.prepare import embeddings, preflight
from jaxcl.prepare.experiment import Experiment, ResolvedRun
from jaxcl.prepare.model import prepare_model, side_taken
from jaxcl.prepare.model_checks import check_model
from jaxcl.storage.description import Description, completed, differences, identity, swept_fields
from jaxcl.storage.trace import RunId
from jaxcl.streams import settings
from jaxcl.streams.cells import ProbeChoice
from jaxcl.streams.stream import TaskStream
from jaxcl.utils import paths
from jaxcl.utils.text import in_words


class Sweep:
    """Methods × settings × seeds. A config with no axes has one setting.

    A run is known by the fields in which it differs from the config. So a grid can grow, by values
    or by axes, and the runs that it had keep their names.
    """

    def __init__(
        self, config: Config, data_dir: str | os.PathLike[str] | None = None, shown: bool = False
    ):
        """Prepare each point of a validated config. Raises `InputError` if any of them is wrong."""
        self.config = config
        self.datasets: dict[tuple[Data, int | None], Dataset] = {}  # By the network's side too.
        # The experiments share their streams, weights and models, as far as those are the same.
        self._load = functools.partial(_load, data_dir=data_dir, shown=shown)
        self._stream = functools.cache(self._build_stream)
        self._pretrained = functools.cache(
            functools.partial(pretrained.load, data_dir=paths.data(data_dir))
        )
        self._model = functools.cache(functools.partial(prepare_model, load=self._load_weights))
        self._version = object()
        self.experiments = [
            self._prepare_point(method, setting)
            for method in config.methods
            for setting in axes.settings(config, method)
        ]
        self._by_name = {(each.method, each.setting): each for each in self.experiments}
        self.runs = [RunId(*name, seed) for name in self._by_name for seed in config.seeds]

    def experiment(self, run: RunId) -> Experiment:
        return self._by_name[run.method, run.setting]

    def resolve(self, runs: Iterable[RunId]) -> list[ResolvedRun]:
        return [ResolvedRun(self.experiment(run), run.seed) for run in runs]

    def swept_values(self, experiment: Experiment) -> dict[str, Any]:
        return {
            path: value_at(experiment.config, path)
            for path in swept_fields(self.description)
            if axes.owner(path) in (None, experiment.method)
        }

    @functools.cached_property
    def description(self) -> Description:
        """Make the content of `config.json`: the config with its methods spelt out, and hashes."""
        config = self.config
        recipes = {name: method_named(config.recipes, name) for name in config.methods}
        data = self._data_fingerprints()
        # A stream may choose by the names, and the data's fingerprint has only numbers.
        names = {
            self._label(key): _hash_json([dataset.class_names, dataset.domain_names])
            for (key, _), dataset in self.datasets.items()
        }
        return completed(
            {
                **as_dict(dataclasses.replace(config, recipes=recipes)),
                "planned": self._planned(),
                "data_fingerprint": data.pop("", None),
                "swept_data_fingerprints": data,
                "name_fingerprints": names,
                "weight_fingerprints": {
                    each.config.model.weights: each.model.pretrained.fingerprint
                    for each in self.experiments
                    if each.model.pretrained
                },
                "own_data": sources.is_own(config.data),
                **fingerprints(config, self._traces()),
            }
        )

    def default_workdir(self) -> Path:
        """Name a directory by what differs from the defaults, so that a new field renames nothing.

        Methods of the user's own do not count: adding one should not repeat the baselines. Nor do
        the values on an axis, which like seeds only choose among runs.
        """
        config = self.config
        ours = {name: BUILT_IN[name]() for name in config.recipes if name in BUILT_IN}
        redefined = {name: config.recipes[name] for name in ours}
        changes = [
            *differences(identity(as_dict(Config())), identity(self.description)),
            *differences(as_dict(ours), as_dict(redefined)),
        ]
        fields: dict[str, Any] = {path: value for path, _, value in changes}
        shared = [axis for axis in config.sweep if BUILT_IN.keys() & (axis.methods or BUILT_IN)]
        swept = {p for axis in shared for p in axis.values if axes.owner(p) in (None, *BUILT_IN)}
        if swept:
            fields["sweep"] = sorted(swept)
        if not any(path.startswith("data.") for path in swept):
            fields["data_fingerprint"] = self.description["data_fingerprint"]
        name = str(config.data.source)
        if sources.is_own(config.data):  # However its path is spelt, and wherever it lies.
            name = Path(os.path.abspath(name)).stem
            fields["data.source"] = None
        name = re.sub(r"\W+", "_", name).strip("_")[:40] or "data"
        digest = _hash_json(fields)[:8]
        words = name, "online" if config.stream.online else "", "sweep" if swept else "", digest
        return Path("runs", "-".join(filter(None, words)))

    def _prepare_point(self, method: str, setting: axes.Setting) -> Experiment:
        # The seeds have been checked, and may be many.
        config = dataclasses.replace(self.config, methods=(method,), seeds=(0,), sweep=())
        if not setting:
            return self._prepare(config, "{}")
        name = RunId.from_changes(method, axes.changes(self.config, method, setting), 0).setting
        try:
            config = validate(axes.applied(config, setting))
            for message in lost_to_stand_in(config, method, setting):
                raise InputError(message)
            return self._prepare(config, name, setting.get("stream.tasks"))
        except InputError as error:
            raise InputError(f"With {in_words(setting)}: {error}") from error

    def _prepare(self, config: Config, setting: str, swept_tasks: int | None = None) -> Experiment:
        config = dataclasses.replace(for_method(config, *config.methods), seeds=self.config.seeds)
        check_model(config)
        is_published = config.model.weights and not config.model.network
        loaded = self._load_weights(config.model, ()) if is_published else None
        probe = ProbeChoice(config.evaluation.probe, config.evaluation.probe_per_class)
        side = side_taken(config.model, loaded)
        stream, notes = self._stream(config.data, side, config.stream, probe)
        if swept_tasks not in (None, stream.tasks):
            raise InputError(f"the stream has {stream.tasks} tasks. Sweep another field.")
        preflight.check_run(config, stream)
        model = self._model(config.model, config.compute, stream)
        experiment = Experiment.build(config, setting, model, self._version)
        return dataclasses.replace(experiment, notes=notes + experiment.notes)

    def _load_weights(self, model: Model, shape: tuple[int, ...]) -> Pretrained:
        """Load the weights, once for all the settings that do not bear on reading them."""
        if model.network:
            return self._pretrained(model, shape)
        return self._pretrained(Model(name=model.name, weights=model.weights), ())

    def _build_stream(
        self, data: Data, side: int | None, chosen: settings.Stream, probe: ProbeChoice
    ) -> tuple[TaskStream, tuple[str, ...]]:
        """Build a stream, and return it with what was warned of."""
        settings.check(chosen)
        if (data, side) not in self.datasets:
            self.datasets[data, side] = self._load(data, side=side)
        dataset = self.datasets[data, side]
        fitted = _fit_tasks(chosen, dataset) if sources.is_own(data) else chosen
        stream = TaskStream.build(dataset, fitted, probe)
        if fitted == chosen:
            return stream, stream.notes
        note = (
            f"The data has {dataset.classes} classes, so the stream has {fitted.tasks} tasks, "
            f"not {chosen.tasks}."
        )
        warnings.warn(note, stacklevel=1)
        return stream, (*stream.notes, note)

    def _traces(self) -> dict[str, dict[str, str]]:
        """Collect the hashes of the user's code, by its path and by `_structure`."""
        traces: dict[str, dict[str, str]] = {}
        for each in self.experiments:
            overrides = as_dict(dict(method_named(self.config.recipes, each.method).overrides))
            structure = self._structure(overrides | json.loads(each.setting))
            for path, trace in each.code.items():
                traces.setdefault(path, {})[structure] = trace
        return traces

    def _structure(self, changes: axes.Setting) -> str:
        """Write a setting without the numbers that are traced, which all give one trace."""
        kept = {}
        for path, value in changes.items():
            if not (type(value) in (int, float) and is_traced(self.config, path)):
                kept[path] = value
            elif type(value) is not type(value_at(self.config, path)):
                kept[path] = type(value).__name__
        return json.dumps(kept, sort_keys=True)

    def _planned(self) -> list[dict[str, Any]]:
        """List each method's grid, so that a report can tell which runs have never started."""
        grids: dict[str, list[axes.Setting]] = {}
        for each in self.experiments:
            grids.setdefault(each.method, []).append(json.loads(each.setting))
        seeds = list(self.config.seeds)
        return [{"method": m, "settings": grid, "seeds": seeds} for m, grid in grids.items()]

    def _data_fingerprints(self) -> dict[str, str]:
        """Label the fingerprints. A label without a side stands for all, if their data is equal."""
        found = {self._label(*key): dataset.fingerprint for key, dataset in self.datasets.items()}
        for data, _ in self.datasets:
            alike = {d.fingerprint for (other, _), d in self.datasets.items() if other == data}
            if len(alike) == 1:
                found[self._label(data)] = alike.pop()
        return found

    def _label(self, data: Data, side: int | None = None) -> str:
        changes = differences(as_dict(self.config.data), as_dict(data), "data")
        setting = {path: value for path, _, value in changes}
        return in_words(setting | {"side": side} if side else setting)


def _load(
    data: Data, data_dir: str | os.PathLike[str] | None, shown: bool, side: int | None
) -> Dataset:
    dataset = sources.load(data, data_dir, shown, side)
    if not dataset.text_columns:
        return dataset
    return embeddings.embedded(dataset, sentences.load(data.encoder, paths.data(data_dir)), shown)


def _hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _fit_tasks(stream: settings.Stream, dataset: Dataset) -> settings.Stream:
    """Lower the default number of tasks, so that a shipped experiment runs on a few classes."""
    cuts = stream.first_task_classes, stream.classes_per_task, stream.task_classes
    default = stream.scenario == "classes" and stream.tasks == settings.Stream().tasks
    listed = any(cuts) or not isinstance(stream.class_order, str)
    if not default or listed or dataset.classes * stream.visits >= stream.tasks:
        return stream
    return dataclasses.replace(stream, tasks=dataset.classes * stream.visits)
