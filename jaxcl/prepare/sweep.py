"""A config spread into its runs, with their data read, and the identity of them all."""

import dataclasses
import functools
import hashlib
import json
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxcl.config import axes, sizes
from jaxcl.config.checks import validate
from jaxcl.config.fields import as_dict, for_method, is_traced, lost_to_stand_in, value_at
from jaxcl.config.restoring import fingerprints
from jaxcl.config.schema import Config, Data, method_named
from jaxcl.data import sources
from jaxcl.data.dataset import Dataset
from jaxcl.errors import InputError
from jaxcl.models import pretrained
from jaxcl.models.pretrained import Pretrained
from jaxcl.models.settings import Model
from jaxcl.prepare import platforms, workdir_name
from jaxcl.prepare.experiment import Experiment
from jaxcl.prepare.given_weights import side_taken
from jaxcl.prepare.model_checks import check_model
from jaxcl.prepare.prepared_model import prepare_model
from jaxcl.storage.description import (
    FORMAT_VERSION,
    Description,
    differences,
    swept_fields,
    upgraded,
)
from jaxcl.storage.trace import RunId
from jaxcl.streams import settings
from jaxcl.streams.cells import Probe
from jaxcl.streams.stream import Stream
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
        """Raises `InputError` if the config or the data is wrong at any point of the grid."""
        self.config = config = validate(config)
        self.datasets: dict[tuple[Data, int | None], Dataset] = {}  # By the network's side too.
        self.runs: list[RunId] = []
        self._stream_notes: dict[Stream, list[str]] = {}
        self.notes: dict[str, dict[str, None]] = {}  # What was warned of, in order, by method.
        self._load = functools.partial(sources.load, data_dir=data_dir, shown=shown)
        self._stream = functools.cache(self._new_stream)
        self._pretrained = functools.cache(
            functools.partial(pretrained.load, data_dir=paths.data(data_dir))
        )
        self._model = functools.cache(functools.partial(prepare_model, load=self._load_weights))
        self._version = object()
        self._experiments: dict[tuple[str, str], Experiment] = {}
        for method in config.methods:
            for setting in axes.settings(config, method):
                run = RunId.from_changes(method, axes.changes(config, method, setting), 0)
                self._experiments[run[:2]] = self._prepare(method, setting)
                self.runs += [run._replace(seed=seed) for seed in config.seeds]

    def experiment(self, run: RunId) -> Experiment:
        return self._experiments[run[:2]]

    def setting(self, run: RunId) -> dict[str, Any]:
        """Its values of the swept fields."""
        config, paths = self.experiment(run).config, swept_fields(self.description)
        return {p: value_at(config, p) for p in paths if axes.owner(p) in (None, run.method)}

    def overview(self, runs: Sequence[RunId]) -> str:
        distinct = {(e.stream, e.network): e for e in map(self.experiment, runs)}
        lines = [line for experiment in distinct.values() for line in experiment.overview()]
        computes = (self.experiment(run).config.compute for run in runs)
        lines = sorted(dict.fromkeys(lines), key=lambda line: line.split(":")[0])
        return "\n".join([*lines, platforms.in_words(computes)])

    @functools.cached_property
    def description(self) -> Description:
        """What `config.json` holds: the config with its methods spelt out, and the hashes."""
        config = self.config
        recipes = {name: method_named(config.recipes, name) for name in config.methods}
        data = self._data_fingerprints()
        names = {self._label(key): _names(dataset) for (key, _), dataset in self.datasets.items()}
        return upgraded(
            {
                "format_version": FORMAT_VERSION,
                **as_dict(dataclasses.replace(config, recipes=recipes)),
                "planned": self._planned(),
                "data_fingerprint": data.pop("", None),
                "swept_data_fingerprints": data,
                "name_fingerprints": names,
                "weight_fingerprints": {
                    e.config.model.weights: e.model.fingerprint
                    for e in self._experiments.values()
                    if e.model.fingerprint
                },
                "own_data": sources.is_own(config.data),
                **fingerprints(config, self._traces()),
            }
        )

    def default_workdir(self) -> Path:
        return workdir_name.default_workdir(self.config, self.description)

    def _prepare(self, method: str, setting: axes.Setting) -> Experiment:
        try:
            # The seeds have been checked, and may be many.
            alone = dataclasses.replace(self.config, methods=(method,), seeds=(0,))
            config = validate(axes.applied(alone, setting))
            for message in lost_to_stand_in(config, method, setting):
                raise InputError(message)
            config = dataclasses.replace(for_method(config, method), seeds=self.config.seeds)
            check_model(config)
            is_published = config.model.weights and not config.model.network
            loaded = self._load_weights(config.model, ()) if is_published else None
            evaluation = config.evaluation
            probe = Probe(evaluation.probe, evaluation.probe_per_class)
            side = side_taken(config.model, loaded)
            stream = self._stream(config.data, side, config.stream, probe)
            if setting.get("stream.tasks", stream.tasks) != stream.tasks:
                raise InputError(f"the stream has {stream.tasks} tasks. Sweep another field.")
            sizes.check_run(config, stream)
            model = self._model(config.model, config.compute, stream)
            experiment = Experiment.build(config, model, self._version)
            notes = *self._stream_notes[stream], *experiment.notes
            self.notes.setdefault(method, {}).update(dict.fromkeys(notes))
            return experiment
        except InputError as error:
            if not setting:
                raise
            raise InputError(f"With {in_words(setting)}: {error}") from error

    def _load_weights(self, model: Model, shape: tuple[int, ...]) -> Pretrained:
        """Once for all the settings that do not bear on reading them."""
        if model.network:
            return self._pretrained(model, shape)
        return self._pretrained(Model(name=model.name, weights=model.weights), ())

    def _new_stream(
        self, data: Data, side: int | None, chosen: settings.Stream, probe: Probe
    ) -> Stream:
        settings.check(chosen)
        if (data, side) not in self.datasets:
            self.datasets[data, side] = self._load(data, side=side)
        dataset = self.datasets[data, side]
        fitted = _fitted(chosen, dataset) if sources.is_own(data) else chosen
        stream = Stream.build(dataset, fitted, probe)
        self._stream_notes[stream] = list(stream._notes())
        if fitted != chosen:
            note = (
                f"The data has {dataset.classes} classes, so the stream has {fitted.tasks} tasks, "
                f"not {chosen.tasks}."
            )
            warnings.warn(note, stacklevel=1)
            self._stream_notes[stream].append(note)
        return stream

    def _traces(self) -> dict[str, dict[str, str]]:
        traces: dict[str, dict[str, str]] = {}
        for (method, setting), experiment in self._experiments.items():
            overrides = as_dict(dict(method_named(self.config.recipes, method).overrides))
            structure = self._structure(overrides | json.loads(setting))
            for path, trace in experiment.code.items():
                traces.setdefault(path, {})[structure] = trace
        return traces

    def _structure(self, changes: axes.Setting) -> str:
        """A setting less the numbers that are traced, which all give one trace."""
        kept = {}
        for path, value in changes.items():
            if not (type(value) in (int, float) and is_traced(self.config, path)):
                kept[path] = value
            elif type(value) is not type(value_at(self.config, path)):
                kept[path] = type(value).__name__
        return json.dumps(kept, sort_keys=True)

    def _planned(self) -> list[dict[str, Any]]:
        """So that a report can tell which runs have never started."""
        grids: dict[str, list[axes.Setting]] = {}
        for method, setting in self._experiments:
            grids.setdefault(method, []).append(json.loads(setting))
        seeds = list(self.config.seeds)
        return [{"method": m, "settings": grid, "seeds": seeds} for m, grid in grids.items()]

    def _data_fingerprints(self) -> dict[str, str]:
        """By label. One without a side stands for all sides, if they give the same data."""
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


def _names(dataset: Dataset) -> str:
    """A stream may choose by these, and the data's fingerprint has only their numbers."""
    names = json.dumps([dataset.class_names, dataset.domain_names])
    return hashlib.sha256(names.encode()).hexdigest()[:16]


def _fitted(stream: settings.Stream, dataset: Dataset) -> settings.Stream:
    """So that a shipped experiment runs on a user's cats and dogs. Another count is a choice."""
    cuts = stream.first_task_classes, stream.classes_per_task, stream.task_classes
    default = stream.scenario == "classes" and stream.tasks == settings.Stream().tasks
    listed = any(cuts) or not isinstance(stream.class_order, str)
    if not default or listed or dataset.classes * stream.visits >= stream.tasks:
        return stream
    return dataclasses.replace(stream, tasks=dataset.classes * stream.visits)
