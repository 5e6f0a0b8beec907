"""The outputs of a teacher that stays fixed through a task, computed once for each row.

They follow from the state, so no checkpoint has them: a resumed run makes them again.
"""

import functools
from collections.abc import Mapping

import jax
import numpy as np

from jaxcl.core.state import Output, State
from jaxcl.engine.spec import Run
from jaxcl.parallel import compiled
from jaxcl.parallel.batch_indices import BatchIndices
from jaxcl.parallel.compiled import Rows
from jaxcl.parallel.device_data import DeviceData


class TeacherTables:
    """The tables of a wave's runs."""

    def __init__(self, feed: DeviceData):
        self._feed = feed
        self._tasks: dict[int, int] = {}  # Which task each run's table is of.
        self._tables: dict[int, Output] = {}
        self._on_devices: Output | None = None

    def at(
        self, step: int, cursors: Mapping[int, BatchIndices], runs: Run, states: State
    ) -> Output | None:
        """[runs, rows] For the update after `step` of the runs that have `cursors`."""
        tasks = {i: cursor.task(step) for i, cursor in cursors.items()}
        if new := {i: cursors[i].tabulated(t) for i, t in tasks.items() if self._tasks.get(i) != t}:
            self._tasks, self._tables = tasks, self._tables | self._made(new, runs, states)
            filler = self._tables[min(new)]  # For runs that are no longer live.
            tables = [self._tables.get(i, filler) for i in range(max(self._tables) + 1)]
            self._on_devices = self._feed.layout.stack(tables)
        return self._on_devices

    def _made(self, wanted: Mapping[int, Rows], runs: Run, states: State) -> dict[int, Output]:
        layout, count, outputs = self._feed.layout, max(wanted) + 1, []
        idle = wanted[min(wanted)].replace(live=np.False_)
        own = [pieces(self._feed, wanted.get(i, idle)) for i in range(count)]
        for piece, *others in zip(*own, strict=True):
            rows = layout.arrange([piece, *others], piece.replace(live=np.False_))
            data, index = self._feed.place("train", rows.index)
            output = compiled.teach(
                layout, runs, states, data, layout.put(rows.replace(index=index))
            )
            outputs.append(layout.unstack(output, count))

        def table(run: int, *parts: np.ndarray) -> np.ndarray:
            return np.concatenate([a[run].reshape(-1, a.shape[-1]) for a in parts])[
                : idle.index.size
            ]

        return {i: jax.tree.map(functools.partial(table, i), *outputs) for i in wanted}


def pieces(feed: DeviceData, rows: Rows) -> list[Rows]:
    """One run's `rows[blocks, block]` in pieces of one shape, each of which fits a device."""
    blocks, block = rows.index.shape
    lines = feed.lines(block, blocks)

    def piece(line: np.ndarray) -> Rows:
        own, real = np.minimum(line, blocks - 1), (line < blocks)[:, None]
        return Rows(rows.index[own], rows.valid[own] & real, rows.live, rows.slot[own])

    return [piece(np.arange(first, first + lines)) for first in range(0, blocks, lines)]
