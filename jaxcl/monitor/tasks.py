"""Pure changes to a monitored run's table of tasks, which grows as its loop announces them.

A task has ended once it has its line of `test_correct`. Until then, its `task_end` is provisional.
"""

import numpy as np

from jaxcl.errors import InputError
from jaxcl.storage.trace import Measure, Record
from jaxcl.utils import bounds


def empty(method: str, seed: int, probe_size: np.ndarray, domains: int) -> Record:
    cells = len(probe_size)
    return Record(
        method=method,
        seed=seed,
        models=("student",),
        task_end=np.zeros(0, np.int64),
        task_classes=np.zeros((0, cells), bool),
        probe_size=probe_size,
        test_size=np.zeros_like(probe_size),
        loss=np.zeros(0, np.float32),
        step=np.zeros(0, np.int64),
        probe_correct=np.zeros((0, 1, cells), np.min_scalar_type(probe_size.max(initial=0))),
        test_correct=np.zeros((0, 1, cells), np.int32),
        domains=domains,
    )


def empty_with_scores(method: str, seed: int, measure: Measure) -> Record:
    """Make the table of a run that has a metric. Its domains are not known yet."""
    name, lower_is_better, unit = measure
    record = empty(method, seed, np.zeros(0, int), 0).replace(probe_correct=np.zeros((0, 1, 0)))
    return record.replace(metric=name, lower_is_better=lower_is_better, unit=unit)


def is_open(record: Record) -> bool:
    """Tell whether there is a task that has not ended."""
    return len(record.test_correct) < len(record.task_end)


def started_cells(record: Record, tasks: int | None = None) -> np.ndarray:
    """Mark the [cells] of the first so many tasks, or of all."""
    return np.logical_or.reduce(record.task_classes[:tasks])


def latest_start(record: Record) -> int:
    """Count the updates before the latest task."""
    return int(record.task_end[-2]) if len(record.task_end) > 1 else 0


def started(record: Record, cells: np.ndarray, step: int) -> Record:
    """Start a task of these [cells] after `step` updates. An open one ends there."""
    bounds.check_tasks(len(record.task_end) + 1, len(cells))
    record = ended(record, step)
    return record.replace(
        task_end=np.append(record.task_end, step + 1),
        task_classes=np.vstack([record.task_classes, cells]),
    )


def at_step(record: Record, step: int) -> Record:
    """Let any open task last until `step`."""
    if not is_open(record):
        return record
    return record.replace(task_end=np.append(record.task_end[:-1], step))


def ended(record: Record, step: int) -> Record:
    """End any open task at `step`, untested."""
    if not is_open(record):
        return record
    skipped = np.full((1, len(record.models), len(record.probe_size)), -1, np.int32)
    return at_step(record, step).replace(test_correct=np.vstack([record.test_correct, skipped]))


def reopened(record: Record) -> Record:
    """Open the latest task again, and forget its test."""
    record = record.replace(test_correct=record.test_correct[: len(record.task_end) - 1])
    return record.replace(test_size=record.test_size * _tested_cells(record))


def tested(record: Record, step: int, size: np.ndarray, correct: np.ndarray) -> Record:
    """End the latest task at `step`, with a test of so many [cells] rows and hits."""
    record = at_step(reopened(record), step)
    size = size * started_cells(record)
    by_task = record.task_classes @ size
    if not by_task.all():
        raise InputError(
            f"test_labels has no row of task {by_task.argmin()}. Give the test set of all the "
            "tasks so far."
        )
    before = _tested_cells(record)
    if not np.array_equal(size[before], record.test_size[before]):
        raise InputError(
            "test_labels has other numbers of rows of the earlier classes than it had before. "
            "Their test set must stay the same, or its accuracies would not compare."
        )
    line = correct.astype(np.int32)[None, None]
    return record.replace(test_size=size, test_correct=np.vstack([record.test_correct, line]))


def rewound(record: Record, step: int) -> Record:
    """Go back to `step` updates, from 1. A task that the loop ended then stays ended."""
    count = int(np.searchsorted(record.task_end, step)) + 1
    kept = record.replace(
        status="unfinished",
        ended_by_close=False,
        task_end=record.task_end[:count],
        task_classes=record.task_classes[:count],
        test_correct=record.test_correct[:count],
    )
    if kept.task_end[-1] != step or (record.ended_by_close and count == len(record.task_end)):
        return at_step(reopened(kept), step)
    return kept.replace(test_size=kept.test_size * _tested_cells(kept))


def _tested_cells(record: Record) -> np.ndarray:
    """Mark the [cells] that had started by the latest test."""
    tests = np.flatnonzero((record.test_correct >= 0).any((1, 2)))
    return started_cells(record, tests.max(initial=-1) + 1)
