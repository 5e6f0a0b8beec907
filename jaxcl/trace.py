"""What a run records: counts as they are stored, and accuracies as users read them."""

import dataclasses
from typing import Any, Self

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """One model of one run, over time. Accuracies are fractions, and NaN before a task starts."""

    step: np.ndarray  # [evaluations] Updates made so far.
    task: np.ndarray  # [evaluations] The task that the latest update belonged to, from 0.
    accuracy: np.ndarray  # [evaluations, tasks] On the probe.
    class_accuracy: np.ndarray  # [evaluations, classes]
    loss: np.ndarray  # [steps]
    test_accuracy: np.ndarray  # [finished tasks, tasks] On the test set, at each task's end.
    test_class_accuracy: np.ndarray  # [finished tasks, classes]
    task_end: np.ndarray  # [tasks] The number of each task's last update.


@dataclasses.dataclass(frozen=True, eq=False)
class Record:
    """One run. The fields are the arrays of its trace file, which needs no config to be read."""

    method: str
    seed: int
    models: tuple[str, ...]
    task_end: np.ndarray  # [tasks]
    task_classes: np.ndarray  # [tasks, classes]
    probe_size: np.ndarray  # [classes]
    test_size: np.ndarray  # [classes]
    loss: np.ndarray  # [steps]
    step: np.ndarray  # [evaluations]
    probe_correct: np.ndarray  # [evaluations, models, classes]
    test_correct: np.ndarray  # [finished tasks, models, classes]
    status: str = "unfinished"  # Or "done" or "diverged".
    checkpoint: str = ""  # Its folder under checkpoints/<method>/, and the run's row in it.
    checkpoint_row: int = 0

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def trace(self, model: str) -> Trace:
        which, task = self.models.index(model), np.searchsorted(self.task_end, self.step)
        finished = np.arange(len(self.test_correct))
        probe = self._accuracies(self.probe_correct[:, which], self.probe_size, task)
        test = self._accuracies(self.test_correct[:, which], self.test_size, finished)
        step, loss, task_end = self.step.copy(), self.loss.copy(), self.task_end.copy()
        return Trace(step, task, *probe, loss, *test, task_end)

    def _accuracies(
        self, correct: np.ndarray, size: np.ndarray, task: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """By task and by class, given the current task of each line of counts."""
        by_task = (correct @ self.task_classes.T) / (self.task_classes @ size)
        task_started = np.arange(len(self.task_end)) <= task[:, None]
        class_started = self.task_classes.argmax(0) <= task[:, None]
        return np.where(task_started, by_task, np.nan), np.where(
            class_started, correct / size, np.nan
        )
