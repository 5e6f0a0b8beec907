"""Values over time: of one run, around its task switches, over seeds, and thinned for display."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxcl.results import dips
from jaxcl.storage.trace import Record

BEFORE = 10  # Steps of a close-up, up to the switch.


class Band(NamedTuple):
    """A mean and deviation over seeds. Time is in tasks: task i lasts from i to i + 1."""

    time: np.ndarray  # [points]
    mean: np.ndarray  # [points, ...]
    deviation: np.ndarray  # [points, ...] 0 for one seed.

    def column(self, i: int | slice) -> "Band":
        return Band(self.time, self.mean[:, i], self.deviation[:, i])

    def at(self, points: np.ndarray) -> "Band":
        return Band(*(a[points] for a in self))

    def scaled(self, factor: float) -> "Band":
        return Band(self.time, factor * self.mean, factor * self.deviation)


class Switches(NamedTuple):
    """One run's dips. Entry k is the switch into task k + 1, in the mean accuracy of 0 to k."""

    depth: np.ndarray  # From just before the switch to the lowest within the new task; at least 0.
    lasting: np.ndarray  # The same to the new task's end, which may be negative.
    recovery: np.ndarray  # Steps from the switch until the dip is made up, else NaN, as for no dip.
    close_up: list[np.ndarray]  # At each step from 1 - BEFORE to the new task's end.
    first: np.ndarray  # Steps from the switch to the first evaluation.


def measure_switches(record: Record, accuracy: np.ndarray) -> Switches:
    """Measure the stability gap in each finished task, from `[evaluations, tasks]` accuracies."""
    step = record.step
    # A monitored run may have ended after its last evaluation.
    reached = len(record.loss) if record.status == "done" else step.max(initial=0)
    ends = record.task_end[record.task_end <= reached]
    rows = []
    close_up = []
    for old, (start, end) in enumerate(itertools.pairwise(ends), 1):
        earliest, switch, last = np.searchsorted(step, [start + 1 - BEFORE, start, end], "right")
        near = slice(max(earliest - 1, 0), last)
        since = step[near] - start
        means = accuracy[near, :old].mean(1)
        close_up.append(np.interp(np.arange(1 - BEFORE, end - start + 1), since, means, np.nan))
        since, means = (a[switch - 1 - near.start :] for a in (since, means))
        dip = dips.dip((means[0] - means).round(12), since)
        rows.append((dip.depth, dip.lasting, dip.recovery, since[1]))
    depth, lasting, recovery, first = np.reshape(rows, (-1, 4)).T + 0.0  # No negative zeros.
    return Switches(depth, lasting, recovery, close_up, first)


def in_tasks(step: np.ndarray, task_end: np.ndarray) -> np.ndarray:
    return np.interp(step, [0, *task_end], np.arange(len(task_end) + 1))


def band(
    records: Sequence[Record], values: Callable[[Record], np.ndarray], every_step: bool = False
) -> Band:
    """Average `values` over the seeds: `[evaluations, ...]`, or with `every_step`, `[steps]`.

    The seeds' tasks may differ in length. Each task is then stretched to the longest, so that the
    switches coincide and no seed loses a point.
    """
    steps = [np.arange(len(r.loss)) + 1 if every_step else r.step for r in records]
    times = list(map(in_tasks, steps, [record.task_end for record in records]))
    end = min(run_time[-1] if len(run_time) else 0 for run_time in times)
    cuts = np.arange(1, np.ceil(end))
    by_task = zip(*(np.split(t, np.searchsorted(t, cuts, "right")) for t in times), strict=True)
    time = np.concatenate([max(by_run, key=len) for by_run in by_task])
    time = time[time <= end]
    total = squares = np.zeros(())  # Sums, so that one run at a time is in memory.
    with np.errstate(invalid="ignore", over="ignore"):  # A diverged run's last loss.
        for record, run_time in zip(records, times, strict=True):
            value = np.asarray(values(record), np.float64)
            if not np.array_equal(run_time, time):
                value = value[np.searchsorted(run_time, time - 1e-9)]
            total = total + value
            squares = squares + value * value
        n = len(records)
        variance = np.maximum(squares - total * total / n, 0) / max(n - 1, 1)
    return Band(time, np.asarray(total / n, np.float32), np.sqrt(variance).astype(np.float32))


def worst_case(accuracy: np.ndarray, task: np.ndarray) -> np.ndarray:
    """Compute WC-ACC at each evaluation: the mean of the present task and each past one's low."""
    total = accuracy[np.arange(len(task)), task]
    for i, start in enumerate(np.searchsorted(task, np.arange(task.max(initial=0)), "right")):
        total[start:] += np.minimum.accumulate(accuracy[start:, i])
    return total / (task + 1)


def mean_so_far(accuracy: np.ndarray) -> np.ndarray:
    """Average `[evaluations, columns]` over the columns that have started, or give NaN for none."""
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
    """Reduce each task to one point: its mean, and its `extreme`, such as `np.fmin`."""
    curve = curve.at(np.flatnonzero(np.isfinite(curve.mean)))
    _, starts, counts = np.unique(np.ceil(curve.time), return_index=True, return_counts=True)
    means = (np.add.reduceat(values.astype(float), starts) / counts for values in curve)
    return Band(*means), extreme.reduceat(curve.mean, starts)


def pool_minima(curve: Band, edges: np.ndarray) -> np.ndarray:
    """Take the lowest mean between each two edges in time, else the next: `[bins, columns]`."""
    ends = np.searchsorted(curve.time, edges + 1e-9)
    padded = np.concatenate([curve.mean, np.full((1, curve.mean.shape[1]), np.nan, np.float32)])
    return np.fmin.reduceat(padded, ends, axis=0)[:-1]
