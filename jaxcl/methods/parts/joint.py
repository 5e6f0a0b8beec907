"""The upper bound: no old data is given up."""

import numpy as np

from jaxcl.methods.arguments import Task
from jaxcl.methods.base import Part
from jaxcl.streams.purposes import Purpose, generator
from jaxcl.streams.stream import Batches, in_blocks
from jaxcl.utils.pytree import static


class AllData(Part):
    """Each task trains on its rows and all earlier ones.

    With `at_once`, the run makes `stream.epochs` shuffled passes over the rows of all tasks, and a
    task is only a stretch of those, as long as its own epochs would be.
    """

    at_once: bool = static(default=False)

    def keep(self, task: Task, rows: np.ndarray) -> np.ndarray:
        assert task.stream is not None
        return task.stream.rows_up_to(task.stream.tasks - 1 if self.at_once else task.number)

    def batches(self, task: Task, rows: np.ndarray) -> Batches:
        assert task.stream is not None
        if not self.at_once:
            return task.stream.batches(task.number, rows, mixed=True)
        stream, total = task.stream, len(rows)
        size = stream.task_size * stream.settings.epochs
        start, count = size[: task.number].sum(), size[task.number]
        passes = [
            generator(stream.seed, Purpose.KEPT, epoch).permutation(rows)
            for epoch in range(start // total, (start + count - 1) // total + 1)
        ]
        index = in_blocks(np.concatenate(passes)[start % total :][:count], stream.batch_size)
        return Batches(index, np.arange(index.size).reshape(index.shape) < count)
