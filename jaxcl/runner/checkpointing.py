"""Save and restore checkpoints and traces."""

import concurrent.futures
import itertools
import warnings
from collections.abc import Sequence

import jax

from jaxcl.core.state import State
from jaxcl.parallel.wave import Wave
from jaxcl.storage import checkpoints, files
from jaxcl.storage.locks import Lock
from jaxcl.storage.trace import Record, RunId
from jaxcl.storage.workdir import Workdir


class Saver:
    """Writes the runs that `lock` holds."""

    def __init__(self, workdir: Workdir, lock: Lock):
        self._workdir = workdir
        self._lock = lock
        self._count = itertools.count()
        self._written: dict[RunId, Record] = {}

    def write_traces(self, records: Sequence[Record]) -> None:
        """Write the traces that changed. They may be ahead of their checkpoints, unless done."""
        self._lock.check()
        changed = [record for record in records if self._written.get(record.id) is not record]
        # Each write waits for a disk or a bucket, and a wave may have a thousand runs.
        with concurrent.futures.ThreadPoolExecutor(16) as pool:
            list(pool.map(self._workdir.write_record, changed))
        self._written = {record.id: record for record in records}

    def save(self, wave: Wave) -> None:
        """Write a checkpoint, point the traces to it, and only then drop what it supersedes."""
        self._lock.check()
        before = list(wave.records)
        method = before[0].method
        current = [
            i for i, r in enumerate(before) if r.status != "diverged" and len(r.loss) == wave.step
        ]
        if current:
            name = f"step-{wave.step}-{self._lock.id}-{next(self._count)}"
            states = jax.tree.map(lambda a: a[current], wave.states())
            checkpoints.save(self._workdir.checkpoint(method, name), states)
            for row, i in enumerate(current):
                wave.records[i] = before[i].with_checkpoint(name, row)
        self.write_traces(wave.records)
        superseded = {name for record in before for name in record.checkpoints}
        superseded -= {name for record in wave.records for name in record.checkpoints}
        for name in superseded:
            if self._lock.id in name:  # An earlier process's may hold runs of other waves too.
                files.remove(self._workdir.checkpoint(method, name))

    def restore(self, records: Sequence[Record], like: State) -> tuple[list[State], list[Record]]:
        """Return `(states, [])`, or `([], records)` with those of a damaged checkpoint moved back.

        New runs have no states.
        """
        if not records[0].checkpoint:
            return [], []
        states: dict[Record, State] = {}
        for name in dict.fromkeys(record.checkpoint for record in records):
            saved = [record for record in records if record.checkpoint == name]
            path = self._workdir.checkpoint(saved[0].method, name)
            try:
                rows = checkpoints.restore(path, like, [record.checkpoint_row for record in saved])
            except checkpoints.Damaged as error:
                step = min(len(record.at_previous_checkpoint().loss) for record in saved)
                earlier = f"the one before, at step {step}" if step else "the start"
                warnings.warn(
                    f"The checkpoint {path} is damaged ({error}). Its runs go back to {earlier}.",
                    stacklevel=1,
                )
                return [], [r.at_previous_checkpoint() if r in saved else r for r in records]
            states |= dict(zip(saved, rows, strict=True))
        return [states[record] for record in records], []
