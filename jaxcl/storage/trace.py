"""What a run records: `Record` has the stored counts, and `Trace` the accuracies for users."""

import dataclasses
import hashlib
import json
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from jaxcl.errors import InputError

LOGIT_EDGES = np.linspace(-64, 64, 513)  # A logit beyond them counts in the outermost bin.


class Measure(NamedTuple):
    """What a run is scored by. Without a name it is accuracy, which people see in %."""

    name: str = ""
    lower_is_better: bool = False
    unit: str = ""

    @property
    def sign(self) -> int:
        return -1 if self.lower_is_better else 1

    @property
    def factor(self) -> int:
        return 1 if self.name else 100

    def title(self, of: str = "") -> str:
        """Name an axis, as in "accuracy on task 0, %"."""
        name, unit = (self.name, self.unit) if self.name else ("accuracy", "%")
        return ", ".join(filter(None, [f"{name} {of}".strip(), unit]))


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """The accuracies and the loss of one model of one run, over time. See `Results.trace`.

    Accuracies are fractions, and NaN for a task or class that has not started. The probe is the
    validation set, which by default is evaluated after every step. A diverged run's `loss` ends
    with the step that failed, and its evaluations just before it.

    Attributes:
        step: `[evaluations]` The updates made before each evaluation, from 1.
        task: `[evaluations]` The task that the latest update belonged to, from 0.
        accuracy: `[evaluations, tasks]` Each task's accuracy on the probe.
        class_accuracy: `[evaluations, classes]` The same by class, over the domains so far.
        loss: `[steps]` The student's training loss, before each update.
        test_accuracy: `[finished tasks, tasks]` Each task's accuracy on the test set, at each
            task's end. NaN where `evaluation.test_every` skips it.
        test_class_accuracy: `[finished tasks, classes]` The same by class.
        task_end: `[tasks]` The number of each task's last update.
        scalars: By name, `[steps]` arrays of what the method's parts log, and of the diagnostics
            of `evaluation.gradients`.
        logit_counts: `[finished tasks, 2, bins]` Histograms of the old and of the new classes'
            logits at each task's end. None without `evaluation.logits`.
        logit_edges: `[bins + 1]` The edges of those bins, or None likewise.
        next_accuracy: `[finished tasks but the last]` At each task's end, the next task's accuracy
            on the test set. None unless the tasks are domains.
        probe_loss: `[evaluations, tasks]` Each task's mean cross-entropy on the probe. None without
            `evaluation.loss`.
        score: `[evaluations, domains]` What a `Monitor` with a `metric` was given, or else None.
            Such a run's accuracies are NaN.
        baseline: `[domains]` Those scores before training, or NaN.
        domain_names: The names of those domains.
    """

    step: np.ndarray
    task: np.ndarray
    accuracy: np.ndarray
    class_accuracy: np.ndarray
    loss: np.ndarray
    test_accuracy: np.ndarray
    test_class_accuracy: np.ndarray
    task_end: np.ndarray
    scalars: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    logit_counts: np.ndarray | None = None
    logit_edges: np.ndarray | None = None
    next_accuracy: np.ndarray | None = None
    probe_loss: np.ndarray | None = None
    score: np.ndarray | None = None
    baseline: np.ndarray | None = None
    domain_names: tuple[str, ...] = ()


_BUFFERS = weakref.WeakValueDictionary[int, np.ndarray]()  # `joined`'s buffers, by id.


