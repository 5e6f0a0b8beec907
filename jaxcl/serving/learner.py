"""`jaxcl.Learner`: one run on a stream that arrives from outside, which predicts as it learns."""

import dataclasses
import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from jaxcl.config.schema import Config
from jaxcl.core.state import State
from jaxcl.data.readers.arrays import ColumnNames, column_names
from jaxcl.engine.spec import Run
from jaxcl.errors import InputError
from jaxcl.methods.method import parts_with
from jaxcl.serving import exporting, inputs, saving, update
from jaxcl.serving.finished import FinishedRun
from jaxcl.serving.history import Callback, History, Observed, describe_call, write_workdir
from jaxcl.serving.inputs import NO_ROWS, Labelled
from jaxcl.serving.predictor import Predictor, encoded, predictor_for
from jaxcl.serving.probe import LearnerProbe
from jaxcl.serving.publishing import LearnerState, Policy, Served, checked_policy
from jaxcl.serving.saving import Path
from jaxcl.serving.standalone import Standalone, single_run
from jaxcl.serving.update import Updates
from jaxcl.utils import runtime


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

    _now: LearnerState
    _lock: threading.RLock  # Reentrant, as a callback may call rollback.

    @runtime.training()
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
        policy = checked_policy(max_drop, hold_out)
        log = History(history, callback)
        setup = Standalone.for_sample(sample, classes, method, config, seed)
        state = update.init(setup.run, setup.example, setup.initial)
        now = _before_any_call(setup, state, (), column_names(sample))
        self._begin(setup, policy, log, now, probe)

    @classmethod
    @runtime.training()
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
        policy = checked_policy(max_drop, hold_out)
        log = History(history, callback)
        run = FinishedRun.open(workdir, method, seed, where, config, saving.REMEDY, trains=True)
        if run.config.stream.scenario == "permuted" and len(run.blueprint.shape) == 1:
            raise InputError("The run's memory holds permuted features, which no input is like.")
        config = single_run(run.config, run.record.method, run.record.seed)
        setup = Standalone(config, saving.widened(run.blueprint, classes or None), run.given)
        stored = {"task": np.int32(len(run.record.task_end)), **run.state}
        state = saving.grown(setup, stored, "the run's checkpoint")
        now = _before_any_call(setup, state, run.class_names, run.columns)
        self = cls.__new__(cls)
        self._begin(setup, policy, log, now, probe)
        return self

    @classmethod
    @runtime.training()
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
        """Open the file that `save` wrote.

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
        """List the published model's classes, as text and in the order of `logits`."""
        return self._now.served.version.class_names

    @property
    def step(self) -> int:
        """Count the updates so far, published or not, less those that were rolled back."""
        return int(self._now.state.step)

    @property
    def history(self) -> tuple[Observed, ...]:
        """List what the latest calls of `observe`, `observe_task`, `rollback` and `publish` did."""
        return tuple(self._history.calls.copy())  # Copying is atomic, and iterating is not.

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

    @runtime.training()
    def rollback(self) -> None:
        """Forget all that is not published: in the weights, the memory and the classes."""
        with self._lock:
            self._commit(self._now.rolled_back(), "rollback() returned to the served state.")

    @runtime.training()
    def publish(self) -> None:
        """Serve the latest model whatever `max_drop` says, and measure later falls from it."""
        with self._lock:
            self._commit(self._now.forced(), "publish() was called.")

    @runtime.training()
    def extend_probe(self, x: Any, y: Any) -> None:
        """Add rows to the probe, of any classes. They should never be trained on."""
        with self._lock:
            served = self._now.served.extended(self._rows(x, y, is_probe=True))
            self._now = self._now._replace(served=served).with_columns_of(x)

    def predict(self, x: Any) -> np.ndarray:
        """Return the published model's `[rows]` labels, as `Predictor.predict` does."""
        return self._predictor().predict(x)

    def logits(self, x: Any) -> np.ndarray:
        """Return the published model's `[rows, classes]` logits, as `Predictor.logits` does."""
        return self._predictor().logits(x)

    def predict_proba(self, x: Any) -> np.ndarray:
        """Return `[rows, classes]` probabilities. A model's first call fits them on the probe."""
        return self._predictor(calibrated=True).predict_proba(x)

    def save(self, path: Path) -> None:
        """Write one file, replaced atomically, from which `load` goes on exactly."""
        saving.save(path, self._setup, self._policy, self._now)

    def export(self, folder: Path, *, replace: bool = False) -> None:
        """Write the published model and its calibration, as `jaxcl export` writes a model.

        Args:
            folder: Gets `model.safetensors` and `model.jax`.
            replace: Replace a model that is there. `load_model` gets the old or the new one whole.
        """
        _, served, _, columns = self._ready()
        state, trained, names, _ = served.version
        origin = {
            "method": self._setup.name,
            "seed": self._setup.config.seeds[0],
            "model": self._setup.run.models[-1],
            "step": int(state.step),
        }
        exporting.export(trained, names, folder, origin, columns, served.temperature, replace)

    def write_history(self, workdir: Path, calls: Iterable[Observed] | None = None) -> None:
        """Write a work directory for `jaxcl report`, with the runs `learning` and `served`.

        Args:
            workdir: A new or empty folder.
            calls: What a callback has collected, in place of `history`.
        """
        calls = self.history if calls is None else calls
        write_workdir(workdir, calls, self._now.whole_probe().rows, self._setup.config.seeds[0])

    def __repr__(self) -> str:
        classes = f"{len(self.class_names)} of {self._setup.blueprint.classes} classes"
        return f"<jaxcl.Learner: {self._setup.name}, {classes}, {self.step:,} steps>"

    @runtime.training()
    def _learn(self, run: Run, x: Any, y: Any) -> Observed:
        """Check a batch, hold rows out, train on the others, and publish if the guard allows."""
        with self._lock:
            now = self._now  # The learner changes only in `_commit`, so an error leaves no trace.
            known = now.latest.class_names
            rows = self._rows(x, y, is_probe=False)
            if not len(rows.y):
                return describe_call(now, "The batch was empty, and nothing changed.")
            new = inputs.new_classes(known, rows, y, self._setup.blueprint.classes)
            self._warn_of_unprobed(new)
            now = now._replace(latest=now.latest._replace(class_names=known + new))

            now, rows, for_probe = now.hold_out(rows, self._policy)
            probe = now.whole_probe()
            updates = None
            if len(rows.y):
                latest, updates = update.learn(self._setup, run, now.latest, rows, probe)
                now = now._replace(latest=latest)

            has_gap = run.online and bool(parts_with(run.method, "loss"))  # Gradients open a gap.
            now, reason = now.judged(probe, self._policy.max_drop, has_gap)
            if now.is_published:
                now = now._replace(served=now.served.extended(for_probe))
            return self._commit(now.with_columns_of(x), reason, updates)

    def _commit(self, now: LearnerState, reason: str, updates: Updates | None = None) -> Observed:
        observed = describe_call(now, reason, updates)
        self._now = now
        self._history.add(observed)
        return observed

    def _begin(
        self, setup: Standalone, policy: Policy, log: History, now: LearnerState, probe: Any
    ) -> None:
        """Finish what any of the three constructors has begun, by setting up probe and guard."""
        self._setup = setup
        self._policy = policy
        self._history = log
        self._now = now
        self._lock = threading.RLock()
        stored = LearnerProbe(now.served.probe.rows, setup.run, grows=policy.hold_out > 0)
        served = dataclasses.replace(now.served, probe=stored)
        if probe is not None:
            if not (isinstance(probe, tuple | list) and len(probe) == 2):
                raise InputError("probe must be a pair (x, y).")
            served = served.replaced(self._rows(probe[0], probe[1], is_probe=True))
            now = now.with_columns_of(probe[0])
        is_guarded = policy.max_drop is not None
        if is_guarded and not (len(served.probe) or policy.hold_out):
            raise InputError(
                "max_drop needs a probe to measure on. Pass probe=(x, y), or hold_out=100 to take "
                "100 rows of each class from the stream."
            )
        if is_guarded and now.latest.class_names and not len(served.probe):
            warnings.warn(
                "The probe is empty, so max_drop guards nothing until hold_out has taken rows from "
                "correct batches. Pass probe=(x, y) to guard the model from the start.",
                stacklevel=1,
            )
        if is_guarded and served.best is None:
            served = served.taken_as_best()
        self._now = now._replace(served=served)
        if is_guarded or probe is not None:
            self._warn_of_unprobed(now.latest.class_names)

    def _rows(self, x: Any, y: Any, is_probe: bool) -> Labelled:
        """Check a batch, and convert it to what the trained layers take."""
        rows = inputs.checked_batch(x, y, self._setup.blueprint, self._now.columns, is_probe)
        return rows._replace(x=encoded(self._setup.blueprint, self._setup.encoder, rows.x))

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

    def _ready(self) -> LearnerState:
        """Return the present state, if it has a model to serve."""
        if not self.class_names:
            raise InputError("The learner knows no class yet. Give it a batch first.")
        return self._now

    def _predictor(self, calibrated: bool = False) -> Predictor:
        _, served, _, columns = self._ready()
        _, trained, names, _ = served.version
        return predictor_for(trained, names, columns, served.temperature if calibrated else None)


def _before_any_call(
    setup: Standalone, state: State, names: Sequence[str], columns: ColumnNames
) -> LearnerState:
    version = saving.version_of(setup, state, names)
    served = Served(version, LearnerProbe(NO_ROWS, setup.run, grows=False))
    return LearnerState(version, served, NO_ROWS, columns)
