"""One run's place in its stream: the tables of rows that it is fed next."""

import math

import numpy as np

from jaxcl.data.stream import in_blocks
from jaxcl.evaluation import block_size
from jaxcl.experiment import Experiment
from jaxcl.programs import Rows, Schedule

LONGEST_CHUNK = 256


class Cursor:
    """Every table has the same shape whatever the seed and the task, so nothing recompiles."""

    def __init__(self, experiment: Experiment, seed: int, step: int):
        """`step` is the number of updates made so far."""
        self._seed, self._network = seed, experiment.network
        self.stream = stream = experiment.stream.for_seed(seed)
        self.probe_rows = experiment.probe_rows(stream)
        self._probe = stream.probe(seed)
        self.start_task(int(np.searchsorted(stream.task_end, step + 1)))

    def start_task(self, task: int) -> None:
        stream = self.stream
        self.task, self.end = task, int(stream.task_end[task])
        self._rows = stream.rows(task, self._probe)
        self._index = stream.index(self._seed, task, self._rows)
        self._valid, self._last_pass = stream.valid(task), stream.last_pass(task)

    def chunk(self, step: int, steps: int) -> tuple[Rows, Schedule]:
        """The `steps` updates after `step`, which must all lie in the current task."""
        # Lines past the last step are never read. They only give every call the same shapes.
        lines = np.minimum(np.arange(LONGEST_CHUNK), steps - 1) + step
        own = lines - (self.end - len(self._valid))
        schedule = Schedule(np.int32(steps), self._last_pass[own], self.probe_rows[lines])
        return Rows(self._index[own], self._valid[own], np.True_), schedule

    def task_rows(self) -> Rows:
        width = self.stream.largest_task
        return Rows(in_blocks(self._rows, width)[0], np.arange(width) < len(self._rows), np.True_)

    def probe(self) -> np.ndarray:
        return self._blocks(self._probe)

    def test(self) -> tuple[Rows, np.int32]:
        """The test set, and how many of its rows belong to the tasks so far."""
        count = self.stream.rows_so_far(self.stream.test_per_class)[self.task]
        return Rows(self._blocks(self.stream.test()), None, np.True_), np.int32(count)

    def started(self, counts: np.ndarray) -> np.ndarray:
        """`counts[..., classes]` without the later tasks, which a wave evaluates for other runs."""
        return counts * self.stream.task_classes[: self.task + 1].any(0)

    def _blocks(self, rows: np.ndarray) -> np.ndarray:
        per_task = math.ceil(len(rows) / self.stream.tasks)
        return in_blocks(rows, block_size(self._network, per_task))
