"""Values over time: of one run, as a band over seeds, and thinned for display."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxcl.storage.trace import Record


class Band(NamedTuple):
    """A mean and deviation over seeds. Time is in tasks: task i lasts from i to i + 1."""

    time: np.ndarray  # [points]
    mean: np.ndarray  # [points, ...]
    deviation: np.ndarray  # [points, ...] 0 for one seed.

    def column(self, i: int) -> "Band":
        return Band(self.time, self.mean[:, i], self.deviation[:, i])

    def at(self, points: np.ndarray) -> "Band":
        return Band(*(a[points] for a in self))


def in_tasks(step: np.ndarray, task_end: np.ndarray) -> np.ndarray:
    return np.interp(step, [0, *task_end], np.arange(len(task_end) + 1))


def in_steps(time: np.ndarray, task_end: np.ndarray) -> np.ndarray:
    return np.interp(time, np.arange(len(task_end) + 1), [0, *task_end])


def band(
    records: Sequence[Record],
    values: Callable[[Record], np.ndarray],
    steps: Callable[[Record], np.ndarray] = lambda record: record.step,
) -> Band:
    """Average `values` over the seeds.

    The seeds' tasks may differ in length. Each task is then stretched to the longest, so that the
    switches coincide and no seed loses a point.
    """
    times = [in_tasks(steps(record), record.task_end) for record in records]
    time = _finest(times, end=min(run_time[-1] if len(run_time) else 0 for run_time in times))
    total = squares = np.zeros(())
    for record, run_time in zip(records, times, strict=True):
        value = np.asarray(values(record), np.float64)
        if not np.array_equal(run_time, time):
            value = value[np.searchsorted(run_time, time - 1e-9)]
        with np.errstate(invalid="ignore", over="ignore"):  # A diverged run's last loss.
            total, squares = total + value, squares + value * value
    n = len(records)
    with np.errstate(invalid="ignore"):
        variance = np.maximum(squares - total * total / n, 0) / max(n - 1, 1)
    return Band(time, np.asarray(total / n, np.float32), np.sqrt(variance).astype(np.float32))


def _finest(times: Sequence[np.ndarray], end: float) -> np.ndarray:
    """In each task, the points of the run that has most."""
    cuts = np.arange(1, np.ceil(end))
    by_task = zip(*(np.split(t, np.searchsorted(t, cuts, "right")) for t in times), strict=True)
    time = np.concatenate([max(by_run, key=len) for by_run in by_task])
    return time[time <= end]


def worst_case(accuracy: np.ndarray, task: np.ndarray) -> np.ndarray:
    """[evaluations] WC-ACC: the mean of the present task's accuracy and each past one's lowest."""
    total = accuracy[np.arange(len(task)), task]
    for i, start in enumerate(np.searchsorted(task, np.arange(task.max(initial=0)), "right")):
        total[start:] += np.minimum.accumulate(accuracy[start:, i])
    return total / (task + 1)


def mean_so_far(accuracy: np.ndarray) -> np.ndarray:
    """[evaluations] The mean of the columns that have started, and NaN before any has."""
    count = np.count_nonzero(accuracy == accuracy, axis=1)
    return np.nansum(accuracy, axis=1) / np.where(count, count, np.nan)


def thin(curve: Band, points: int) -> Band:
    """Keep about so many points, among them the lowest and the highest of each stretch."""
    if len(curve.time) <= points:
        return curve
    width = -(-len(curve.time) * 3 // points)
    kept = [np.flatnonzero(curve.mean == curve.mean)[:1], np.array([len(curve.time) - 1])]
    for values in curve.mean, -curve.mean, curve.mean - curve.deviation:
        filled = np.nan_to_num(values, nan=np.inf)
        padded = np.pad(filled, (0, -len(values) % width), constant_values=np.inf)
        stretches = padded.reshape(-1, width)
        kept.append(stretches.argmin(1) + width * np.arange(len(stretches)))
    return curve.at(np.unique(np.concatenate(kept)))


def by_task(curve: Band, extreme: np.ufunc) -> tuple[Band, np.ndarray]:
    """One point for each task: its mean, and its `extreme`, such as `np.fmin`."""
    curve = curve.at(np.flatnonzero(np.isfinite(curve.mean)))
    _, starts, counts = np.unique(np.ceil(curve.time), return_index=True, return_counts=True)
    means = (np.add.reduceat(values.astype(float), starts) / counts for values in curve)
    return Band(*means), extreme.reduceat(curve.mean, starts)


def pool_minima(curve: Band, edges: np.ndarray) -> np.ndarray:
    """[len(edges) - 1, columns] The lowest mean between each two edges in time, else the next."""
    ends = np.searchsorted(curve.time, edges + 1e-9)
    padded = np.concatenate([curve.mean, np.full((1, curve.mean.shape[1]), np.nan, np.float32)])
    return np.fmin.reduceat(padded, ends, axis=0)[:-1]
