"""One run's tables of rows: what it trains on at any step, and what it is scored on."""

import math

import jax
import numpy as np

from jaxcl.engine.batch_plan import last_pass, positions
from jaxcl.evaluation.accuracy import block_size
from jaxcl.evaluation.diagnostics import Focus
from jaxcl.parallel.compiled import Rows
from jaxcl.prepare.experiment import Experiment
from jaxcl.streams.stream import Batches, in_blocks


class BatchIndices:
    """Every table has the same shape whatever the seed and the task, so nothing recompiles."""

    def __init__(self, experiment: Experiment, method: str, seed: int, has_table: bool = False):
        """`has_table` is whether the teacher's outputs are kept in a table."""
        self._slots = experiment.run(method, seed).stored_rows if has_table else None
        self._network, self.batch_plan = experiment.network, experiment.batch_plan(method, seed)
        self.stream, self.probe_rows = (
            self.batch_plan.stream,
            experiment.probe_rows(self.batch_plan),
        )
        self.steps = int(self.batch_plan.task_end[-1])
        self._latest: dict[int, Batches] = {}

    def task(self, step: int) -> int:
        """The task of the update that follows `step` earlier ones."""
        return int(np.searchsorted(self.batch_plan.task_end, step + 1))

    def end(self, step: int) -> int:
        """The number of that task's last update."""
        return int(self.batch_plan.task_end[self.task(step)])

    def batches(self, steps: np.ndarray) -> Rows:
        """[steps, batch] For updates that all lie in one task, counted from 0."""
        if (task := self.task(steps[0])) not in self._latest:
            self._latest = {task: self.batch_plan.batches(task)}
        batches = self._latest[task]
        in_task = steps - (self.end(steps[0]) - len(batches.valid))
        slot = None if batches.slot is None else batches.slot[in_task]
        position = positions(self.batch_plan.run, in_task, len(batches.valid))
        rows = Rows(batches.index[in_task], batches.valid[in_task], np.True_, slot, position)
        if self._slots is None:
            return rows
        place = self._slots + np.searchsorted(self.stream.rows(task), rows.index)
        return rows.replace(table_row=place.astype(np.int32))

    def last_pass(self, steps: np.ndarray) -> np.ndarray:
        return last_pass(self.batch_plan.run, self.stream.settings.epochs, steps)

    def tabulated(self, task: int) -> Rows:
        """[blocks, block] What the teacher's table is of: the memory, and then the task."""
        assert self._slots is not None
        (index, valid), slot = self.batch_plan.offered(task), np.arange(self._slots)
        slot = np.pad(slot, (0, len(index)), constant_values=-1)
        index = np.pad(index, (self._slots, 0), "edge")
        valid = np.pad(valid, (self._slots, 0), constant_values=True)
        block = block_size(self._network, len(index))
        index, valid, slot = (in_blocks(each, block) for each in (index, valid, slot))
        return Rows(index, valid > 0, np.True_, slot)

    def task_rows(self, task: int) -> Rows:
        return Rows(*self.batch_plan.offered(task), np.True_)

    def probe(self) -> np.ndarray:
        return self._blocks(self.stream.probe)

    def test(self, task: int) -> tuple[Rows, int]:
        """The test set, and how many of its rows belong to the tasks so far."""
        count = self.stream.started[task] @ self.stream.test_size
        return Rows(self._blocks(self.stream.test()), None, np.True_), int(count)

    def focus(self, task: int) -> Focus:
        cells, shape = self.stream.task_cells[task], (-1, self._network.classes)
        current, started = (a.reshape(shape).any(0) for a in (cells, self.stream.started[task]))
        return Focus(cells, np.stack([started & ~current, current]))

    def _blocks(self, rows: np.ndarray) -> np.ndarray:
        # An accelerator gains more from few passes than it loses on the tasks still to come.
        by_task = jax.default_backend() == "cpu" and not self.stream.division.recurring
        parts = self.stream.tasks if by_task else 1
        return in_blocks(rows, block_size(self._network, math.ceil(len(rows) / parts)))
