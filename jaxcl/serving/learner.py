"""`jaxcl.Learner`: one run on a stream that arrives from outside, which predicts as it learns."""

import dataclasses
import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np

from jaxcl.config.schema import Config
from jaxcl.data import labels
from jaxcl.data.readers.arrays import column_names
from jaxcl.engine.spec import Run
from jaxcl.errors import InputError
from jaxcl.errors import unknown as unknown_name
from jaxcl.methods.method import parts_with
from jaxcl.serving import (
    beginning,
    defaults,
    exporting,
    guard,
    inputs,
    labelling,
    ledger,
    onnx_export,
    readers,
    revising,
    saving,
    update,
)
from jaxcl.serving.finished import FinishedRun
from jaxcl.serving.history import Callback, History, Observed, describe_call, write_workdir
from jaxcl.serving.inputs import Labelled
from jaxcl.serving.predictor import Manner, Predictor, encoded, predictor_for
from jaxcl.serving.probe import LearnerProbe
from jaxcl.serving.publishing import LearnerState, Policy, checked_count, checked_policy
from jaxcl.serving.saving import Path
from jaxcl.serving.standalone import Standalone
from jaxcl.serving.update import ModelVersion, Updates
from jaxcl.utils import runtime

_MOST_EARLIER = 5  # Published versions that `rollback` can return to.
_EARLIER_BYTES = 2**28


