"""The engine's step for a stream that arrives from outside."""

import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, ParamSpec, Self, TypeVar

import jax
import numpy as np

from jaxcl.config.fields import as_dict, for_method
from jaxcl.config.restoring import restored, warn_of_edits
from jaxcl.config.schema import Config
from jaxcl.core.state import State
from jaxcl.data import column_names
from jaxcl.data.column_names import Names
from jaxcl.engine.spec import Run
from jaxcl.errors import InputError
from jaxcl.prepare.blueprint import Blueprint
from jaxcl.prepare.given_weights import GivenWeights
from jaxcl.serving import bundles, exporting, steps
from jaxcl.serving.examples import Labelled, Probe, named_so_far
from jaxcl.serving.finished import Finished
from jaxcl.serving.predictor import Trained, serving
from jaxcl.serving.standalone import NO_WEIGHTS, Standalone, at_least, first_state, single_run
from jaxcl.serving.update import Observed, learn
from jaxcl.storage import files
from jaxcl.storage.description import FORMAT_VERSION, upgraded
from jaxcl.utils.pytree import named, stored_leaf

Path = str | os.PathLike[str]
P = ParamSpec("P")
T = TypeVar("T")

_REMEDY = "Pass config=, with the same code in it."


def _in_float32(function: Callable[P, T]) -> Callable[P, T]:
    """Also in a process that has switched 64-bit types on for its own ends."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.enable_x64(False):
            return function(*args, **kwargs)

    return wrapped


class _Now(NamedTuple):
    """Replaced whole and never changed, so that a reader needs no lock."""

    state: State
    class_names: tuple[str, ...]
    columns: Names  # Of the first table that was met.
    trained: Trained


class Learner:
    """Learns from batches as they come, and predicts in the meantime, also from other threads.

    Args:
        sample: Some typical inputs, which set the shape, the type and the normalisation. They are
            not trained on. If they are a DataFrame, later ones are matched to it by column name.
        classes: The most classes that there will ever be.
        method: A built-in name, or one of `config.recipes`.
        config: The network, memory and optimiser, and the stream's `batch_size` and `epochs`.
        seed: Decides the first weights and all random draws.
        probe: A validation set `(x, y)`, to evaluate after each update.
    """

    @_in_float32
    def __init__(
        self,
        sample: Any,
        classes: int,
        method: str = "stable",
        config: Config | None = None,
        *,
        seed: int = 0,
        probe: tuple[Any, Any] | None = None,
    ):
        self._setup = Standalone.for_sample(sample, classes, method, config, seed)
        self._begin(
            steps.init(self._run, self._setup.example, self._setup.initial),
            (),
            column_names.from_table(sample),
            probe,
        )

    @classmethod
    @_in_float32
    def from_run(
        cls,
        workdir: Path,
        method: str | None = None,
        seed: int | None = None,
        *,
        where: Mapping[str, Any] | None = None,
        classes: int | None = None,
        config: Config | None = None,
        probe: tuple[Any, Any] | None = None,
    ) -> Self:
        """Go on from a finished run, chosen as in `Results.trace`, with its settings and memory.

        Args:
            classes: Makes room for more than it had.
            config: Gives code of your own, if it had any.
            probe: As in the constructor.
        """
        run = Finished.open(workdir, method, seed, where, config, _REMEDY, trains=True)
        if run.config.stream.scenario == "permuted" and len(run.blueprint.shape) == 1:
            raise InputError("The run's memory holds permuted features, which no input is like.")
        had = run.blueprint.classes
        wider = dataclasses.replace(run.blueprint, classes=at_least(classes or had, had))
        self = cls.__new__(cls)
        self._setup = Standalone(
            single_run(run.config, run.record.method, run.record.seed), wider, run.given
        )
        fresh = steps.init(self._run, self._setup.example, NO_WEIGHTS)
        stored = {"task": np.int32(len(run.record.task_end)), **run.state}
        arrays = {name: _pasted(stored_leaf(stored, name), a) for name, a in named(fresh).items()}
        state = bundles.filled(fresh, arrays, "the run's checkpoint")
        self._begin(state, run.class_names, run.columns, probe)
        return self

    @classmethod
    @_in_float32
    def load(cls, path: Path, *, config: Config | None = None) -> Self:
        """What `save` wrote. `config` gives code of your own, if the learner had any."""
        about, arrays = bundles.read(path, "learner")
        stored = upgraded(about["config"])
        (method,), (seed,) = stored["methods"], stored["seeds"]
        config = single_run(restored(stored, method, {}, config, _REMEDY), method, seed)
        blueprint = Blueprint.from_json(
            about["blueprint"], for_method(config, method).model.network
        )
        self = cls.__new__(cls)
        encoder = blueprint.encoder and blueprint.encoder.weight_shapes
        fixed = bundles.filled(
            {"frozen": encoder, "shared": blueprint.network.frozen_shapes}, arrays, path
        )
        self._setup = Standalone(config, blueprint, GivenWeights(fixed["frozen"], fixed["shared"]))
        warn_of_edits(stored, self._setup.code)
        like = {"state": jax.eval_shape(first_state, self._run, self._setup.example, NO_WEIGHTS)}
        state, columns = bundles.filled(like, arrays, path)["state"], about.get("columns")
        self._begin(state, tuple(about["class_names"]), columns and tuple(columns), None)
        if names := about["probe_names"]:
            self._probe = Probe(
                Labelled(arrays["probe-0"], arrays["probe-1"], tuple(names)), self._run
            )
        return self

    @property
    def class_names(self) -> tuple[str, ...]:
        """Of the classes so far, in the order of `logits`."""
        return self._now.class_names

    @property
    def step(self) -> int:
        """Updates made so far."""
        return int(self._now.state.step)

    def observe(self, x: Any, y: Any) -> Observed:
        """Train on a batch of any size, as an online stream does, and offer it to the memory.

        Args:
            x: [rows, ...] Inputs like the sample's.
            y: [rows] Whole numbers or names. A new one takes the next unit of the head.

        Returns:
            By update, the `loss` and the parts' `scalars`, and the probe's `accuracy` and
            `class_accuracy` over the classes so far, which are NaN where it was not evaluated.

        Raises:
            InputError: For a bad batch. The learner is then as it was.
            FloatingPointError: For an update that is not finite. The same holds.
        """
        if self._run.traits.needs_boundaries or self._run.optimizer.schedule:
            name = "optimizer.schedule" if self._run.optimizer.schedule else self._setup.name
            raise InputError(f"{name} needs task boundaries. Give each whole task to observe_task.")
        return self._learn(self._run.replace(online=True), x, y)

    def observe_task(self, x: Any, y: Any) -> Observed:
        """Train for `stream.epochs` epochs on a whole task, and then cross a boundary."""
        return self._learn(self._run, x, y)

    def predict(self, x: Any) -> np.ndarray:
        """As `Predictor.predict`, with the model as the latest finished call left it."""
        now = self._ready()
        return serving(now.trained, now.class_names, now.columns).predict(x)

    def logits(self, x: Any) -> np.ndarray:
        """As `Predictor.logits`, with the same model as `predict`."""
        now = self._ready()
        return serving(now.trained, now.class_names, now.columns).logits(x)

    def save(self, path: Path) -> None:
        """One file, replaced atomically, from which `load` goes on exactly."""
        now, config, probe = self._now, self._setup.given, self._probe.rows if self._probe else None
        about = {
            "config": as_dict(config) | {"format_version": FORMAT_VERSION} | self._setup.code,
            "blueprint": self._setup.blueprint.as_json(),
            "class_names": now.class_names,
            "columns": now.columns,
            "probe_names": probe and probe.names,
        }
        arrays = {
            "state": now.state,
            "frozen": self._setup.encoder,
            "shared": self._run.frozen,
            "probe": probe and tuple(probe[:2]),
        }
        if files.is_folder(place := files.locate(path)):
            raise InputError(f"{place} is a folder. Name a file, such as learner.safetensors.")
        files.write(place, bundles.packed("learner", about, arrays))

    def export(self, folder: Path) -> None:
        """The model that `predict` uses, as `jaxcl export` writes one."""
        now, config = self._ready(), self._setup.config
        origin = {
            "method": config.methods[0],
            "seed": config.seeds[0],
            "model": self._run.models[-1],
            "step": int(now.state.step),
        }
        exporting.export(now.trained, now.class_names, folder, origin, now.columns)

    def __repr__(self) -> str:
        classes = f"{len(self.class_names)} of {self._setup.blueprint.classes} classes"
        return f"<jaxcl.Learner: {self._setup.name}, {classes}, {self.step:,} steps>"

    @property
    def _run(self) -> Run:
        return self._setup.run

    def _begin(
        self, state: State, names: tuple[str, ...], columns: Names, probe: tuple[Any, Any] | None
    ) -> None:
        if probe is not None and not (isinstance(probe, tuple | list) and len(probe) == 2):
            raise InputError("probe must be a pair (x, y).")
        rows = probe and Labelled.from_batch(
            *probe, self._setup.blueprint, self._setup.encoder, columns, "the probe's "
        )
        columns = columns or column_names.from_table(probe and probe[0])
        self._probe = Probe(rows, self._run) if rows and len(rows.y) else None
        state, self._lock = jax.device_put(state), threading.Lock()
        weights, active, _ = steps.outcome(self._run, state, False)
        trained = self._setup.trained(weights, active)
        self._now = _Now(state, names, columns, trained)

    def _ready(self) -> _Now:
        if not (now := self._now).class_names:
            raise InputError("The learner knows no class yet. Give it a batch first.")
        return now

    @_in_float32
    def _learn(self, run: Run, x: Any, y: Any) -> Observed:
        with self._lock:
            rows = Labelled.from_batch(
                x, y, self._setup.blueprint, self._setup.encoder, self._now.columns
            )
            names = named_so_far(self._now.class_names, rows, y, self._setup.blueprint.classes)
            if not len(rows.y):
                return Observed(np.zeros(0), {}, np.zeros(0), np.zeros((0, len(names))))
            score = functools.partial(self._probe.score, names) if self._probe else None
            state, weights, active, observed = learn(
                run,
                self._setup.config,
                self._now.state,
                rows.x,
                rows.units(names),
                len(names),
                score,
            )
            trained = self._setup.trained(weights, active)
            self._now = _Now(state, names, self._now.columns or column_names.from_table(x), trained)
        return observed


def _pasted(stored: Any, fresh: jax.Array) -> Any:
    """An array with more classes or slots begins with the stored ones."""
    if stored is None or stored.ndim != fresh.ndim or np.greater(stored.shape, fresh.shape).any():
        return stored
    whole = np.array(fresh, stored.dtype)
    whole[tuple(map(slice, stored.shape))] = stored
    return whole
