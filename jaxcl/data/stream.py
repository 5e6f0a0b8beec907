"""A class-incremental stream, as tables of row numbers that follow from the seed alone."""

import dataclasses
import enum
import functools
from typing import Self

import numpy as np

from jaxcl.data.dataset import Dataset
from jaxcl.errors import InputError


class _Purpose(enum.IntEnum):
    PROBE = 0
    ORDER = 1
    CLASSES = 2


def in_blocks(rows: np.ndarray, block: int) -> np.ndarray:
    """[blocks, block]. The padding repeats rows of the last block, so it names no other data."""
    whole = len(rows) // block * block
    padding = np.resize(rows[whole:], -len(rows) % block)
    return np.concatenate([rows, padding]).reshape(-1, block).astype(np.int32)


@dataclasses.dataclass(frozen=True, eq=False)
class Stream:
    """Tasks take the classes in order; the first tasks get one more if they do not divide."""

    dataset: Dataset
    tasks: int
    epochs: int
    batch_size: int
    online: bool
    shuffled: bool = False  # Whether each seed has its own order of classes: see `for_seed`.
    order: tuple[int, ...] = ()  # The labels in order of arrival. By default, ascending.

    def __post_init__(self) -> None:
        if self.tasks > self.dataset.classes:
            raise InputError(
                f"stream.tasks is {self.tasks}, but the data has only {self.dataset.classes} "
                "classes, and each task needs one of its own."
            )
        if not self.probe_per_class.all():
            rarest = self._per_class.argmin()
            raise InputError(
                f"Class {self.dataset.class_names[rarest]!r} has {self._per_class[rarest]} "
                "training examples, and needs 5 to hold one out for the probe. "
                "Is data.train_per_class too low?"
            )

    def for_seed(self, seed: int) -> Self:
        if not self.shuffled:
            return self
        order = np.random.default_rng([seed, _Purpose.CLASSES]).permutation(self.dataset.classes)
        return dataclasses.replace(self, order=tuple(order.tolist()))

    @property
    def _order(self) -> np.ndarray:
        return np.array(self.order or range(self.dataset.classes))

    @functools.cached_property
    def task_classes(self) -> np.ndarray:
        """[tasks, classes] Which classes each task has."""
        classes = np.arange(self.dataset.classes)
        return np.stack([np.isin(classes, own) for own in np.array_split(self._order, self.tasks)])

    @functools.cached_property
    def _per_class(self) -> np.ndarray:
        return np.bincount(self.dataset.train.y, minlength=self.dataset.classes)

    @property
    def probe_per_class(self) -> np.ndarray:
        """5% of a class, or 20 rows if that is more, but never over a fifth."""
        return np.minimum(np.maximum(self._per_class // 20, 20), self._per_class // 5)

    @property
    def test_per_class(self) -> np.ndarray:
        return np.bincount(self.dataset.test.y, minlength=self.dataset.classes)

    @functools.cached_property
    def task_size(self) -> np.ndarray:
        """[tasks] Rows that are trained on."""
        return self.task_classes @ (self._per_class - self.probe_per_class)

    @property
    def largest_task(self) -> int:
        """The most rows that a task trains on, with any seed."""
        if not self.shuffled:
            return int(self.task_size.max())
        sizes = np.sort(self._per_class - self.probe_per_class)
        return int(sizes[-self.task_classes[0].sum() :].sum())

    @functools.cached_property
    def task_end(self) -> np.ndarray:
        """[tasks] The number of each task's last update."""
        return np.cumsum(-(-self.task_size // self.batch_size) * self.epochs)

    def rows_so_far(self, per_class: np.ndarray) -> np.ndarray:
        """[tasks] The rows of a task and of those before it, given the rows of each class."""
        return np.cumsum(self.task_classes @ per_class)

    def probe(self, seed: int) -> np.ndarray:
        """The training rows that this seed holds out, in the order of their classes."""
        random, y = np.random.default_rng([seed, _Purpose.PROBE]), self.dataset.train.y
        by_class = [
            random.permutation(np.flatnonzero(y == label))[:count]
            for label, count in enumerate(self.probe_per_class)
        ]
        return np.concatenate([by_class[label] for label in self._order])

    def test(self) -> np.ndarray:
        """The test rows, sorted likewise."""
        return np.argsort(np.argsort(self._order)[self.dataset.test.y], kind="stable")

    def rows(self, task: int, probe: np.ndarray) -> np.ndarray:
        """The rows that a task trains on."""
        wanted = self.task_classes[task][self.dataset.train.y]
        wanted[probe] = False
        return np.flatnonzero(wanted)

    def index(self, seed: int, task: int, rows: np.ndarray) -> np.ndarray:
        """[steps, batch] The new rows of each step of a task."""
        random = np.random.default_rng([seed, _Purpose.ORDER, task])

        def epoch() -> np.ndarray:
            return in_blocks(random.permutation(rows), self.batch_size)

        if self.online:
            return np.repeat(epoch(), self.epochs, axis=0)
        return np.concatenate([epoch() for _ in range(self.epochs)])

    def valid(self, task: int) -> np.ndarray:
        """[steps, batch] False where `index` is padding: the last batch may be short."""
        size = self.task_size[task]
        epoch = np.arange(size + -size % self.batch_size).reshape(-1, self.batch_size) < size
        return np.repeat(epoch, self.epochs, 0) if self.online else np.tile(epoch, (self.epochs, 1))

    def last_pass(self, task: int) -> np.ndarray:
        """[steps] Whether the step is the last on its mini-batch."""
        steps = np.arange(1, np.diff(self.task_end, prepend=0)[task] + 1)
        return steps % (self.epochs if self.online else 1) == 0
