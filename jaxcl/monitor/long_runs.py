"""Score a run a block of evaluations at a time, so that the training process stays small.

The values are exactly those of `results.metrics`, which needs all the accuracies at once: 2 GB for
100,000 steps on 1,000 classes.
"""

import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np

from jaxcl.results import metrics
from jaxcl.storage.trace import Record

# Each metric's window, and the sign that makes a drop of what it looks for.
_WINDOWED = {"wf10": (10, 1), "wf100": (100, 1), "wp10": (10, -1), "wp100": (100, -1)}
_LONGEST_WINDOW = 100
_BLOCK_ACCURACIES = 2**20


def compute(head: Record, pieces: Iterable[Record]) -> dict[str, float]:
    """Compute the metrics of a finished run. `pieces` are its parts in order, and then `head`."""
    (model,) = head.models
    tasks = len(head.task_end)
    lowest = np.full((tasks, tasks), np.nan)  # Within each task, of each task.
    class_lowest = np.full((tasks, len(head.probe_size) // head.domains), np.nan)
    drops = np.zeros((len(_WINDOWED), tasks))
    recent = np.zeros((0, tasks))
    by_block = []
    for block in _blocks(pieces):
        task = block.task
        accuracy = block.task_accuracy(model)
        own = accuracy[np.arange(len(task)), task]
        by_block.append((block.step, own, np.nanmean(accuracy, axis=1)))
        present, starts = np.unique(task, return_index=True)
        for table, values in (lowest, accuracy), (class_lowest, block.class_accuracy(model)):
            table[present] = np.fmin(table[present], np.minimum.reduceat(values, starts))
        recent = np.vstack([recent[-_LONGEST_WINDOW:], accuracy])
        for i, column in enumerate(recent.T[: task[-1] + 1]):
            series = column[~np.isnan(column)]
            found = [metrics._largest_drop(sign * series, n) for n, sign in _WINDOWED.values()]
            drops[:, i] = np.maximum(drops[:, i], found)

    # Most metrics read only each task's lowest accuracies and the last ones.
    last = block.trace(model)
    minima = dataclasses.replace(
        last,
        step=np.arange(tasks + 1) + 1,
        task_end=np.append(np.arange(1, tasks), tasks + 1),
        task=np.append(np.arange(tasks), tasks - 1),
        accuracy=np.vstack([lowest, last.accuracy[-1]]),
        class_accuracy=np.vstack([class_lowest, last.class_accuracy[-1]]),
    )
    result = metrics.compute(minima) | dict(zip(_WINDOWED, drops.mean(1).tolist(), strict=True))
    step, own, average = map(np.concatenate, zip(*by_block, strict=True))
    span = np.diff(step, prepend=0)
    ends = np.searchsorted(step, head.task_end, "right")
    during = np.split(np.arange(len(step)), ends[:-1])
    result["plasticity"] = float(np.mean([np.average(own[n], weights=span[n]) for n in during]))
    result["aaa"] = float(np.average(average, weights=span))
    unmeasured = metrics.undefined(np.diff(ends, prepend=0), head.task_end)
    return result | dict.fromkeys(unmeasured, np.nan)


def _blocks(pieces: Iterable[Record]) -> Iterator[Record]:
    for piece in pieces:
        size = max(_BLOCK_ACCURACIES // (len(piece.probe_size) + len(piece.task_end)), 1)
        for first in range(0, len(piece.step), size):
            rows = slice(first, first + size)
            yield piece.replace(step=piece.step[rows], probe_correct=piece.probe_correct[rows])
