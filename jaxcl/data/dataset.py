"""A labelled data set, and the files that one is read from."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from jaxcl.data.inputs import Inputs, row_bytes, select
from jaxcl.data.summary import Summary, summarise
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


def rank_in_class(y: np.ndarray) -> np.ndarray:
    """For each example, how many earlier ones have its label."""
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
        return "images" if self.has_images else "rows"

    def in_words(self) -> str:
        """Its sizes, and a few class names, which show at once if a folder's layout was misread."""
        train, test = len(self.train.y), len(self.test.y)
        names = "" if self.class_names[0] == "0" else f" ({some(self.class_names)})"
        return f"{self.classes:,} classes{names}, {train:,} training and {test:,} test {self.noun}"

    @functools.cached_property
    def summary(self) -> Summary:
        """Takes a pass over all the data, unless `with_summary` has supplied it."""
        ids = {
            f"{field}_{name}": array
            for name, split in (("train", self.train), ("test", self.test))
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
        """A copy with this summary. `dataclasses.replace` of the copy computes its own again."""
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
        names, (_, y, _, domain, task) = self.class_names[:classes], self.train
        keep = y < len(names)
        if task is not None and task.ndim > 1:  # Its runs differ only in the order of their tasks.
            task = task[:, (task[0] >= 0).argmax()]
        if train_per_class is not None:
            ids = [column for column in (domain, task) if column is not None]
            order = np.random.default_rng(0).permutation(len(y)) if at_random else np.arange(len(y))
            if ids:  # A class's domains and tasks take turns, so that none is lost.
                strata = np.unique([y, *ids], axis=1, return_inverse=True)[1].ravel()
                order = order[np.argsort(rank_in_class(strata[order]), kind="stable")]
            rank = np.empty_like(order)
            rank[order] = rank_in_class(y[order])
            few = keep & (rank < train_per_class)
            if any(len(np.unique(column[few])) < len(np.unique(column[keep])) for column in ids):
                raise InputError(
                    f"data.train_per_class={train_per_class} leaves some domain or task no rows. "
                    "Raise it."
                )
            keep = few
        train, test = self.train.take(keep), self.test.take(self.test.y < len(names))
        return dataclasses.replace(self, train=train, test=test, class_names=names)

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


class Origin(NamedTuple):
    """A data set that has been found, but not yet read."""

    place: Path  # The file or folder, for messages.
    files: Sequence[Path]  # All that it is read from. The cache is valid until one changes.
    read: Callable[[], Dataset]
    mapped: bool = False  # Its inputs are memory-mapped in place, not copied to the cache.
    # About the layout. They are not cached, since they may be about files that are not read.
    notes: Sequence[str] = ()
    signs: Sequence[str] = ()  # As a `Dataset` has them.
    is_benchmark: bool = False  # Its files have a published order, which `data.sample` keeps.
