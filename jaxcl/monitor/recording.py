"""Hold a run of a work directory while it is recorded: claim it, take it up, and let it go."""

import atexit
import contextlib
import math
import os
import warnings

import numpy as np

from jaxcl.errors import InputError
from jaxcl.monitor import directory, tasks
from jaxcl.monitor.journal import Journal, Listener
from jaxcl.storage.description import Description
from jaxcl.storage.locks import Busy
from jaxcl.storage.trace import Record
from jaxcl.storage.workdir import Workdir

# By process, directory and run. A forked child inherits entries that are not its own.
_OPEN: dict[tuple[int, str, str], "Recording"] = {}


class Recording:
    """Making one changes nothing that is stored of the run unless `resume_at` says so.

    Attributes:
        journal: Where the steps go.
        closed: Whether the run has been let go.
        diverged: Whether the stored run ended so, at the very step where it was taken up.
    """

    def __init__(
        self,
        workdir: Workdir,
        wanted: Description,
        empty: Record,
        resume_at: int | None,
        listener: Listener | None,
    ):
        self._workdir, self._key = workdir, (os.getpid(), str(workdir.path), empty.id.path)
        self._name = f"seed {empty.seed} of {empty.method} in {workdir.path}"
        self.closed = self.diverged = False
        workdir.check(wanted, ())
        if resume_at is not None and (earlier := _OPEN.get(self._key)):
            earlier.close()  # As in a notebook, where an interrupted loop leaves its monitor open.
        with contextlib.ExitStack() as stack:
            try:
                lock = stack.enter_context(workdir.claim([empty.id.path]))
            except Busy as error:
                raise Busy(
                    f"Another Monitor is recording {self._name}. Close it, or choose another "
                    "method or seed. In distributed training, only one process should have one."
                ) from error
            self.journal = Journal(workdir, lock, empty, listener)
            stored = None if resume_at == 0 else workdir.head(empty.id.path)
            self._check(stored[0] if stored else None, empty, resume_at)
            directory.register(workdir, wanted, resume_at)
            if stored and resume_at:
                self._resume(*stored, resume_at)
            else:
                self.journal.clear()
            if resume_at is not None:  # The run may have had a row.
                directory.write_csv(workdir)
            self.journal.start()
            self._held = stack.pop_all()
        _OPEN[self._key] = self

    def close(self) -> None:
        """Save the run with the status that it has, and let it go."""
        if self.closed:
            return
        self.closed = True
        del _OPEN[self._key]
        with self._held:
            self.journal.stop()
            self.journal.save()
            self.journal.join_parts()
        directory.write_csv(self._workdir)

    def _check(self, stored: Record | None, empty: Record, resume_at: int | None) -> None:
        if stored is None:
            if resume_at:
                raise InputError(f"resume_at is {resume_at}, but there is no {self._name}.")
            return
        steps = int(stored.task_end[-1])
        if resume_at is None:
            raise InputError(
                f"{steps:,} updates of {self._name} are recorded already ({stored.status}). After "
                "a restart from a checkpoint, give its number of updates as resume_at. "
                "resume_at=0 replaces the whole run, and another method or seed keeps it."
            )
        if not np.array_equal(stored.probe_size, empty.probe_size):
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
        journal, steps = self.journal, int(head.task_end[-1])
        self.diverged = head.status == "diverged" and step == steps
        journal.restore(head, parts, min(step, steps))
        if step > steps:
            warnings.warn(
                f"Updates {steps + 1} to {step} of {self._name} were never saved, and stay without "
                "a loss or an evaluation. Call monitor.flush() before writing a checkpoint.",
                stacklevel=4,
            )
            while journal.step < step:
                journal.append(journal.table, math.nan, None)


@atexit.register
def _close_all() -> None:
    """Nothing shows that their loops were through, so these runs stay unfinished."""
    for (process, *_), recording in list(_OPEN.items()):
        if process == os.getpid():
            recording.close()
