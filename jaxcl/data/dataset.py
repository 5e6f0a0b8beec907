"""A labelled data set, the files that it is read from, and its fingerprint and normalisation."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from jaxcl.data.inputs import Inputs, blocks, row_bytes, select
from jaxcl.errors import InputError, some


class Split(NamedTuple):
    """The training or the test set. All fields but `x` are [examples] int32, counted from 0."""

    x: Inputs
    y: np.ndarray
    group: np.ndarray | None = None  # Examples of one group stay on one side of every split.
    domain: np.ndarray | None = None
    # [examples, runs] if the data is published in several orders, with -1 for a missing run.
    task: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> "Split":
        group, domain, task = (None if ids is None else ids[rows] for ids in self[2:])
        return Split(select(self.x, rows), self.y[rows], group, domain, task)


class Summary(NamedTuple):
    fingerprint: str  # A hash of the arrays, whatever files they came in.
    mean: tuple[float, ...]  # Of each channel or feature of the training inputs.
    std: tuple[float, ...]
    repeats_in_train: int  # Copies of another training example, which leak into the probe.
    repeats_in_test: int
    scales_differ: bool  # The test inputs' mean or deviation is far from the training inputs'.


def rank_in_class(y: np.ndarray) -> np.ndarray:
    """Count, for each of the labels y[examples], the earlier examples that have it too."""
    order = np.argsort(y, kind="stable")
    rank = np.empty(len(y), int)
    rank[order] = np.arange(len(y)) - np.searchsorted(y[order], y[order])
    return rank


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    train: Split
    test: Split
    class_names: tuple[str, ...]
    domain_names: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # Warnings about what was done to the data.
    feature_names: tuple[str, ...] = ()  # If the inputs came as a table.
    signs: tuple[str, ...] = ()  # Of a split that was not read, each with its remedy.
    text_columns: tuple[str, ...] = ()  # The one whose sentences the inputs are, or embed.

    @property
    def splits(self) -> dict[str, Split]:
        return {"train": self.train, "test": self.test}

    @property
    def classes(self) -> int:
        return len(self.class_names)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.train.x.shape[1:]

    @property
    def input_bytes(self) -> int:
        return sum(len(split.x) * row_bytes(split.x) for split in (self.train, self.test))

    @property
    def has_images(self) -> bool:
        return len(self.shape) == 3

    @property
    def noun(self) -> str:
        return "images" if self.has_images else "sentences" if self.text_columns else "rows"

    def in_words(self) -> str:
        """Give the sizes, and a few class names, which show at once if a layout was misread."""
        names = "" if self.class_names[0] == "0" else f" ({some(self.class_names)})"
        sizes = f"{len(self.train.y):,} training and {len(self.test.y):,} test {self.noun}"
        return f"{self.classes:,} classes{names}, {sizes}"

    @functools.cached_property
    def summary(self) -> Summary:
        """Pass over all the data in bounded memory, unless `with_summary` gave the result."""
        ids = {
            f"{field}_{name}": array
            for name, split in self.splits.items()
            for field, array in zip(Split._fields[2:], split[2:], strict=True)
            if array is not None
        }
        return summarise(self.train.x, self.train.y, self.test.x, self.test.y, ids)

    @property
    def fingerprint(self) -> str:
        return self.summary.fingerprint

    @property
    def normalisation(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        return self.summary.mean, self.summary.std

    def with_summary(self, summary: Summary) -> Self:
        """Return a copy with this summary. A `dataclasses.replace` of that computes its own."""
        copy = dataclasses.replace(self)
        vars(copy)["summary"] = summary
        return copy

    def with_notes(self, *notes: str) -> Self:
        return dataclasses.replace(self, notes=(*self.notes, *notes))

    def with_inputs(self, change: Callable[[Inputs], Inputs]) -> Self:
        train, test = (split._replace(x=change(split.x)) for split in (self.train, self.test))
        return dataclasses.replace(self, train=train, test=test)

    def subset(self, classes: int | None, train_per_class: int | None, at_random: bool) -> Self:
        """Keep the first classes, and so many training examples of each. None keeps all."""
        if classes is None and train_per_class is None:
            return self
        if classes is not None and classes > self.classes:
            raise InputError(f"data.classes is {classes}, but the data has only {self.classes}.")
        names = self.class_names[:classes]
        keep = self.train.y < len(names)
        if train_per_class is not None:
            keep = _limit_classes(self.train, keep, train_per_class, at_random)
        test = self.test.take(self.test.y < len(names))
        return dataclasses.replace(self, train=self.train.take(keep), test=test, class_names=names)

    def check(self, source: str) -> None:
        """Refuse data on which some accuracy would be undefined."""
        if self.test.x.shape[1:] != self.shape:
            raise InputError(
                f"In {source}, training {self.noun} have shape {self.shape} "
                f"and test {self.noun} {self.test.x.shape[1:]}."
            )
        for name, split in ("training", self.train), ("test", self.test):
            counts = np.bincount(split.y, minlength=self.classes)
            if not counts.all():
                empty = self.class_names[counts.argmin()]
                raise InputError(f"In {source}, class {empty!r} has no {name} {self.noun}.")


def _limit_classes(train: Split, keep: np.ndarray, count: int, at_random: bool) -> np.ndarray:
    """Narrow the mask keep[examples] to `count` examples of each class."""
    _, y, _, domain, task = train
    if task is not None and task.ndim > 1:  # Its runs differ only in the order of their tasks.
        task = task[:, (task[0] >= 0).argmax()]
    ids = [column for column in (domain, task) if column is not None]
    order = np.random.default_rng(0).permutation(len(y)) if at_random else np.arange(len(y))
    if ids:  # A class's domains and tasks take turns, so that none is lost.
        strata = np.unique([y, *ids], axis=1, return_inverse=True)[1].ravel()
        order = order[np.argsort(rank_in_class(strata[order]), kind="stable")]
    rank = np.empty_like(order)
    rank[order] = rank_in_class(y[order])
    few = keep & (rank < count)
    if any(len(np.unique(column[few])) < len(np.unique(column[keep])) for column in ids):
        raise InputError(
            f"data.train_per_class={count} leaves some domain or task no rows. Raise it."
        )
    return few


class Origin(NamedTuple):
    """A data set that has been found, but not yet read."""

    place: Path  # The file or folder, for messages.
    files: Sequence[Path]  # All that it is read from. The cache is valid until one changes.
    read: Callable[[], Dataset]
    mapped: bool = False  # Its inputs are memory-mapped in place, not copied to the cache.
    # About the layout. They are not cached, since they may be about files that are not read.
    notes: Sequence[str] = ()
    signs: Sequence[str] = ()  # Of a split that was not read, each with its remedy.
    is_benchmark: bool = False  # Its files have a published order, which `data.sample` keeps.


def summarise(
    x: Inputs, y: np.ndarray, x_test: Inputs, y_test: np.ndarray, ids: Mapping[str, np.ndarray]
) -> Summary:
    """Summarise inputs [examples, ...], labels [examples] and further ids, by their names."""
    digest = hashlib.sha256()

    def add(array: np.ndarray) -> None:
        digest.update(f"{array.dtype.str}{array.shape}".encode() + array.tobytes())

    def scan(array: Inputs, hashes: list[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield blocks of [values, channels]. In the same pass, digest them and hash their rows."""
        digest.update(f"{array.dtype.str}{array.shape}".encode())
        for block in blocks(array):
            digest.update(block.data)
            hashes.append(row_hashes(block))
            yield block.reshape(-1, x.shape[-1])

    moments = _byte_moments if x.dtype == np.uint8 and len(x.shape) == 4 else _float_moments
    trained: list[np.ndarray] = []
    tested: list[np.ndarray] = []
    mean, std = moments(scan(x, trained))
    add(y)
    test_mean, test_std = moments(scan(x_test, tested))
    add(y_test)
    for name, array in ids.items():
        digest.update(name.encode())
        add(array)
    distinct = np.unique(np.concatenate(trained))
    far = (test_std > 10 * std) | (abs(test_mean - mean) > 5 * std)
    far |= (std > 10 * test_std) & (test_std > 0)  # A rare feature may be absent from the test set.
    return Summary(
        digest.hexdigest(),
        tuple(mean.tolist()),
        tuple(np.where(std.astype(np.float32) > 0, std, 1.0).tolist()),
        len(x) - len(distinct),
        int(np.isin(np.concatenate(tested), distinct).sum()),
        bool(2 * far[std > 0].sum() > (std > 0).sum()),
    )


def row_hashes(block: np.ndarray) -> np.ndarray:
    """Return [rows] numbers that are equal for equal examples, within one process."""
    return np.array([hash(row.tobytes()) for row in block], np.int64)


def _byte_moments(chunks: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return each channel's mean and deviation from its histogram, with no floating-point copy."""
    counts = np.zeros((1, 256), np.int64)
    for values in chunks:
        counts = counts + np.stack([np.bincount(channel, None, 256) for channel in values.T])
    levels = np.arange(256)
    mean = (counts * levels).sum(1) / counts.sum(1)
    return mean, np.sqrt((counts * (levels - mean[:, None]) ** 2).sum(1) / counts.sum(1))


def _float_moments(chunks: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Do so by Chan's update, which unlike a sum of squares keeps its digits at a large mean."""
    count = 0
    mean = np.zeros(1)
    squares = np.zeros(1)
    for values in chunks:
        own_mean = values.mean(0, np.float64)
        shift = own_mean - mean
        share = len(values) / (count + len(values))
        squares = squares + np.square(values - own_mean).sum(0) + shift**2 * count * share
        mean = mean + shift * share
        count += len(values)
    return mean, np.sqrt(squares / count)