def joined(table: np.ndarray, lines: np.ndarray) -> np.ndarray:
    """Append `lines` [n, ...] to `table` [m, ...], in a buffer with room for more.

    Copying a trace at every task would take longer than the training. Whatever followed `table` in
    an earlier result is overwritten.
    """
    size = len(table) + len(lines)
    buffer = _BUFFERS.get(id(table.base))
    if buffer is None or len(buffer) < size:
        buffer = np.empty((size + size // 4, *lines.shape[1:]), np.result_type(table, lines))
        buffer[: len(table)] = table
        _BUFFERS[id(buffer)] = buffer
    buffer[len(table) : size] = lines
    return buffer[:size]


class RunId(NamedTuple):
    method: str
    setting: str  # JSON: the swept fields in which the run differs from its directory's config.
    seed: int

    @classmethod
    def from_changes(cls, method: str, changes: Mapping[str, Any], seed: int) -> Self:
        return cls(method, json.dumps(changes, sort_keys=True), seed)

    @property
    def changes(self) -> dict[str, Any]:
        return json.loads(self.setting)

    @property
    def path(self) -> str:
        """Name the run's trace file under traces/, less the suffix."""
        if self.setting == "{}":
            return f"{self.method}/seed-{self.seed}"
        folder = hashlib.sha256(self.setting.encode()).hexdigest()[:16]
        return f"{self.method}/{folder}/seed-{self.seed}"


def seeds_by_method(runs: Iterable[RunId]) -> dict[str, list[int]]:
    seeds: dict[str, set[int]] = {}
    for run in runs:
        seeds.setdefault(run.method, set()).add(run.seed)
    return {method: sorted(found) for method, found in seeds.items()}


@dataclasses.dataclass(frozen=True, eq=False)
class Record:
    """One run. The fields are the arrays of its trace file, which needs no config to be read.

    Counts are by cell: domain × classes + class. With a `metric`, a cell is a domain of one row,
    and `probe_correct` has its scores.
    """

    method: str
    seed: int
    models: tuple[str, ...]
    task_end: np.ndarray  # [tasks]
    task_classes: np.ndarray  # [tasks, cells]
    probe_size: np.ndarray  # [cells]
    test_size: np.ndarray  # [cells]
    loss: np.ndarray  # [steps]
    step: np.ndarray  # [evaluations]
    probe_correct: np.ndarray  # [evaluations, models, cells]
    test_correct: np.ndarray  # [finished tasks, models, cells] -1 where the test set was skipped.
    status: str = "unfinished"  # Or "done" or "diverged".
    checkpoint: str = ""  # Its folder under checkpoints/<method>/, and the run's row in it.
    checkpoint_row: int = 0
    previous_checkpoint: str = ""  # To fall back on.
    previous_checkpoint_row: int = 0
    setting: str = "{}"
    domains: int = 1
    memory_bytes: int = -1  # Of the full replay buffer. Formats 1 to 3 do not say.
    scalar_names: tuple[str, ...] = ()
    scalars: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 0), np.float32))
    # [finished tasks, models, old and new, bins] It has no bins unless they are asked for.
    logit_counts: np.ndarray = dataclasses.field(
        default_factory=lambda: np.zeros((0, 0, 2, 0), np.int32)
    )
    # [finished tasks but the last, models] Hits on the next task's test set, or -1. For domains.
    next_correct: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 0), np.int32))
    # [evaluations, models, cells] Summed over the rows. It is empty unless it is asked for.
    probe_loss: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 0, 0), "f4"))
    train_flops: float = np.nan
    seconds: float = np.nan
    parameters: float = np.nan
    metric: str = ""  # This and the next two are a `Measure`.
    lower_is_better: bool = False
    unit: str = ""
    domain_names: tuple[str, ...] = ()
    baseline: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))  # [domains]
    # What a `Monitor` that resumes could not tell from its calls.
    ended_by_close: bool = False  # Its last task, which the loop itself did not end.
    columns_are_labels: bool = False  # Column j of the logits was the label j.

    @property
    def measure(self) -> Measure:
        return Measure(self.metric, self.lower_is_better, self.unit)

    @property
    def id(self) -> RunId:
        return RunId(self.method, self.setting, self.seed)

    @property
    def checkpoints(self) -> set[str]:
        return {self.checkpoint, self.previous_checkpoint} - {""}

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def at_checkpoint(self) -> Self:
        """Cut an unfinished run back to its checkpoint, as traces are written more often."""
        step = int(self.checkpoint.split("-")[1]) if self.checkpoint else 0
        tasks = np.count_nonzero(self.task_end <= step)
        return self.at_evaluations(slice(np.count_nonzero(self.step <= step))).replace(
            loss=self.loss[:step],
            scalars=self.scalars[:step],
            logit_counts=self.logit_counts[:tasks],
            test_correct=self.test_correct[:tasks],
            next_correct=self.next_correct[:tasks],
        )

    def at_evaluations(self, kept: slice) -> Self:
        step, correct, loss = (a[kept] for a in (self.step, self.probe_correct, self.probe_loss))
        return self.replace(step=step, probe_correct=correct, probe_loss=loss)

    def with_checkpoint(self, name: str, row: int) -> Self:
        """Point to a new checkpoint. An unfinished run also keeps the one before."""
        keep = self.status == "unfinished"
        return self.replace(
            checkpoint=name,
            checkpoint_row=row,
            previous_checkpoint=self.checkpoint if keep else "",
            previous_checkpoint_row=self.checkpoint_row if keep else 0,
        )

    def at_previous_checkpoint(self) -> Self:
        """Cut the run back to its previous checkpoint, or else to its start."""
        return self.replace(
            checkpoint=self.previous_checkpoint,
            checkpoint_row=self.previous_checkpoint_row,
            previous_checkpoint="",
            previous_checkpoint_row=0,
        ).at_checkpoint()

    def model(self, name: str | None) -> str:
        """Check that this model was evaluated. By default, give the first that was."""
        if name not in (None, *self.models):
            remedy = 'evaluation.ema=true adds "ema".' if "student" in self.models else ""
            raise InputError(
                f"The model {name!r} was not evaluated, only {' and '.join(self.models)}. "
                + (remedy or f"{self.method} serves the moving average of its weights.")
            )
        return name or self.models[0]

    def trace(self, model: str) -> Trace:
        """Turn one model's counts into accuracies."""
        which = self.models.index(model)
        if self.metric:
            return self._scored_trace(model)
        optional: dict[str, Any] = {}
        if self.probe_loss.shape[-1]:
            optional["probe_loss"] = self.task_loss(model)
        if self.logit_counts.shape[-1]:
            optional["logit_counts"] = self.logit_counts[:, which].copy()
            optional["logit_edges"] = LOGIT_EDGES.copy()
        if self.next_correct.size:
            hits = self.next_correct[:, which]
            rows = (self.task_classes @ self.test_size)[1 : len(hits) + 1]
            optional["next_accuracy"] = np.where(hits < 0, np.nan, hits / rows)
        correct = self.test_correct[:, which]
        tested = correct, self.test_size, np.arange(len(correct))
        is_skipped = correct[:, :1] < 0
        return Trace(
            step=self.step.copy(),
            task=self.task,
            accuracy=self.task_accuracy(model),
            class_accuracy=self.class_accuracy(model),
            loss=self.loss.copy(),
            test_accuracy=np.where(is_skipped, np.nan, self._by_task(*tested)),
            test_class_accuracy=np.where(is_skipped, np.nan, self._by_class(*tested, slice(None))),
            task_end=self.task_end.copy(),
            scalars=dict(zip(self.scalar_names, self.scalars.T.copy(), strict=True)),
            **optional,
        )

    @property
    def task(self) -> np.ndarray:
        """Find the task that each evaluation falls in: [evaluations]."""
        return np.searchsorted(self.task_end, self.step)

    @property
    def evaluations(self) -> np.ndarray:
        """Count the evaluations in each task: [tasks]."""
        return np.bincount(self.task, minlength=len(self.task_end))

    def task_accuracy(self, model: str) -> np.ndarray:
        """Compute the accuracy on the probe: [evaluations, tasks]."""
        correct = self.probe_correct[:, self.models.index(model)]
        return self._by_task(correct, self.probe_size, self.task)

    def task_loss(self, model: str) -> np.ndarray:
        """Compute the mean loss on the probe: [evaluations, tasks]."""
        summed = self.probe_loss[:, self.models.index(model)]
        return self._by_task(summed, self.probe_size, self.task)

    def scores(self, model: str) -> np.ndarray:
        """Return the `metric`: [evaluations, domains]."""
        return self.probe_correct[:, self.models.index(model)]

    def latest_accuracy(self) -> np.ndarray:
        """Compute the first model's last accuracy [tasks so far], cheaply enough for each chunk."""
        started = self.task_classes[: np.searchsorted(self.task_end, self.step[-1]) + 1]
        task, cell = np.divmod(np.flatnonzero(started), started.shape[1])
        hits = np.bincount(task, self.probe_correct[-1, 0, cell])
        rows = np.bincount(task, self.probe_size[cell])
        return hits / np.where(rows, rows, np.nan)

    def class_accuracy(self, model: str, classes: Any = slice(None)) -> np.ndarray:
        """Compute the accuracy on the probe: [evaluations, classes]."""
        correct = self.probe_correct[:, self.models.index(model)]
        return self._by_class(correct, self.probe_size, self.task, classes)

    def _scored_trace(self, model: str) -> Trace:
        evaluations, tasks, tests = map(len, (self.step, self.task_end, self.test_correct))
        return Trace(
            step=self.step.copy(),
            task=self.task,
            accuracy=np.full((evaluations, tasks), np.nan),
            class_accuracy=np.zeros((evaluations, 0)),
            loss=self.loss.copy(),
            test_accuracy=np.full((tests, tasks), np.nan),
            test_class_accuracy=np.zeros((tests, 0)),
            task_end=self.task_end.copy(),
            score=self.scores(model).copy(),
            baseline=self.baseline.copy(),
            domain_names=self.domain_names,
        )

    def _by_task(self, correct: np.ndarray, size: np.ndarray, task: np.ndarray) -> np.ndarray:
        """Turn `correct` [n, cells], counted in `task` [n], into accuracies [n, tasks]."""
        exact = np.float32 if size.sum() < 2**24 else np.float64
        hits = correct.astype(exact) @ self.task_classes.T.astype(exact)
        started = np.tri(len(self.task_end), dtype=bool)
        rows = self.task_classes @ size  # A monitored run may have no test set.
        return hits / np.where(started & (rows > 0), rows, np.nan)[task]

    def _by_class(
        self, correct: np.ndarray, size: np.ndarray, task: np.ndarray, classes: Any
    ) -> np.ndarray:
        scored = np.logical_or.accumulate(self.task_classes) * size
        shape = self.domains, len(size) // self.domains
        rows = scored.reshape(len(scored), *shape)[..., classes].sum(1)
        hits = correct.reshape(len(correct), *shape)[..., classes]
        hits = hits.sum(1) if self.domains > 1 else hits[:, 0]  # A sum would copy the counts.
        share = np.where(rows > 0, rows, np.nan)[task]
        return np.divide(hits, share, out=share)
