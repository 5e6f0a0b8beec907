"""Hold a monitored run of a work directory: claim or resume it, and write its steps to its trace.

Only the latest steps are in memory and in the trace file. Once they are many, they move to a part
that is never written again. So neither the memory nor a write's cost grows with the run's steps.
"""

import atexit
import contextlib
import dataclasses
import math
import os
import threading
import warnings

import numpy as np

from jaxcl.errors import InputError
from jaxcl.monitor import directory, tasks
from jaxcl.results import tracking
from jaxcl.storage import files
from jaxcl.storage.description import Description
from jaxcl.storage.locks import Busy
from jaxcl.storage.trace import Record
from jaxcl.storage.workdir import Workdir, last_step_of

_SAVE_SECONDS = 2.0
# A part is full at either.
_PART_STEPS = 2**14
_PART_COUNTS = 2**19
_ONE_FILE_ACCURACIES = 2**23  # A run with no more is joined into one file as it closes.

# By process, directory and run. A forked child inherits entries that are not its own.
_OPEN: dict[tuple[int, str, str], "Journal"] = {}


class Journal:
    """One thread records. Another saves, so that a loop that stalls has nothing waiting.

    Attributes:
        table: The run's tasks, tests and status. Its arrays of steps are empty.
        step: The updates so far.
        evaluated: The latest update that has an evaluation, or 0.
        diverged: Whether the latest update has diverged. The `Monitor` sets this.
        closed: Set once the run has been let go.
    """

    def __init__(self, workdir: Workdir, empty: Record, tracker: tracking.Tracker | None):
        self.table = empty
        self.step = self.evaluated = 0
        self.diverged = False
        self.closed = threading.Event()
        self._workdir = workdir
        self._key = os.getpid(), str(workdir.path), empty.id.path
        self._name = f"seed {empty.seed} of {empty.method} in {workdir.path}"
        self._tracker = tracker
        self._tracked = 0  # The steps that the tracker has had.
        self._parts: list[str] = []
        self._losses: list[float] = []
        self._counts: dict[int, np.ndarray] = {}  # By step.
        self._changes = self._saved_changes = 0
        self._failed = False
        # Recording waits for a copy of the state, but not for a write. `_writing` is taken first.
        self._writing = threading.RLock()
        self._changing = threading.RLock()
        self._saver = threading.Thread(target=self._keep_saving, daemon=True)

    def open(self, wanted: Description, resume_at: int | None) -> None:
        """Claim the run and start saving. What is stored changes only as `resume_at` says."""
        workdir = self._workdir
        workdir.check(wanted, ())
        if resume_at is not None and self._key in _OPEN:
            _OPEN[self._key].close()  # As in a notebook, whose interrupted loop left it open.
        with contextlib.ExitStack() as stack:
            try:
                self._lock = stack.enter_context(workdir.claim([self.table.id.path]))
            except Busy as error:
                raise Busy(
                    f"Another Monitor is recording {self._name}. Close it, or choose another "
                    "method or seed. In distributed training, only one process should have one."
                ) from error
            stored = None if resume_at == 0 else workdir.head(self.table.id.path)
            if stored:
                self._check_resumable(stored[0], resume_at)
            elif resume_at:
                raise InputError(f"resume_at is {resume_at}, but there is no {self._name}.")
            directory.register(workdir, wanted, resume_at)
            if stored and resume_at:
                self._resume(*stored, resume_at)
            else:
                files.remove(workdir.path / "traces" / f"{self.table.id.path}.npz")
                workdir.remove_parts(self.table)
            if resume_at is not None:  # The run may have had a row.
                directory.write_csv(workdir)
            self._saver.start()
            self._held = stack.pop_all()
        _OPEN[self._key] = self

    def append(self, table: Record, loss: float, correct: np.ndarray | None) -> None:
        """Add an update and any [models, cells] of it. `table` has any task that it starts."""
        if self._failed:
            self.save()  # Raises here, where the caller can see it, unless the cause has passed.
        counts = len(self._counts) * len(table.probe_size)
        if len(self._losses) >= _PART_STEPS or counts >= _PART_COUNTS:
            self._move_to_part()
        with self._changing:
            self._losses.append(loss)
            self.step += 1
            self.update(table, correct)

    def update(self, table: Record, correct: np.ndarray | None = None) -> None:
        """Replace the table, and perhaps the latest update's [models, cells] evaluation."""
        with self._changing:
            if correct is not None:
                self._counts[self.step] = np.atleast_2d(correct).astype(table.probe_correct.dtype)
                self.evaluated = self.step
            self.table = table
            self._changes += 1

    def save(self) -> None:
        with self._writing:
            changes = self._changes
            if changes != self._saved_changes and self.step:
                latest = self._latest()
                self._lock.check()
                self._workdir.write_record(latest, self._parts)
                # An open task's latest step may yet get an evaluation or a test.
                waits = tasks.is_open(latest) and not self.closed.is_set()
                last = int(latest.task_end[-1])
                self._track(latest, last - 1 if waits else last)
            self._saved_changes = changes
            self._failed = False

    def close(self) -> None:
        """Save the run with the status that it has, and let it go."""
        if self.closed.is_set():
            return
        self.closed.set()
        del _OPEN[self._key]
        with self._held:
            self._saver.join()
            self._changes += bool(self.step)  # So that the tracker gets the last step.
            self.save()
            accuracies = self.step * (len(self.table.probe_size) + len(self.table.task_end))
            joins_parts = self._parts and accuracies <= _ONE_FILE_ACCURACIES
            whole = self._workdir.record(self.table.id.path) if joins_parts else None
            if whole:
                self._workdir.write_record(whole)
                self._workdir.remove_parts(whole)
        directory.write_csv(self._workdir)

    def _check_resumable(self, stored: Record, resume_at: int | None) -> None:
        steps = int(stored.task_end[-1])
        if resume_at is None:
            raise InputError(
                f"{steps:,} updates of {self._name} are recorded already ({stored.status}). After "
                "a restart from a checkpoint, give its number of updates as resume_at. "
                "resume_at=0 replaces the whole run, and another method or seed keeps it."
            )
        if not (stored.metric or np.array_equal(stored.probe_size, self.table.probe_size)):
            raise InputError(
                f"The probe has other numbers of rows of each class than {self._name} had. "
                "Go on with the same probe, or start again with resume_at=0."
            )
        # Each task's first update is saved at once, so a kill can only cut an open task short.
        if resume_at > steps and not tasks.is_open(stored):
            raise InputError(
                f"resume_at is {resume_at}, but {self._name} has only {steps} updates, where its "
                "last task ended. resume_at counts the calls of record()."
            )

    def _resume(self, head: Record, parts: list[str], step: int) -> None:
        """Take up a stored run after `step` updates, from 1, and remove what followed."""
        stored_steps = int(head.task_end[-1])
        self.diverged = head.status == "diverged" and step == stored_steps
        self.step = min(step, stored_steps)
        self._tracked = step
        self._parts = [name for name in parts if last_step_of(name) < self.step]
        later = parts[len(self._parts) :]
        latest = self._workdir.part(head, later[0]) if later else head
        self._losses = latest.loss[: self.step - self._steps_in_parts].tolist()
        kept = latest.step <= step
        counts = latest.probe_correct[kept].astype(self.table.probe_correct.dtype)
        self._counts = dict(zip(latest.step[kept].tolist(), counts, strict=True))
        self.evaluated = max(self._counts, default=0)
        for name in reversed(self._parts):
            self.evaluated = self.evaluated or self._workdir.part(head, name).step.max(initial=0)
        none = {"loss": head.loss[:0], "step": head.step[:0], "probe_correct": counts[:0]}
        self.update(tasks.rewound(head, self.step).replace(**none))
        self.save()
        self._workdir.remove_parts(self.table, keep=self._parts)
        if step > stored_steps:
            warnings.warn(
                f"Updates {stored_steps + 1} to {step} of {self._name} were never saved, and stay "
                "without a loss or an evaluation. Call monitor.flush() before each checkpoint.",
                stacklevel=4,
            )
        while self.step < step:
            self.append(self.table, math.nan, None)

    @property
    def _steps_in_parts(self) -> int:
        return last_step_of(self._parts[-1]) if self._parts else 0

    def _latest(self) -> Record:
        """Return the table, with the steps that are in no part."""
        with self._changing:
            table = tasks.at_step(self.table, self.step)
            losses = self._losses.copy()
            counts = self._counts.copy()
        correct = np.array(list(counts.values()), table.probe_correct.dtype)
        return table.replace(
            loss=np.array(losses, np.float32),
            step=np.array(list(counts), np.int64),
            probe_correct=correct.reshape(len(counts), *table.probe_correct.shape[1:]),
        )

    def _move_to_part(self) -> None:
        """Write the latest steps to a part. The trace is whole without it until the next save."""
        with self._writing:
            latest = self._latest()
            self._lock.check()
            name = self._workdir.write_part(latest, self.step)
            self._track(latest, self.step)
            self._parts.append(name)
            self._losses = []
            self._counts = {}

    def _track(self, latest: Record, until: int) -> None:
        """Give the tracker the steps up to `until` that it has not had."""
        if not self._tracker or until <= self._tracked:
            return
        before = self._steps_in_parts  # A chunk counts steps from its record's first loss.
        kept = latest.step <= until
        shifted = latest.replace(
            task_end=latest.task_end - before,
            loss=latest.loss[: until - before],
            step=latest.step[kept] - before,
            probe_correct=latest.probe_correct[kept],
            baseline=latest.baseline * (np.nan if before else 1),
        )
        chunk = tracking.chunk(shifted, max(self._tracked - before, 0), {})
        scalars = {  # A loss that was not given is NaN.
            before + step: {name: value for name, value in values.items() if not math.isnan(value)}
            for step, values in chunk.scalars.items()
        }
        self._tracker(dataclasses.replace(chunk, scalars=scalars))
        self._tracked = until

    def _keep_saving(self) -> None:
        while not self.closed.wait(_SAVE_SECONDS):
            try:
                self.save()
            except InputError:
                self._failed = True


@atexit.register
def _close_all() -> None:
    """Save the runs that are still open, as unfinished: their loops may not be through."""
    for (process, *_), journal in list(_OPEN.items()):
        if process == os.getpid():
            journal.close()
