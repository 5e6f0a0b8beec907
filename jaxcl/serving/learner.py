"""The engine's step for a stream that arrives from outside."""

import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ParamSpec, Self, TypeVar

import jax
import numpy as np

from jaxcl.config.schema import Config
from jaxcl.data import column_names
from jaxcl.data.column_names import Names
from jaxcl.engine.spec import Run
from jaxcl.errors import InputError
from jaxcl.serving import exporting, growing, history_report, publishing, saving, steps
from jaxcl.serving.advancing import advance
from jaxcl.serving.examples import NO_ROWS, Labelled, named_so_far
from jaxcl.serving.finished import Finished
from jaxcl.serving.history import Callback, History, Observed, outcome
from jaxcl.serving.predictor import Predictor, serving
from jaxcl.serving.probe import Probe, places_in
from jaxcl.serving.publishing import Now, Policy, Served, Stage, checked_policy
from jaxcl.serving.standalone import Standalone, single_run

Path = str | os.PathLike[str]
P = ParamSpec("P")
T = TypeVar("T")


def _in_float32(function: Callable[P, T]) -> Callable[P, T]:
    """Also in a process that has switched 64-bit types on for its own ends."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.enable_x64(False):
            return function(*args, **kwargs)

    return wrapped


class Learner:
    """Learns from batches as they come, and predicts in the meantime, also from other threads.

    Inputs are arrays, DataFrames, or lists of paths or PIL images.

    Args:
        sample: Some typical inputs, which set the shape, the type and the normalisation. They are
            not trained on. If they are a DataFrame, later ones are matched to it by column name.
        classes: The most classes that it has room for. `load` can make more.
        method: A built-in name, or one of `config.recipes`.
        config: The network, memory and optimiser, and the stream's `batch_size` and `epochs`.
        seed: Decides the first weights and all random draws.
        probe: A validation set `(x, y)`, to evaluate after each update.
        max_drop: Publish a model only if no class has fallen further than this below its best on
            the probe, allowing for noise and for new classes. By default each one is published.
        hold_out: Put every fifth row of a class into the probe, until that has so many of it.
        callback: Is given what `observe` returns, as each call that `history` lists ends.
        history: The most updates that `history` covers, though it keeps the latest call whole.
    """

    _now: Now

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
        max_drop: float | None = None,
        hold_out: int = 0,
        callback: Callback | None = None,
        history: int = 1000,
    ):
        policy, log = checked_policy(max_drop, hold_out), History(history, callback)
        setup = Standalone.for_sample(sample, classes, method, config, seed)
        stage = saving.stage_of(setup, steps.init(setup.run, setup.example, setup.initial), ())
        now = _without_probe(setup, stage, column_names.from_table(sample))
        self._begin(setup, policy, log, now, probe)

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
        max_drop: float | None = None,
        hold_out: int = 0,
        callback: Callback | None = None,
        history: int = 1000,
    ) -> Self:
        """Go on from a finished run, chosen as in `Results.trace`, with its settings and memory.

        The arguments from `probe` on are the constructor's.

        Args:
            classes: Makes room for more than it had.
            config: Gives code of your own, if it had any.
        """
        policy, log = checked_policy(max_drop, hold_out), History(history, callback)
        run = Finished.open(workdir, method, seed, where, config, saving.REMEDY, trains=True)
        if run.config.stream.scenario == "permuted" and len(run.blueprint.shape) == 1:
            raise InputError("The run's memory holds permuted features, which no input is like.")
        config = single_run(run.config, run.record.method, run.record.seed)
        setup = Standalone(config, growing.widened(run.blueprint, classes or None), run.given)
        stored = {"task": np.int32(len(run.record.task_end)), **run.state}
        state = growing.grown(setup, stored, "the run's checkpoint")
        now = _without_probe(setup, saving.stage_of(setup, state, run.class_names), run.columns)
        self = cls.__new__(cls)
        self._begin(setup, policy, log, now, probe)
        return self

    @classmethod
    @_in_float32
    def load(
        cls,
        path: Path,
        *,
        config: Config | None = None,
        classes: int | None = None,
        probe: tuple[Any, Any] | None = None,
        max_drop: float | None = None,
        hold_out: int | None = None,
        callback: Callback | None = None,
        history: int = 1000,
    ) -> Self:
        """What `save` wrote.

        Args:
            config: Gives code of your own, if the learner had any.
            classes: Makes room for more than it had. The old classes keep their logits.
            probe: Replaces the saved probe's rows of the classes that it has. The others stay.
            max_drop: In place of the saved one.
            hold_out: In place of the saved one.
            callback: As in the constructor. It is not saved.
            history: As in the constructor. It starts empty.
        """
        log = History(history, callback)
        setup, saved, now = saving.load(path, config, classes)
        policy = checked_policy(
            saved.max_drop if max_drop is None else max_drop,
            saved.hold_out if hold_out is None else hold_out,
        )
        self = cls.__new__(cls)
        self._begin(setup, policy, log, now, probe)
        return self

    @property
    def class_names(self) -> tuple[str, ...]:
        """Of the published model's classes, in the order of `logits`."""
        return self._now.served.stage.class_names

    @property
    def step(self) -> int:
        """Updates made so far, published or not, less those that were rolled back."""
        return int(self._now.state.step)

    @property
    def history(self) -> tuple[Observed, ...]:
        """What the latest calls of `observe`, `observe_task`, `rollback` and `publish` did."""
        return self._history.calls

    def observe(self, x: Any, y: Any) -> Observed:
        """Train on a batch of any size, as an online stream does, and offer it to the memory.

        Args:
            x: [rows, ...] Inputs like the sample's.
            y: [rows] Whole numbers or names. A new one takes the next unit of the head.

        Returns:
            By update, the `loss` and the parts' `scalars`, and the probe's `accuracy` and
            `class_accuracy` over the `class_names` so far, which are NaN where it was not
            evaluated. For the call, whether the model was `published`, the `reason` as a sentence,
            and each class's `served_accuracy` afterwards.

        Raises:
            InputError: For a bad batch. The learner is then as it was.
            FloatingPointError: For an update that is not finite. The same holds.
        """
        run = self._setup.run
        if run.traits.needs_boundaries or run.optimizer.schedule:
            name = "optimizer.schedule" if run.optimizer.schedule else self._setup.name
            raise InputError(f"{name} needs task boundaries. Give each whole task to observe_task.")
        return self._learn(run.replace(online=True), x, y)

    def observe_task(self, x: Any, y: Any) -> Observed:
        """Train for `stream.epochs` epochs on a whole task, and then cross a boundary."""
        return self._learn(self._setup.run, x, y)

    def rollback(self) -> None:
        """Forget all that is not published: in the weights, the memory and the classes."""
        self._change(publishing.rolled_back, "rollback() returned to the served state.")

    def publish(self) -> None:
        """Serve the latest model whatever `max_drop` says, and measure later falls from it."""
        self._change(publishing.forced, "publish() was called.")

    @_in_float32
    def extend_probe(self, x: Any, y: Any) -> None:
        """Add rows to the probe, of any classes. They should never be trained on."""
        with self._lock:
            now = self._now
            served = now.served.extended(self._rows(x, y, now.columns, "the probe's "))
            columns = now.columns or column_names.from_table(x)
            self._now = now._replace(served=served, columns=columns)

    def predict(self, x: Any) -> np.ndarray:
        """As `Predictor.predict`, with the published model."""
        return self._predictor().predict(x)

    def logits(self, x: Any) -> np.ndarray:
        """As `Predictor.logits`, with the published model."""
        return self._predictor().logits(x)

    def predict_proba(self, x: Any) -> np.ndarray:
        """As `Predictor.predict_proba`. The first call for each published model runs the probe."""
        return self._predictor(calibrated=True).predict_proba(x)

    def save(self, path: Path) -> None:
        """One file, replaced atomically, from which `load` goes on exactly."""
        saving.save(path, self._setup, self._policy, self._now)

    def export(self, folder: Path, *, replace: bool = False) -> None:
        """The published model and its calibration, as `jaxcl export` writes a model.

        Args:
            folder: Gets `model.safetensors` and `model.jax`.
            replace: Replace a model that is there. `load_model` gets the old or the new one whole.
        """
        now, config = self._ready(), self._setup.config
        (state, trained, names, _), temperature = now.served.stage, now.served.temperature
        origin = {
            "method": config.methods[0],
            "seed": config.seeds[0],
            "model": self._setup.run.models[-1],
            "step": int(state.step),
        }
        exporting.export(trained, names, folder, origin, now.columns, temperature, replace)

    def write_history(self, workdir: Path, calls: Iterable[Observed] | None = None) -> None:
        """Write a work directory for `jaxcl report`, with the runs `learning` and `served`.

        Args:
            workdir: A new or empty folder.
            calls: What a callback has collected, in place of `history`.
        """
        probe, seed = self._now.whole_probe().rows, self._setup.config.seeds[0]
        history_report.write(workdir, self.history if calls is None else calls, probe, seed)

    def __repr__(self) -> str:
        classes = f"{len(self.class_names)} of {self._setup.blueprint.classes} classes"
        return f"<jaxcl.Learner: {self._setup.name}, {classes}, {self.step:,} steps>"

    def _begin(self, setup: Standalone, policy: Policy, log: History, now: Now, probe: Any) -> None:
        self._setup, self._policy, self._history = setup, policy, log
        self._lock = threading.RLock()  # A callback may call rollback.
        old = now.served.probe.rows
        served = Served(
            now.served.stage, Probe(old, setup.run, policy.hold_out > 0), now.served.marks
        )
        if probe is not None:
            if not (isinstance(probe, tuple | list) and len(probe) == 2):
                raise InputError("probe must be a pair (x, y).")
            rows = self._rows(probe[0], probe[1], now.columns, "the probe's ")
            rows = old.only(old.units(rows.names) < 0).joined(rows)
            served = served.with_probe(rows, places_in(old, rows))
            now = now._replace(columns=now.columns or column_names.from_table(probe[0]))
        if policy.max_drop is not None and served.marks is None:
            served = served.marked()
        if policy.max_drop is not None and not (len(served.probe) or policy.hold_out):
            raise InputError(
                "max_drop needs a probe to measure on. Pass probe=(x, y), or hold_out=100 to take "
                "100 rows of each class from the stream."
            )
        self._now = now._replace(served=served)
        if probe is not None or policy.max_drop is not None:
            self._warn_of_unprobed(now.latest.class_names)
        if policy.max_drop is not None and now.latest.class_names and not len(served.probe):
            warnings.warn(
                "The probe is empty, so max_drop guards nothing until hold_out has taken rows from "
                "correct batches. Pass probe=(x, y) to guard the model from the start.",
                stacklevel=1,
            )

    def _rows(self, x: Any, y: Any, columns: Names, whose: str = "") -> Labelled:
        return Labelled.from_batch(x, y, self._setup.blueprint, self._setup.encoder, columns, whose)

    def _warn_of_unprobed(self, names: Sequence[str]) -> None:
        probed = self._now.served.probe.rows.names
        missing = [name for name in names if name not in probed]
        if missing and probed and not self._policy.hold_out:
            more = f" and {len(missing) - 1:,} more" if len(missing) > 1 else ""
            warnings.warn(
                f"The probe has no rows of the class {missing[0]!r}{more}, so nothing measures or "
                "guards it. Add some with extend_probe, or set hold_out.",
                stacklevel=1,
            )

    def _ready(self) -> Now:
        if not (now := self._now).served.stage.class_names:
            raise InputError("The learner knows no class yet. Give it a batch first.")
        return now

    def _predictor(self, calibrated: bool = False) -> Predictor:
        now = self._ready()
        stage, temperature = now.served.stage, now.served.temperature if calibrated else None
        return serving(stage.trained, stage.class_names, now.columns, temperature)

    @_in_float32
    def _learn(self, run: Run, x: Any, y: Any) -> Observed:
        with self._lock:
            now, known = self._now, self._now.latest.class_names
            rows = self._rows(x, y, now.columns)
            names = named_so_far(known, rows, y, self._setup.blueprint.classes)
            if not len(rows.y):
                return outcome(now, "The batch was empty, and nothing changed.")
            self._warn_of_unprobed(names[len(known) :])
            now, observed = advance(self._setup, run, self._policy, now, rows, names)
            self._now = now._replace(columns=now.columns or column_names.from_table(x))
            self._history.add(observed)
        return observed

    @_in_float32
    def _change(self, change: Callable[[Now], Now], reason: str) -> None:
        with self._lock:
            self._now = now = change(self._now)
            self._history.add(outcome(now, reason))


def _without_probe(setup: Standalone, stage: Stage, columns: Names) -> Now:
    return Now(stage, Served(stage, Probe(NO_ROWS, setup.run, False), None), NO_ROWS, columns)
