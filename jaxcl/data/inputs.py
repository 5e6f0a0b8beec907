"""Inputs that are read, decoded or converted only when they are indexed. A row is one example."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

_BLOCK_BYTES = 2**24


@dataclasses.dataclass(frozen=True, eq=False)
class Lazy:
    """As much of an array as a data set needs: a shape, a type, and indexing by row."""

    read: Callable[[np.ndarray], np.ndarray]  # Gets some of the numbers in `rows`.
    rows: np.ndarray
    row_shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.row_shape

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> np.ndarray:
        rows = self.rows[index]
        return self.read(np.ravel(rows)).reshape(*np.shape(rows), *self.row_shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        whole = np.empty(self.shape, dtype or self.dtype)
        fill(whole, self)
        return whole


Inputs = np.ndarray | Lazy  # [rows, height, width, channels] or [rows, features]; uint8 or float32


def select(x: Inputs, rows: np.ndarray) -> Lazy:
    """Return `x[rows]` without copying it."""
    return Lazy(x.__getitem__, np.arange(len(x))[rows], x.shape[1:], x.dtype)


def row_bytes(x: Inputs) -> int:
    return math.prod(x.shape[1:]) * x.dtype.itemsize


def block_rows(x: Inputs) -> int:
    return max(1, _BLOCK_BYTES // row_bytes(x))


def blocks(x: Inputs) -> Iterator[np.ndarray]:
    """Yield all of `x`, a little at a time. The cuts depend on its shape and type alone."""
    step = block_rows(x)
    for start in range(0, len(x), step):
        yield np.ascontiguousarray(x[start : start + step])


def fill(target: np.ndarray, x: Inputs) -> None:
    """Copy `x` into the first rows of `target`, without holding a second copy."""
    for start, block in zip(range(0, len(x), block_rows(x)), blocks(x), strict=True):
        target[start : start + len(block)] = block
