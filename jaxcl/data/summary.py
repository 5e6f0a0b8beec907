"""A data set's fingerprint, normalisation and duplicates, from one pass in bounded memory."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxcl.data.inputs import Inputs, blocks


class Summary(NamedTuple):
    fingerprint: str  # A hash of the arrays, whatever files they came in.
    mean: tuple[float, ...]  # Of each channel or feature of the training inputs.
    std: tuple[float, ...]
    repeats_in_train: int  # Copies of another training example, which leak into the probe.
    repeats_in_test: int
    scales_differ: bool  # The test inputs' mean or deviation is far from the training inputs'.


def summarise(
    x: Inputs, y: np.ndarray, x_test: Inputs, y_test: np.ndarray, ids: Mapping[str, np.ndarray]
) -> Summary:
    digest = hashlib.sha256()

    def add(array: np.ndarray) -> None:
        digest.update(f"{array.dtype.str}{array.shape}".encode() + array.tobytes())

    def scan(array: Inputs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A hash of each example, and the mean and deviation of each channel."""
        rows, sums = [], _Histogram() if x.dtype == np.uint8 and len(x.shape) == 4 else _Moments()
        digest.update(f"{array.dtype.str}{array.shape}".encode())
        for block in blocks(array):
            digest.update(block.data)
            rows.append(row_hashes(block))
            sums.add(block.reshape(-1, x.shape[-1]))
        return np.concatenate(rows), *sums.mean_and_std()

    trained, mean, std = scan(x)
    add(y)
    tested, test_mean, test_std = scan(x_test)
    add(y_test)
    for name, array in ids.items():
        digest.update(name.encode())
        add(array)
    distinct = np.unique(trained)
    far = (test_std > 10 * std) | (abs(test_mean - mean) > 5 * std)
    far |= (std > 10 * test_std) & (test_std > 0)  # A rare feature may be absent from the test set.
    return Summary(
        digest.hexdigest(),
        tuple(mean.tolist()),
        tuple(np.where(std.astype(np.float32) > 0, std, 1.0).tolist()),
        len(x) - len(distinct),
        int(np.isin(tested, distinct).sum()),
        bool(2 * far[std > 0].sum() > (std > 0).sum()),
    )


def row_hashes(block: np.ndarray) -> np.ndarray:
    """Return [rows] numbers that are equal for equal examples, within one process."""
    return np.array([hash(row.tobytes()) for row in block], np.int64)


class _Histogram:
    """For images of bytes: exact, and with no floating-point copy."""

    def __init__(self) -> None:
        self._counts = np.zeros((1, 256), np.int64)

    def add(self, values: np.ndarray) -> None:
        self._counts = self._counts + np.stack([np.bincount(c, None, 256) for c in values.T])

    def mean_and_std(self) -> tuple[np.ndarray, np.ndarray]:
        counts, levels = self._counts, np.arange(256)
        mean = (counts * levels).sum(1) / counts.sum(1)
        return mean, np.sqrt((counts * (levels - mean[:, None]) ** 2).sum(1) / counts.sum(1))


class _Moments:
    """Chan's update, which unlike a sum of squares keeps its digits beside a large mean."""

    def __init__(self) -> None:
        self._count, self._mean, self._squares = 0, np.zeros(1), np.zeros(1)

    def add(self, values: np.ndarray) -> None:
        mean, total = values.mean(0, np.float64), self._count + len(values)
        shift, share = mean - self._mean, len(values) / total
        within = np.square(values - mean).sum(0)
        self._squares = self._squares + within + shift**2 * self._count * share
        self._count, self._mean = total, self._mean + shift * share

    def mean_and_std(self) -> tuple[np.ndarray, np.ndarray]:
        return self._mean, np.sqrt(self._squares / self._count)
