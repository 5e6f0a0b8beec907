"""Put examples on the devices: all at once, or streamed from the host as they are needed.

Either way a program gets a table of examples for each device and indices into it, so it computes
the same. Each example is flattened, since a TPU would pad an image's short last axes.
"""

import dataclasses
import functools
import math
from typing import Literal

import numpy as np

from jaxcl.data import inputs
from jaxcl.parallel.compiled import Examples
from jaxcl.parallel.sharding import Layout
from jaxcl.streams.cells import Cells

Which = Literal["train", "test"]

LONGEST_CHUNK = 256


@dataclasses.dataclass(frozen=True)
class DeviceData:
    cells: Cells
    layout: Layout
    piece_bytes: int | None = None  # Streamed to a device at a time. None puts all data there.

    @property
    def streamed(self) -> bool:
        return self.piece_bytes is not None

    def lines(self, rows: int, most: int) -> int:
        """How many batches of `rows` examples a run is given at a time, up to `most`."""
        if self.piece_bytes is None:
            return most
        line = self.layout.per_device * rows * inputs.row_bytes(self.cells.dataset.train.x)
        return max(1, min(most, self.piece_bytes // line))

    def table_rows(self, which: Which, shape: tuple[int, ...]) -> int:
        """The length of the table that `place` gives a device, for a run's index of this shape."""
        rows = len(getattr(self.cells, which))
        return min(rows, self.layout.per_device * math.prod(shape)) if self.streamed else rows

    def place(self, which: Which, index: np.ndarray) -> tuple[Examples, np.ndarray]:
        """Put the examples `index[width, ...]` on the devices. Returns tables, and indices."""
        if not self.streamed:
            return self._whole[which], index
        x, y = self._split(which)
        length, tables, places = self.table_rows(which, index.shape[1:]), [], []
        for share in np.split(index, len(self.layout.devices)):
            rows, place = np.unique(share, return_inverse=True)  # Read each once, in file order.
            table = _aligned_zeros((length, *x.shape[1:]), x.dtype)
            inputs.fill(table, inputs.select(x, rows))
            tables.append((table.reshape(length, -1), np.resize(y[rows], length)))
            places.append(place.reshape(share.shape))
        return self.layout.deal(tables), np.concatenate(places).astype(np.int32)

    @functools.cached_property
    def numbers(self) -> Examples:
        """The training set, with each example's index in place of its input."""
        table = np.arange(len(self.cells.train), dtype=np.int32), self.cells.train
        return self.layout.deal([table] * len(self.layout.devices))

    @functools.cached_property
    def _whole(self) -> dict[str, Examples]:
        splits = {"train": self._split("train"), "test": self._split("test")}
        copies = len(self.layout.devices)
        return {
            name: self.layout.deal([(np.asarray(x).reshape(len(x), -1), y)] * copies)
            for name, (x, y) in splits.items()
        }

    def _split(self, which: Which) -> tuple[inputs.Inputs, np.ndarray]:
        return getattr(self.cells.dataset, which).x, getattr(self.cells, which)


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """JAX takes an array on a 64-byte boundary to the CPU device without a copy."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)
