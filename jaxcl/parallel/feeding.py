"""What the programs are fed: row numbers for each run, and a table of examples for each device.

The table is all of the data, or is streamed from the host as its rows are needed. A program
computes the same either way. Each example is flattened, since a TPU would pad an image's short
last axes.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Literal, get_args

import jax
import numpy as np

from jaxcl.data import inputs
from jaxcl.engine.batch_plan import last_pass, positions
from jaxcl.evaluation.accuracy import block_size
from jaxcl.evaluation.diagnostics import EndedTask
from jaxcl.parallel.compiled import Examples, RowNumbers
from jaxcl.parallel.sharding import Layout
from jaxcl.prepare.experiment import Experiment
from jaxcl.streams.cells import Cells
from jaxcl.streams.stream import Batches, in_blocks

SplitName = Literal["train", "test"]

LONGEST_CHUNK = 256
_SCORED_PIXELS = 100 * 32 * 32  # A probe fills its blocks, so they can be large.


class BatchIndices:
    """The rows that one run trains on at any step, and those that it is scored on.

    Every table has the same shape whatever the seed and the task, so nothing recompiles.
    """

    def __init__(self, experiment: Experiment, seed: int, has_teacher_table: bool = False):
        self.plan = experiment.batch_plan(seed)
        self.stream = self.plan.stream
        self.probe_rows = experiment.probe_rows(self.plan)
        self.steps = int(self.plan.task_end[-1])
        self._spec = experiment.spec
        self._has_teacher_table = has_teacher_table
        self._latest: dict[int, Batches] = {}

    def task(self, step: int) -> int:
        """Find the task of the update that follows `step` earlier ones."""
        return int(np.searchsorted(self.plan.task_end, step + 1))

    def end(self, step: int) -> int:
        """Find the number of the last update of `task(step)`."""
        return int(self.plan.task_end[self.task(step)])

    def batches(self, steps: np.ndarray) -> RowNumbers:
        """Look up the `[steps, batch]` rows of updates that all lie in one task, counted from 0."""
        task = self.task(steps[0])
        if task not in self._latest:
            self._latest = {task: self.plan.batches(task)}
        batches = self._latest[task]
        in_task = steps - (self.end(steps[0]) - len(batches.valid))
        slot = None if batches.slot is None else batches.slot[in_task]
        position = positions(self._spec, in_task, len(batches.valid))
        rows = RowNumbers(batches.index[in_task], batches.valid[in_task], np.True_, slot, position)
        if not self._has_teacher_table:
            return rows
        place = self._spec.stored_rows + np.searchsorted(self.stream.rows(task), rows.index)
        return rows.replace(table_row=place.astype(np.int32))

    def last_pass(self, steps: np.ndarray) -> np.ndarray:
        return last_pass(self._spec, self.stream.settings.epochs, steps)

    def tabulated(self, task: int) -> RowNumbers:
        """List the `[blocks, block]` rows of the teacher's table: the memory, and then the task."""
        index, valid = self.plan.offered(task)
        slots = self._spec.stored_rows
        slot = np.pad(np.arange(slots), (0, len(index)), constant_values=-1)
        index = np.pad(index, (slots, 0), "edge")
        valid = np.pad(valid, (slots, 0), constant_values=True)
        block = block_size(self._spec.network, len(index))
        index, valid, slot = (in_blocks(each, block) for each in (index, valid, slot))
        return RowNumbers(index, valid > 0, np.True_, slot)

    def task_rows(self, task: int) -> RowNumbers:
        return RowNumbers(*self.plan.offered(task), np.True_)

    def probe(self) -> RowNumbers:
        return self._in_blocks(self.stream.probe)

    def test(self) -> RowNumbers:
        return self._in_blocks(self.stream.test())

    def test_count(self, task: int) -> int:
        """Count the rows of `test` that belong to the tasks so far. They come first."""
        return int(self.stream.started[task] @ self.stream.test_size)

    def focus(self, task: int) -> EndedTask:
        cells = self.stream.task_cells[task]
        current = cells.reshape(-1, self._spec.network.classes).any(0)
        started = self.stream.started[task].reshape(-1, len(current)).any(0)
        return EndedTask(cells, np.stack([started & ~current, current]))

    def _in_blocks(self, rows: np.ndarray) -> RowNumbers:
        # An accelerator gains more from few passes than it loses on the tasks still to come.
        by_task = jax.default_backend() == "cpu" and not self.stream.division.recurring
        parts = self.stream.tasks if by_task else 1
        block = block_size(self._spec.network, math.ceil(len(rows) / parts), _SCORED_PIXELS)
        return RowNumbers(in_blocks(rows, block), None, np.True_)


