"""The upper bound: no old data is given up."""

import numpy as np

from jaxcl.methods import Batches, Needs, Part, Task, static


class AllData(Part):
    """Each task trains on its examples and all earlier ones.

    Attributes:
        at_once: Make `stream.epochs` shuffled passes over all tasks from the start. A task is then
            only a stretch of those, as long as its own epochs would be.
    """

    needs = Needs(all_data=True)
    at_once: bool = static(default=False)

    def task_rows(self, task: Task, rows: np.ndarray) -> np.ndarray:
        """Take the rows of the tasks so far or, with `at_once`, of all tasks."""
        last = np.inf if self.at_once else task.number
        return np.flatnonzero((task.task_of_row >= 0) & (task.task_of_row <= last))

    def task_batches(self, task: Task, rows: np.ndarray) -> Batches:
        """Plan the usual epochs or, with `at_once`, this task's stretch of the passes."""
        if not self.at_once:
            return task.epochs_over(rows)
        size = np.bincount(task.task_of_row[task.task_of_row >= 0]) * task.stream.epochs
        start = size[: task.number].sum()
        count = size[task.number]
        total = len(rows)
        passes = [
            task.generator("choice", epoch).permutation(rows)
            for epoch in range(start // total, (start + count - 1) // total + 1)
        ]
        stretch = np.concatenate(passes)[start % total :][:count]
        return task._replace(epochs=1).epochs_over(stretch, shuffle=False)
