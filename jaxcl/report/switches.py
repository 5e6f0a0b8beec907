"""Measure the stability gap: the dip in the old tasks' accuracy when a new task starts."""

import itertools
from typing import NamedTuple

import numpy as np

from jaxcl.storage.trace import Record

RECOVERED = 0.9  # The share of a dip's depth that is to be made up.
BEFORE = 10  # Steps of a close-up, up to the switch.


class Switches(NamedTuple):
    """Of one run. Row k is the switch into task k + 1, and is about the mean of tasks 0 to k."""

    depth: np.ndarray  # From just before the switch to the lowest within the new task; at least 0.
    lasting: np.ndarray  # The same to the new task's end, which may be negative.
    recovery: np.ndarray  # Steps from the switch until the dip is made up, else NaN, as for no dip.
    close_up: list[np.ndarray]  # At each step from 1 - BEFORE to the new task's end.
    first: np.ndarray  # Steps from the switch to the first evaluation.


def measure(record: Record, accuracy: np.ndarray) -> Switches:
    """Measure the switch into each finished task. `accuracy` is [evaluations, tasks]."""
    step, rows, close_up = record.step, [], []
    # A monitored run may have ended after its last evaluation.
    reached = len(record.loss) if record.status == "done" else step.max(initial=0)
    ends = record.task_end[record.task_end <= reached]
    for old, (start, end) in enumerate(itertools.pairwise(ends), 1):
        earliest, switch, last = np.searchsorted(step, [start + 1 - BEFORE, start, end], "right")
        near = slice(max(earliest - 1, 0), last)
        since, means = step[near] - start, accuracy[near, :old].mean(1)
        close_up.append(np.interp(np.arange(1 - BEFORE, end - start + 1), since, means, np.nan))
        since, means = (a[switch - 1 - near.start :] for a in (since, means))
        fall = (means[0] - means).round(12)
        lowest = fall.argmax()
        back = lowest + np.flatnonzero(fall[lowest:] <= (1 - RECOVERED) * fall[lowest] + 1e-9)
        recovery = since[back[0]] if lowest and len(back) else np.nan
        rows.append((fall[lowest], fall[-1], recovery, since[1]))
    depth, lasting, recovery, first = np.reshape(rows, (-1, 4)).T + 0.0  # No negative zeros.
    return Switches(depth, lasting, recovery, close_up, first)
