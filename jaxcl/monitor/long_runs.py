"""The metrics of a run that is read a piece at a time, so that the training process stays small.

They are those of `results.metrics`, up to rounding. Most depend only on the lowest accuracies
within each task and on the last ones, and are left to that module.
"""

import dataclasses
from collections.abc import Iterable

import numpy as np

from jaxcl.monitor.tasks import MODEL
from jaxcl.results import metrics
from jaxcl.storage.trace import Record, Trace

# Each metric's window, and the sign that makes a drop of what it looks for.
_WINDOWED = {"wf10": (10, 1), "wf100": (100, 1), "wp10": (10, -1), "wp100": (100, -1)}
_OVERLAP = max(window for window, _ in _WINDOWED.values()) - 1
_BLOCK_ACCURACIES = 2**20


def compute(head: Record, pieces: Iterable[Record]) -> dict[str, float]:
    """`pieces` are the run's parts in their order, and then `head`."""
    totals = _Totals(len(head.task_end), len(head.probe_size) // head.domains)
    rows = max(_BLOCK_ACCURACIES // (len(head.probe_size) + len(head.task_end)), 1)
    for piece in pieces:
        for block in (slice(first, first + rows) for first in range(0, len(piece.step), rows)):
            last = piece.replace(step=piece.step[block], probe_correct=piece.probe_correct[block])
            totals.add(last)
    values = metrics.compute(totals.minima(last.trace(MODEL))) | totals.over_steps()
    return values | dict.fromkeys(metrics.undefined(totals.evaluations, head.task_end), np.nan)


class _Totals:
    def __init__(self, tasks: int, classes: int):
        self._lowest = np.full((tasks, tasks), np.inf)  # Within each task, of each task.
        self._class_lowest = np.full((tasks, classes), np.inf)
        self._own_sum, self._own_steps = np.zeros(tasks), np.zeros(tasks)
        self._average_sum, self._step = 0.0, 0
        self.evaluations = np.zeros(tasks, int)
        self._drops = {name: np.zeros(tasks) for name in _WINDOWED}
        self._recent = np.zeros((0, tasks))

    def add(self, block: Record) -> None:
        accuracy, task, tasks = block.task_accuracy(MODEL), block.task, len(self._lowest)
        present, starts = np.unique(task, return_index=True)
        tables = (self._lowest, accuracy), (self._class_lowest, block.class_accuracy(MODEL))
        for lowest, values in tables:
            lowest[present] = np.minimum(lowest[present], np.minimum.reduceat(values, starts))

        span = np.diff(block.step, prepend=self._step)
        self._own_sum += np.bincount(task, span * accuracy[np.arange(len(task)), task], tasks)
        self._own_steps += np.bincount(task, span, tasks)
        self._average_sum += span @ np.nanmean(accuracy, axis=1)
        self._step = block.step[-1]
        self.evaluations += block.evaluations

        joined = np.concatenate([self._recent, accuracy])  # A window may reach into this block.
        self._recent = joined[-_OVERLAP:]
        for i in range(task[-1] + 1):
            series = joined[~np.isnan(joined[:, i]), i]
            for name, (window, sign) in _WINDOWED.items():
                drop = metrics._largest_drop(sign * series, window)
                self._drops[name][i] = max(self._drops[name][i], drop)

    def minima(self, last: Trace) -> Trace:
        """A trace with one evaluation for each task's lowest accuracies, and then the last one."""
        tasks = len(self._lowest)
        return dataclasses.replace(
            last,
            step=np.arange(tasks + 1) + 1,
            task_end=np.append(np.arange(1, tasks), tasks + 1),
            task=np.append(np.arange(tasks), tasks - 1),
            accuracy=np.vstack([self._lowest, last.accuracy[-1]]),
            class_accuracy=np.vstack([self._class_lowest, last.class_accuracy[-1]]),
        )

    def over_steps(self) -> dict[str, float]:
        return {
            "plasticity": float((self._own_sum / self._own_steps).mean()),
            "aaa": float(self._average_sum / self._step),
            **{name: float(each.mean()) for name, each in self._drops.items()},
        }
