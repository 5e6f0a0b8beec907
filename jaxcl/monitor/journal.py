"""Keep a monitored run's steps, and write them to its trace.

Only the latest steps are in memory and in the trace file. Once they are many, they move to a part
that is never written again. So neither the memory nor a write's cost grows with the run's steps.
"""

import threading
from collections.abc import Callable

import numpy as np

from jaxcl.errors import InputError
from jaxcl.monitor import tasks
from jaxcl.storage import files
from jaxcl.storage.locks import Lock
from jaxcl.storage.trace import Record
from jaxcl.storage.workdir import Workdir, last_step_of

_SAVE_SECONDS = 2.0
_PART_STEPS, _PART_COUNTS = 2**14, 2**19  # A part is full at either.
_ONE_FILE_ACCURACIES = 2**23  # A run with no more is joined into one file as it closes.

# Gets a record with only the latest steps, the step before them, and the last that cannot change.
Listener = Callable[[Record, int, int], None]


class Journal:
    """One thread records. Another saves, so that a loop that stalls has nothing waiting.

    Attributes:
        table: The run's tasks, tests and status. Its arrays of steps are empty.
        step: The updates so far.
        evaluated: The latest update that has an evaluation, or 0.
    """

    def __init__(self, workdir: Workdir, lock: Lock, empty: Record, listener: Listener | None):
        self.table, self.step, self.evaluated = empty, 0, 0
        self._workdir, self._lock, self._listener = workdir, lock, listener
        self._parts: list[str] = []
        self._losses: list[float] = []
        self._counts: dict[int, np.ndarray] = {}  # By step.
        self._changes = self._saved_changes = 0
        self._failed = False
        # Recording waits for a copy of the state, but not for a write. `_writing` is taken first.
        self._writing, self._changing = threading.RLock(), threading.Lock()
        self._stopped = threading.Event()
        self._saver = threading.Thread(target=self._keep_saving, daemon=True)

    def start(self) -> None:
        self._saver.start()

    def stop(self) -> None:
        self._stopped.set()
        self._saver.join()
        self._changes += bool(self.step)  # So that a last save gives the listener the last step.

    def clear(self) -> None:
        """Remove whatever is stored of this run."""
        file = self._workdir.path / "traces" / f"{self.table.id.path}.npz"
        with files.writing(file):
            files.remove(file)
        self._workdir.remove_parts(self.table)

    def restore(self, head: Record, parts: list[str], step: int) -> None:
        """Take up a stored run after `step` updates, from 1, and remove what followed."""
        self._parts = [name for name in parts if last_step_of(name) < step]
        later = parts[len(self._parts) :]
        latest = self._workdir.part(head, later[0]) if later else head
        self._losses = latest.loss[: step - self._steps_in_parts].tolist()
        kept = latest.step <= step
        counts = latest.probe_correct[kept, 0].astype(self.table.probe_correct.dtype)
        self._counts = dict(zip(latest.step[kept].tolist(), counts, strict=True))
        self.step, self.evaluated = step, self._last_evaluation()
        no_steps = {key: vars(self.table)[key] for key in ("loss", "step", "probe_correct")}
        self.update(tasks.rewound(head, step).replace(**no_steps))
        self.save()
        self._workdir.remove_parts(self.table, keep=self._parts)

    def append(self, table: Record, loss: float, correct: np.ndarray | None) -> None:
        """Add an update, together with any task that it starts."""
        if self._failed:
            self.save()  # Raises here, where the caller can see it, unless the cause has passed.
        counts = len(self._counts) * len(table.probe_size)
        if len(self._losses) >= _PART_STEPS or counts >= _PART_COUNTS:
            self._move_to_part()
        with self._changing:
            self._losses.append(loss)
            self.step += 1
            self._change(table, correct)

    def update(self, table: Record, correct: np.ndarray | None = None) -> None:
        """Replace the table, and perhaps the latest update's evaluation."""
        with self._changing:
            self._change(table, correct)

    def save(self) -> None:
        with self._writing:
            changes = self._changes
            if changes != self._saved_changes:
                latest = self._latest()
                self._lock.check()
                self._workdir.write_record(latest, self._parts)
                if self._listener:
                    # An open task's latest step may yet get an evaluation or a test.
                    waits = tasks.is_open(latest) and not self._stopped.is_set()
                    last = int(latest.task_end[-1])
                    self._listener(latest, self._steps_in_parts, last - 1 if waits else last)
            self._saved_changes, self._failed = changes, False

    def join_parts(self) -> None:
        """After the last save, make a trace one file, unless that would take much memory."""
        accuracies = self.step * (len(self.table.probe_size) + len(self.table.task_end))
        if not self._parts or accuracies > _ONE_FILE_ACCURACIES:
            return
        if whole := self._workdir.record(self.table.id.path):
            self._workdir.write_record(whole)
            self._workdir.remove_parts(whole)

    @property
    def _steps_in_parts(self) -> int:
        return last_step_of(self._parts[-1]) if self._parts else 0

    def _change(self, table: Record, correct: np.ndarray | None) -> None:
        if correct is not None:
            self._counts[self.step] = correct.astype(table.probe_correct.dtype)
            self.evaluated = self.step
        self.table = table
        self._changes += 1

    def _latest(self) -> Record:
        """The table, with the steps that are in no part."""
        with self._changing:
            table, losses, counts = self.table, self._losses.copy(), self._counts.copy()
        correct = np.array(list(counts.values()), table.probe_correct.dtype)
        return tasks.at_step(table, self._steps_in_parts + len(losses)).replace(
            loss=np.array(losses, np.float32),
            step=np.array(list(counts), np.int64),
            probe_correct=correct.reshape(len(counts), 1, len(table.probe_size)),
        )

    def _move_to_part(self) -> None:
        """Until the next save names the part, the trace file stays whole without it."""
        with self._writing:
            latest = self._latest()
            self._lock.check()
            name = self._workdir.write_part(latest, self.step)
            if self._listener:
                self._listener(latest, self._steps_in_parts, self.step)
            self._parts, self._losses, self._counts = [*self._parts, name], [], {}

    def _last_evaluation(self) -> int:
        if self._counts:
            return max(self._counts)
        earlier = (self._workdir.part(self.table, name).step for name in reversed(self._parts))
        return next((int(steps[-1]) for steps in earlier if len(steps)), 0)

    def _keep_saving(self) -> None:
        while not self._stopped.wait(_SAVE_SECONDS):
            try:
                self.save()
            except InputError:
                self._failed = True
