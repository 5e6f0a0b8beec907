"""What happens to the old tasks when a new one starts."""

import itertools
from typing import NamedTuple

import numpy as np

from jaxcl.trace import Record

RECOVERED = 0.9  # The share of a dip's depth that is to be made up.
BEFORE = 10  # Steps of a close-up, up to the switch.


class Switches(NamedTuple):
    """Of one run. Row k is the switch into task k + 1, and is about the mean of tasks 0 to k."""

    depth: np.ndarray  # From just before the switch to the lowest within the new task; at least 0.
    lasting: np.ndarray  # The same to the new task's end, which may be negative.
    recovery: np.ndarray  # Steps from the switch until the dip is made up. NaN if it is not.
    close_up: list[np.ndarray]  # At each step from 1 - BEFORE to the new task's end.


def of(record: Record, accuracy: np.ndarray) -> Switches:
    """For the tasks that the run has finished. `accuracy` is [evaluations, tasks]."""
    step, rows, close_up = record.step, [], []
    ends = record.task_end[record.task_end <= step.max(initial=0)]
    for old, (start, end) in enumerate(itertools.pairwise(ends), 1):
        # Between evaluations, the latest stands.
        latest = np.searchsorted(step, np.arange(start + 1 - BEFORE, end + 1), "right") - 1
        means = accuracy[max(latest[0], 0) : latest[-1] + 1, :old].mean(1)
        curve = np.where(latest < 0, np.nan, means[np.maximum(latest - max(latest[0], 0), 0)])
        change = curve[BEFORE - 1 :] - curve[BEFORE - 1]
        lowest = change.argmin()
        back = np.flatnonzero(change[lowest:] >= (1 - RECOVERED) * change[lowest] - 1e-9)
        rows.append((-change[lowest], -change[-1], lowest + back[0] if len(back) else np.nan))
        close_up.append(curve)
    depth, lasting, recovery = np.reshape(rows, (-1, 3)).T + 0.0  # No negative zeros.
    return Switches(depth, lasting, recovery, close_up)