class Learner:
    """Learns from batches as they come, and predicts in the meantime, also from other threads.

    Inputs are arrays, tables, sentences, or lists of paths or PIL images. A table is a DataFrame,
    a list of dicts, or a CSV or Parquet file. A learner can be copied and pickled, without its
    `callback` and `history`.

    Args:
        sample: Some typical inputs, which set the shape, the type and the normalisation. They are
            not trained on. If they are a DataFrame, later ones are matched to it by column name.
        classes: The most classes that it has room for. `make_room` makes more.
        method: A built-in name, or one of `config.recipes`.
        config: The network, memory and optimiser, and the stream's `batch_size` and `epochs`.
            Without one, `steady` is `random_lda`, on the inputs or on an encoder's features.
        encoder: For sentences or photographs: a name on Hugging Face, or a folder. By default
            sentence-transformers/all-MiniLM-L6-v2, or facebook/dinov2-small.
        half_life: The rows after which a row counts half, for labels that drift.
        seed: Decides the first weights and all random draws.
        probe: A validation set `(x, y)`, to evaluate after each update.
        max_drop: Publish a model only if no class has fallen on the probe by more than this and
            the noise, or by over half. By default each one is published.
        hold_out: Put every fifth row of a class into the probe, until that has so many of it.
        callback: Is given what `observe` returns, as each call that `history` lists ends.
        history: The most updates that `history` covers, though it keeps the latest call whole.
    """

    _setup: Standalone
    _policy: Policy
    _now: LearnerState
    _lock: threading.RLock  # Reentrant, as a callback may call rollback.

    @runtime.training()
    def __init__(
        self,
        sample: Any,
        classes: int,
        method: str = "steady",
        config: Config | None = None,
        *,
        encoder: str | None = None,
        half_life: float | None = None,
        seed: int = 0,
        probe: tuple[Any, Any] | None = None,
        max_drop: float | None = None,
        hold_out: int = 0,
        callback: Callback | None = None,
        history: int = 1000,
    ):
        policy = checked_policy(max_drop, hold_out, half_life)
        log = History(history, callback)
        setup = defaults.setup_for(sample, classes, method, config, seed, encoder)
        if half_life and not setup.head:
            raise InputError(f"half_life is for random_lda, and {method} trains a network here.")
        self._begin(setup, policy, log, beginning.untrained(setup, column_names(sample)), probe)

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
        setup, now = beginning.from_run(run, classes)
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
            saved.half_life,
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

    @property
    def detectable_drop(self) -> dict[str, float]:
        """Give each served class's least fall that `max_drop` stops, with the probe as it is."""
        served = self._now.served
        names = served.version.class_names
        rows = served.probe.rows
        max_drop = 1.0 if self._policy.max_drop is None else self._policy.max_drop
        falls = guard.detectable(served.hits(rows), rows.units(names), len(names), max_drop)
        return dict(zip(names, falls.tolist(), strict=True))

    def observe(self, x: Any, y: Any, sample_weight: Any = None) -> Observed:
        """Train on a batch of any size, as an online stream does, and offer it to the memory.

        Args:
            x: [rows, ...] Inputs like the sample's.
            y: [rows] Whole numbers or names. A new one takes the next unit of the head.
            sample_weight: [rows] For the head, a weight of 2 is the row given twice. A network
                weights its supervised loss, and replays each stored row with a weight of 1.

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
        return self._learn(self._online_run, x, y, sample_weight)

    def observe_task(self, x: Any, y: Any) -> Observed:
        """Train for `stream.epochs` epochs on a whole task, and then cross a boundary."""
        return self._learn(self._setup.run, x, y, None)

    @runtime.training()
    def forget(self, x: Any, y: Any) -> Observed:
        """Take back rows that were observed, at once, whether or not they are published.

        The head is then as if it had never seen them. A method that trains a network drops them
        from its memory, and warns that its weights remember.
        """
        with self._lock:
            if self._policy.half_life:
                raise InputError("With half_life, rows fade by themselves and cannot be forgotten.")
            now = revising.forget(self._setup, self._now, self._rows(x, y, is_probe=False))
            reason = "The rows were forgotten."
            if not now.is_published:
                now, reason = now.judged(now.whole_probe(), self._policy.max_drop)
            return self._commit(now._replace(earlier=()), reason)

    @runtime.training()
    def forget_class(self, label: Any) -> None:
        """Drop a class from the model, the memory and the probe, at once, and free its room."""
        with self._lock:
            name = self._known(label)
            now = revising.forget_class(self._setup, self._now, name)
            self._commit(now, f"{name!r} was forgotten.")

    @runtime.training()
    def rename(self, old: Any, new: Any) -> None:
        """Give a class another label, at once. If a class has that label, they become one."""
        with self._lock:
            before = self._known(old)
            (after,), _ = labels.encode({"new": np.array([new], object)}, whole=True)
            if before != after:
                now = revising.rename(self._setup, self._now, before, after)
                self._commit(now, f"{before!r} became {after!r}.")

    @runtime.training()
    def make_room(self, classes: int) -> None:
        """Make room for so many classes in all, if it has less."""
        with self._lock:
            if checked_count(classes, "classes", "classes") > self._setup.blueprint.classes:
                content = saving.packed(self._setup, self._policy, self._now)
                self._setup, _, self._now = saving.load(content, self._setup.given, classes)
                self._online_run = self._setup.run.replace(online=True)

    @runtime.training()
    def rollback(self, published: int = 0) -> Observed:
        """Forget all that is not published: in the weights, the memory and the classes.

        Args:
            published: Also undo so many published calls. Up to five are kept, and none is saved.
        """
        with self._lock:
            now = self._now
            if checked_count(published, "published", "calls") > len(now.earlier):
                raise InputError(
                    f"Only {len(now.earlier)} published calls can be undone. forget(x, y) takes "
                    "back older rows."
                )
            reason = "rollback() returned to the served state."
            if published:
                reason = f"rollback() undid {published} published calls."
            elif now.is_published:
                reason = (
                    "All is published, so rollback() changed nothing. rollback(published=1) undoes "
                    "the last published call, and forget(x, y) takes back any rows."
                )
                warnings.warn(reason, stacklevel=1)
            return self._commit(now.rolled_back(published), reason)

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
            self._now = self._now._replace(served=served).with_columns_of(x, self._setup.reader)

    def predict(self, x: Any, unknown: Any = None) -> np.ndarray:
        """Return the published model's `[rows]` labels, as `Predictor.predict` does."""
        return self._predictor(calibrated=unknown is not None).predict(x, unknown)

    def logits(self, x: Any) -> np.ndarray:
        """Return the published model's `[rows, classes]` logits, as `Predictor.logits` does."""
        return self._predictor().logits(x)

    def predict_proba(self, x: Any) -> np.ndarray:
        """Return `[rows, classes]` probabilities. A model's first call fits them on the probe."""
        return self._predictor(calibrated=True).predict_proba(x)

    def save(self, path: Path) -> None:
        """Write one file, replaced atomically, from which `load` goes on exactly."""
        saving.save(path, self._setup, self._policy, self._now)

    def export(
        self, folder: Path, *, format: Literal["jax", "onnx"] = "jax", replace: bool = False
    ) -> None:
        """Write the published model and its calibration, as `jaxcl export` writes a model.

        Args:
            folder: Gets `model.safetensors` and `model.jax`, or `model.onnx`.
            format: `load_model` opens "jax", and onnxruntime "onnx".
            replace: Replace a model that is there. `load_model` gets the old or the new one whole.
        """
        now = self._ready()
        state, trained, names, *_ = now.served.version
        if format not in ("jax", "onnx"):
            raise unknown_name("format", format, ("jax", "onnx"))
        if format == "onnx":
            onnx_export.export(trained, names, folder, self._manner(now, True), replace)
            return
        origin = {
            "method": self._setup.name,
            "seed": self._setup.config.seeds[0],
            "model": self._setup.run.models[-1],
            "step": int(state.step),
        }
        exporting.export(trained, names, folder, origin, self._manner(now, True), replace)

    def write_history(self, workdir: Path, calls: Iterable[Observed] | None = None) -> None:
        """Write a work directory for `jaxcl report`, with the runs `learning` and `served`.

        Args:
            workdir: A new or empty folder.
            calls: What a callback has collected, in place of `history`.
        """
        calls = self.history if calls is None else calls
        write_workdir(workdir, calls, self._now.whole_probe().rows, self._setup.config.seeds[0])

    def __getstate__(self) -> tuple[bytes, Config]:
        return saving.packed(self._setup, self._policy, self._now), self._setup.given

    @runtime.training()
    def __setstate__(self, state: tuple[bytes, Config]) -> None:
        setup, policy, now = saving.load(*state, None)
        self._begin(setup, policy, History(1000, None), now, None)

    def __repr__(self) -> str:
        classes = f"{len(self.class_names)} of {self._setup.blueprint.classes} classes"
        return f"<jaxcl.Learner: {self._setup.name}, {classes}, {self.step:,} steps>"

    @runtime.training()
    def _learn(self, run: Run, x: Any, y: Any, sample_weight: Any) -> Observed:
        """Check a batch, hold rows out, train on the others, and publish if the guard allows."""
        with self._lock:
            now = self._now  # The learner changes only in `_commit`, so an error leaves no trace.
            known = now.latest.class_names
            given = rows = self._rows(x, y, is_probe=False)
            if sample_weight is not None:
                if not (self._setup.head or parts_with(run.method, "loss")):
                    raise InputError(f"{self._setup.name} takes no sample_weight. random_lda does.")
                rows = inputs.weighted(rows, sample_weight)
            if not len(rows.y):
                return describe_call(now, "The batch was empty, and nothing changed.")
            if run.traits.needs_new_classes:
                self._check_no_class_returns(rows)
            new = inputs.new_classes(known, rows, y, self._setup.blueprint.classes)
            self._warn_of_unprobed(new)
            now = now._replace(latest=now.latest._replace(class_names=known + new))
            if not known:
                now = now._replace(label_type=labelling.type_of(y))

            now, rows, for_probe = now.hold_out(rows, self._policy)
            probe = now.whole_probe()
            if len(rows.y) < len(given.y):
                held = np.append(for_probe.keys, now.waiting.keys)
                now = now.noting_skipped(given.without(rows.keys), held)
            updates = None
            if len(rows.y):
                latest, updates = self._updated(run, now.latest, rows, probe)
                now = now._replace(latest=latest)
            elif new and self._setup.head:
                now = now._replace(latest=update.with_state(self._setup, now.latest, now.state))

            now, reason = now.judged(probe, self._policy.max_drop)
            if now.is_published:
                now = now._replace(served=now.served.extended(for_probe))
            return self._commit(now.with_columns_of(x, self._setup.reader), reason, updates)

    def _check_no_class_returns(self, rows: Labelled) -> None:
        seen = np.asarray(self._now.state.seen)
        for unit, name in enumerate(self._now.latest.class_names):
            if seen[unit] and name in rows.names:
                raise InputError(
                    f"{self._setup.name} needs each class to come in one task, and {name!r} came "
                    "in an earlier one. Leave its rows out, or use another method."
                )

    def _updated(
        self, run: Run, before: ModelVersion, rows: Labelled, probe: LearnerProbe
    ) -> tuple[ModelVersion, Updates]:
        setup = self._setup
        if setup.head:
            after, updates = update.fit_head(setup, before, rows, probe, self._policy.half_life)
        else:
            after, updates = update.learn(setup, run, before, rows, probe)
        if self._policy.hold_out or (setup.head and not self._policy.half_life):
            weights = np.ones(len(rows.y)) if rows.weights is None else rows.weights
            units = rows.units(after.class_names)
            after = after._replace(ledger=ledger.with_rows(after.ledger, rows.keys, units, weights))
        return after, updates

    def _known(self, label: Any) -> str:
        name = labels.name_of(label)
        if name not in self._now.latest.class_names:
            raise unknown_name("class", name, self._now.latest.class_names)
        return name

    def _commit(self, now: LearnerState, reason: str, updates: Updates | None = None) -> Observed:
        kept = min(_MOST_EARLIER, max(1, _EARLIER_BYTES // self._setup.state_bytes))
        now = now._replace(earlier=now.earlier[-kept:])
        observed = describe_call(now, reason, updates)
        self._now = now
        self._history.add(observed)
        return observed

    def _begin(
        self, setup: Standalone, policy: Policy, log: History, now: LearnerState, probe: Any
    ) -> None:
        """Finish what any of the three constructors has begun, by setting up probe and guard."""
        self._setup = setup
        self._online_run = setup.run.replace(online=True)
        self._policy = policy
        self._history = log
        if now.latest.class_names and not now.label_type:  # A run's classes have only names.
            given = labelling.label_array(now.latest.class_names)
            now = now._replace(label_type=labelling.type_of(given))
        self._now = now
        self._lock = threading.RLock()
        stored = LearnerProbe(now.served.probe.rows, setup.run, grows=policy.hold_out > 0)
        served = dataclasses.replace(now.served, probe=stored)
        if probe is not None:
            if not (isinstance(probe, tuple | list) and len(probe) == 2):
                raise InputError("probe must be a pair (x, y).")
            served = served.replaced(self._rows(probe[0], probe[1], is_probe=True))
            now = now.with_columns_of(probe[0], setup.reader)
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
        setup = self._setup
        rows = inputs.checked_batch(
            x, y, setup.blueprint, setup.reader, self._now.columns, is_probe
        )
        return rows._replace(x=encoded(setup.blueprint, setup.encoder, rows.x))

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

    def _manner(self, now: LearnerState, calibrated: bool) -> Manner:
        calibration = now.served.calibration if calibrated else ()
        reader = readers.named(self._setup.reader, now.columns)
        return Manner(now.columns, reader, now.label_type, *calibration)

    def _predictor(self, calibrated: bool = False) -> Predictor:
        now = self._ready()
        _, trained, names, *_ = now.served.version
        return predictor_for(trained, names, self._manner(now, calibrated))
