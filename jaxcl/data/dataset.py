"""A labelled data set in host memory."""

import dataclasses
import functools
import hashlib
import warnings
from typing import NamedTuple, Self

import numpy as np

from jaxcl.errors import InputError


class Split(NamedTuple):
    x: np.ndarray  # [rows, height, width, channels] uint8
    y: np.ndarray  # [rows] int32, from 0

    def take(self, rows: np.ndarray) -> "Split":
        return Split(self.x[rows], self.y[rows])


def rank_in_class(y: np.ndarray) -> np.ndarray:
    """For each row, how many earlier rows have its label."""
    order = np.argsort(y, kind="stable")
    rank = np.empty(len(y), int)
    rank[order] = np.arange(len(y)) - np.searchsorted(y[order], y[order])
    return rank


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    train: Split
    test: Split
    class_names: tuple[str, ...]

    @property
    def classes(self) -> int:
        return len(self.class_names)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.train.x.shape[1:]

    def subset(self, classes: int | None, train_per_class: int | None) -> Self:
        """The first classes, and the first training rows of each. None keeps all."""
        if classes is None and train_per_class is None:
            return self
        if classes is not None and classes > self.classes:
            raise InputError(f"data.classes is {classes}, but the data has only {self.classes}.")
        names = self.class_names[:classes]
        keep = self.train.y < len(names)
        if train_per_class is not None:
            keep &= rank_in_class(self.train.y) < train_per_class
        train, test = self.train.take(keep), self.test.take(self.test.y < len(names))
        return dataclasses.replace(self, train=train, test=test, class_names=names)

    def check(self, source: str) -> None:
        """Refuse data on which some accuracy would be undefined, or meaningless."""
        if self.test.x.shape[1:] != self.shape:
            raise InputError(
                f"In {source}, training images have shape {self.shape} "
                f"and test images {self.test.x.shape[1:]}."
            )
        for name, split in ("training", self.train), ("test", self.test):
            counts = np.bincount(split.y, minlength=self.classes)
            if not counts.all():
                empty = self.class_names[counts.argmin()]
                raise InputError(f"In {source}, class {empty!r} has no {name} images.")
        trained = {hash(row.tobytes()) for row in self.train.x}
        repeated = len(self.train.x) - len(trained)  # These would leak into the probe.
        shared = sum(hash(row.tobytes()) in trained for row in self.test.x)
        for count, name, split in (repeated, "training", self.train), (shared, "test", self.test):
            message = (
                f"In {source}, {count} of {len(split.x)} {name} images repeat a training image"
            )
            if count > len(split.x) / 10:
                raise InputError(f"{message}. Was a file copied under another's name?")
            if count > len(split.x) / 100:  # Published sets do hold a few duplicates.
                warnings.warn(f"{message}, which flatters the accuracies.", stacklevel=2)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the pixels and labels, whatever files they came in."""
        digest = hashlib.sha256()
        for array in (*self.train, *self.test):
            digest.update(f"{array.dtype.str}{array.shape}".encode())
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    @functools.cached_property
    def normalisation(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The mean and deviation of each channel of the training images."""
        x, levels = self.train.x, np.arange(256)
        # Histograms are exact, and spare a floating-point copy of the data.
        counts = np.zeros((x.shape[-1], 256), np.int64)
        for start in range(0, len(x), 1024):
            for channel, histogram in enumerate(counts):
                histogram += np.bincount(x[start : start + 1024, ..., channel].ravel(), None, 256)
        mean = (counts * levels).sum(1) / counts.sum(1)
        std = np.sqrt((counts * (levels - mean[:, None]) ** 2).sum(1) / counts.sum(1))
        return tuple(mean.tolist()), tuple(np.where(std > 0, std, 1.0).tolist())
