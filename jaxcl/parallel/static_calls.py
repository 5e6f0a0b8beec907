"""A chunk as a row of calls whose loops have static trip counts, for a device that `stalls`.

The host knows the schedule, so it can queue every step and evaluation without hearing from the
device. Each shape of call compiles, and so there are few.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from jaxcl.parallel.compiled import Log, Trips

_AT_ONCE = 8  # Steps of a network so light that the host's calls would hold it up.
_SHARES = 4  # The probe is evaluated up to a whole number of these.


class StaticCalls:
    """Cuts chunks into calls, for a probe of `[blocks, block]` rows."""

    def __init__(self, probe_shape: tuple[int, ...], spatial: bool):
        self._blocks, self._block = probe_shape
        self._is_light = not spatial and self._blocks <= _SHARES

    def largest(self) -> list[Trips]:
        """List the calls that need the most memory."""
        return [Trips(1, True, 0), Trips(1, False, self._blocks)]

    def cut(self, probe_rows: np.ndarray) -> Iterator[tuple[int, Trips]]:
        """Yield each call's first line and its trips, given the probe's rows after each step."""
        line = 0
        while line < len(probe_rows):
            due = probe_rows[line : line + _AT_ONCE] > 0
            if self._is_light and len(due) == _AT_ONCE and due.all() == due.any():
                yield line, Trips(_AT_ONCE, True, self._blocks if due[0] else 0)
                line += _AT_ONCE
                continue
            yield line, Trips(1, True, 0)
            if due[0]:
                yield line, Trips(1, False, self._blocks_for(probe_rows[line]))
            line += 1

    def _blocks_for(self, rows: int) -> int:
        share = self._blocks if self._is_light else math.ceil(self._blocks / _SHARES)
        return min(self._blocks, share * math.ceil(rows / (share * self._block)))


def joined(calls: Sequence[tuple[int, Trips]], logs: Sequence[Log]) -> Log:
    """Join the calls' logs, each `[runs, lines, ...]` in NumPy, into that of the whole chunk."""
    steps = [log for (_, trips), log in zip(calls, logs, strict=True) if trips.trains]
    correct = np.concatenate([log.correct for log in steps], axis=1)
    for (line, trips), log in zip(calls, logs, strict=True):
        if not trips.trains:
            correct[:, line] = log.correct[:, 0]
    scalars = {name: np.hstack([log.scalars[name] for log in steps]) for name in steps[0].scalars}
    return Log(np.hstack([log.loss for log in steps]), correct, steps[-1].finite, scalars)
