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

    def __init__(self, device_data: DeviceData):
        self._device_data = device_data
        self._tasks: dict[int, int] = {}  # Which task each run's table is of.
        self._tables: dict[int, Output] = {}
        self._on_devices: Output | None = None

    def at(
        self, step: int, by_run: Mapping[int, BatchIndices], runs: Run, states: State
    ) -> Output | None:
        """[runs, rows] For the update after `step` of the runs that have `by_run`."""
        tasks = {i: indices.task(step) for i, indices in by_run.items()}
        if new := {i: by_run[i].tabulated(t) for i, t in tasks.items() if self._tasks.get(i) != t}:
            self._tasks, self._tables = tasks, self._tables | self._made(new, runs, states)
            filler = self._tables[min(new)]  # For runs that are no longer live.
            tables = [self._tables.get(i, filler) for i in range(max(self._tables) + 1)]
            self._on_devices = self._device_data.layout.stack(tables)
        return self._on_devices

    def _made(self, wanted: Mapping[int, Rows], runs: Run, states: State) -> dict[int, Output]:
        layout, count, outputs = self._device_data.layout, max(wanted) + 1, []
        idle = wanted[min(wanted)].replace(live=np.False_)
        by_run = [pieces(self._device_data, wanted.get(i, idle)) for i in range(count)]
        for piece, *others in zip(*by_run, strict=True):
            rows = layout.arrange([piece, *others], piece.replace(live=np.False_))
            data, index = self._device_data.place("train", rows.index)
            output = compiled.teach(
                layout, runs, states, data, layout.put(rows.replace(index=index))
            )
            outputs.append(layout.unstack(output, count))

        def table(run: int, *parts: np.ndarray) -> np.ndarray:
            return np.concatenate([a[run].reshape(-1, a.shape[-1]) for a in parts])[
                : idle.index.size
            ]

        return {i: jax.tree.map(functools.partial(table, i), *outputs) for i in wanted}


def pieces(device_data: DeviceData, rows: Rows) -> list[Rows]:
    """One run's `rows[blocks, block]` in pieces of one shape, each of which fits a device."""
    blocks, block = rows.index.shape
    lines = device_data.lines(block, blocks)

    def piece(line: np.ndarray) -> Rows:
        kept, real = np.minimum(line, blocks - 1), (line < blocks)[:, None]
        return Rows(rows.index[kept], rows.valid[kept] & real, rows.live, rows.slot[kept])

    return [piece(np.arange(first, first + lines)) for first in range(0, blocks, lines)]