@dataclasses.dataclass(frozen=True)
class DeviceData:
    """A stream's examples, as the devices of a layout get them."""

    cells: Cells
    layout: Layout
    piece_bytes: int | None = None  # Streamed to a device at a time. None puts all data there.

    @property
    def streamed(self) -> bool:
        return self.piece_bytes is not None

    def lines(self, rows: int, most: int = LONGEST_CHUNK) -> int:
        """Count the batches of `rows` examples that a run is given at a time, up to `most`."""
        if self.piece_bytes is None:
            return most
        line = self.layout.per_device * rows * inputs.row_bytes(self.cells.dataset.train.x)
        return max(1, min(most, self.piece_bytes // line))

    def table_rows(self, split: SplitName, shape: tuple[int, ...]) -> int:
        """Count the rows of the table that `place` gives a device, for a run's index of `shape`."""
        rows = len(getattr(self.cells, split))
        return min(rows, self.layout.per_device * math.prod(shape)) if self.streamed else rows

    def place(self, split: SplitName, rows: RowNumbers) -> tuple[Examples, RowNumbers]:
        """Put the examples `rows[width, ...]` on the devices, and renumber them to their tables."""
        if not self.streamed:
            return self._whole[split], rows
        x, y = self._split(split)
        length = self.table_rows(split, rows.index.shape[1:])
        tables = []
        places = []
        for share in np.split(rows.index, len(self.layout.devices)):
            wanted, place = np.unique(share, return_inverse=True)  # Read each once, in file order.
            table = _aligned_zeros((length, *x.shape[1:]), x.dtype)
            inputs.fill(table, inputs.select(x, wanted))
            tables.append((table.reshape(length, -1), np.resize(y[wanted], length)))
            places.append(place.reshape(share.shape))
        return self.layout.deal(tables), rows.replace(index=np.concatenate(places).astype(np.int32))

    def pieces(self, split: SplitName, rows: RowNumbers) -> Iterator[tuple[Examples, RowNumbers]]:
        """Put `rows[width, blocks, block]` on the devices in pieces of one shape, which fit."""
        _, blocks, block = rows.index.shape
        lines = self.lines(block, blocks)
        for first in range(0, blocks, lines):
            line = np.arange(first, first + lines)
            piece = rows.at(np.minimum(line, blocks - 1))
            if piece.valid is not None:
                piece = piece.replace(valid=piece.valid & (line < blocks)[:, None])
            yield self.layout.put(self.place(split, piece))

    @functools.cached_property
    def numbers(self) -> Examples:
        """Place the training set with each example's index instead of its input."""
        table = np.arange(len(self.cells.train), dtype=np.int32), self.cells.train
        return self.layout.deal([table] * len(self.layout.devices))

    @functools.cached_property
    def _whole(self) -> dict[str, Examples]:
        tables = {}
        for split in get_args(SplitName):
            x, y = self._split(split)
            flat = np.asarray(x).reshape(len(x), -1)
            tables[split] = self.layout.deal([(flat, y)] * len(self.layout.devices))
        return tables

    def _split(self, split: SplitName) -> tuple[inputs.Inputs, np.ndarray]:
        return getattr(self.cells.dataset, split).x, getattr(self.cells, split)


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Allocate on a 64-byte boundary, from which JAX takes an array to the CPU without a copy."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)
