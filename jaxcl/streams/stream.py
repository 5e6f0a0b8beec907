"""One seed's stream: its tasks, batches, probe and test set, as indices of examples (rows)."""

import copy
import dataclasses
import functools
import warnings
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from jaxcl.data.dataset import Dataset
from jaxcl.errors import InputError
from jaxcl.streams import domains, plans
from jaxcl.streams.cells import Cells, Probe
from jaxcl.streams.division import GivenDivision, PlannedDivision
from jaxcl.streams.purposes import Purpose, generator
from jaxcl.streams.settings import Stream as Settings
from jaxcl.streams.si_blurry import SiBlurryDivision


def in_blocks(rows: np.ndarray, block: int) -> np.ndarray:
    """[blocks, block]. The padding repeats rows of the last block, so it names no other data."""
    whole = len(rows) // block * block
    padding = np.resize(rows[whole:], -len(rows) % block)
    return np.concatenate([rows, padding]).reshape(-1, block).astype(np.int32)


@dataclasses.dataclass(frozen=True, eq=False)
class Batches:
    """The steps of a task.

    Attributes:
        index: [steps, batch_size] Rows of the data.
        valid: [steps, batch_size] False for padding.
        slot: [steps, batch_size] The slot of the memory that takes a row's place, or -1. With
            None, each step also gets the usual draw from the memory.
    """

    index: np.ndarray
    valid: np.ndarray
    slot: np.ndarray | None = None


def batch_count(rows: Any, size: int, drop_last: bool) -> Any:
    """Count the mini-batches of one epoch. A short one is never dropped if it is the only one."""
    return np.maximum(rows // size, 1) if drop_last else -(-rows // size)


def passes(
    rows: np.ndarray,
    size: int,
    epochs: int,
    online: bool,
    random: np.random.Generator | None,
    drop_last: bool = False,
) -> Batches:
    """Epochs over `rows` or, online, over each mini-batch in turn. Unshuffled without `random`."""
    count = batch_count(len(rows), size, drop_last)

    def epoch() -> np.ndarray:
        return in_blocks(rows if random is None else random.permutation(rows), size)[:count]

    valid = (np.arange(count * size) < len(rows)).reshape(-1, size)
    if online:
        return Batches(np.repeat(epoch(), epochs, 0), np.repeat(valid, epochs, 0))
    return Batches(np.concatenate([epoch() for _ in range(epochs)]), np.tile(valid, (epochs, 1)))


def _divide(cells: Cells, stream: Settings, seed: int) -> PlannedDivision | SiBlurryDivision:
    """One seed's division, where the data does not give the tasks."""
    if stream.scenario == "si_blurry":
        return SiBlurryDivision(cells, stream, seed)
    return PlannedDivision(cells, plans.plan(stream, cells, seed), stream.blur)


@dataclasses.dataclass(frozen=True, eq=False)
class Stream:
    """The tasks of one seed.

    The probe (the validation set) and the test set list their cells in order of arrival. So the
    tasks that have started are always the first so many examples of each.
    """

    settings: Settings
    cells: Cells
    division: PlannedDivision | SiBlurryDivision | GivenDivision
    seed: int = 0

    @classmethod
    def build(cls, dataset: Dataset, stream: Settings, probe: Probe) -> Self:
        """Build the stream of seed 0. Raises `InputError` if the settings do not suit the data."""
        cells = Cells(domains.make_domains(dataset, stream), stream.by_domain, probe)
        if stream.given:
            built = cls(stream, cells, GivenDivision(cells, stream, cells.withheld_rows(0)))
        else:
            built = cls(stream, cells, _divide(cells, stream, 0))
        built._check()
        for note in built._notes():
            warnings.warn(note, stacklevel=1)
        return built

    def for_seed(self, seed: int) -> Self:
        if not self.settings.shuffled:
            return dataclasses.replace(self, seed=seed)
        division = _divide(self.cells, self.settings, seed)
        return dataclasses.replace(self, seed=seed, division=division)

    @property
    def dataset(self) -> Dataset:
        return self.cells.dataset

    @property
    def batch_size(self) -> int:
        """At most the size of the data, since more would only be padding."""
        return min(self.settings.batch_size, len(self.cells.train))

    @property
    def tasks(self) -> int:
        return len(self.task_cells)

    @property
    def task_cells(self) -> np.ndarray:
        """[tasks, cells] What each task is scored on."""
        return self.division.task_cells

    @property
    def task_size(self) -> np.ndarray:
        """[tasks] The examples that are trained on."""
        return self.division.task_size

    @property
    def largest_task(self) -> int:
        """The most examples that a task trains on, with any seed."""
        if self.settings.shuffled and not isinstance(self.division, GivenDivision):
            return self.division.largest_in_any_order()
        return int(self.task_size.max())

    @functools.cached_property
    def task_end(self) -> np.ndarray:
        """[tasks] The number of each task's last update."""
        epochs = [self.epochs(task) for task in range(self.tasks)]
        batches = batch_count(self.task_size, self.batch_size, self.settings.drop_last)
        return np.cumsum(batches * epochs)

    def epochs(self, task: int) -> int:
        return (task == 0 and self.settings.first_task_epochs) or self.settings.epochs

    @functools.cached_property
    def started(self) -> np.ndarray:
        """[tasks, cells] The cells of a task and of those before it."""
        return np.logical_or.accumulate(self.task_cells)

    @property
    def probe_size(self) -> np.ndarray:
        """[cells] The probe's examples, or 0 for a cell that is in no task."""
        return self.cells.probe_size * self.started[-1]

    @property
    def test_size(self) -> np.ndarray:
        return self.cells.test_size * self.started[-1]

    @functools.cached_property
    def probe(self) -> np.ndarray:
        """The indices of its examples, in the split that `cells.probe_split` names."""
        by_cell = self.cells.probe(self._probe_seed)
        return np.concatenate([by_cell[cell] for cell in self.division.arrival])

    def test(self) -> np.ndarray:
        arrival = self.division.arrival
        place = np.full(self.cells.count, len(arrival))
        place[arrival] = np.arange(len(arrival))
        return np.argsort(place[self.cells.test], kind="stable")[: self.test_size.sum()]

    def rows(self, task: int) -> np.ndarray:
        """The rows that a task trains on."""
        return np.flatnonzero(self.task_of_rows == task)

    def batches(self, task: int, rows: np.ndarray | None = None) -> Batches:
        """The usual epochs over `rows`, by default the task's own. The last batch may be short."""
        rows = self.rows(task) if rows is None else rows
        as_given = self.settings.scenario == "arrival"
        random = None if as_given else generator(self.seed, Purpose.ORDER, task)
        epochs = self.epochs(task)
        settings = self.settings
        return passes(rows, self.batch_size, epochs, settings.online, random, settings.drop_last)

    def with_dataset(self, dataset: Dataset) -> Self:
        """The same stream over other inputs, such as latents."""
        cells = copy.copy(self.cells)
        cells.dataset = dataset
        return dataclasses.replace(self, cells=cells)

    @property
    def _probe_seed(self) -> int:
        return 0 if self.settings.given else self.seed

    @functools.cached_property
    def task_of_rows(self) -> np.ndarray:
        return self.division.task_of_rows(self.seed, self.cells.withheld_rows(self._probe_seed))

    @property
    def _probe_is_held_out(self) -> bool:
        return self.cells.probe_source == "held_out"

    def _notes(self) -> Iterator[str]:
        used = self.started[-1].reshape(self.cells.domains, -1)
        for kind, present in ("classes", used.any(0)), ("domains", used.any(1)):
            if not present.all():
                yield f"The stream has {present.sum()} of the data's {len(present)} {kind}."
        ids = self.dataset.train.task
        if ids is not None and not self.settings.given:
            yield "The data has task ids, which only stream.scenario=task_ids or arrival follows."
        from_user = self.settings.given and (ids is None or ids.ndim == 1)
        if from_user and len(np.unique(self.task_cells, axis=0)) < self.tasks:
            yield (
                "Some tasks have the same classes, and so will have the same accuracies. To score "
                "each on its own rows, give their ids as domains, with stream.scenario=domains."
            )
        size = self.cells.probe_size.sum()
        if self._probe_is_held_out and 2 * size < self.cells.probe_wanted.sum():
            yield f"The groups allow a probe of only {size:,} rows."

    def _check(self) -> None:
        """Each class and each domain that is trained on needs examples to be scored on."""
        dataset, shape = self.dataset, (self.cells.domains, -1)
        size = (self.cells.size * self.started[-1]).reshape(shape)
        probe, test = self.probe_size.reshape(shape), self.test_size.reshape(shape)
        trained = self.cells.trained_size.reshape(shape)
        units, by_domain = [("Class", dataset.class_names, 0)], self.settings.by_domain
        if by_domain:
            units.append(("Domain", dataset.domain_names, 1))
        for kind, names, axis in units:
            for i in np.flatnonzero(size.any(axis) & ~probe.any(axis))[:1]:
                rows, most = size.sum(axis)[i], size.max(axis)[i]
                if not self._probe_is_held_out:
                    raise InputError(
                        f"{kind} {names[i]!r} has no rows in the probe that evaluation.probe="
                        f"{self.cells.probe_source} makes. Use evaluation.probe=held_out."
                    )
                if most >= 5:
                    raise InputError(
                        f"{kind} {names[i]!r} has no group that can be held out for the probe and "
                        "leave every class another to train on"
                        f"{' in each domain' if by_domain else ''}. Use smaller groups."
                    )
                raise InputError(
                    f"{kind} {names[i]!r} has {rows} training examples, and needs 5"
                    f"{' of one class in one domain' if by_domain else ''} to hold one out "
                    "for the probe. For few-shot classes, set evaluation.probe=test, which holds "
                    "none out. Or if data.train_per_class is set, raise it."
                )
            for i in np.flatnonzero(size.any(axis) & ~trained.any(axis))[:1]:
                raise InputError(f"{kind} {names[i]!r} has no training rows outside the probe.")
            for i in np.flatnonzero(size.any(axis) & ~test.any(axis))[:1]:
                raise InputError(f"{kind} {names[i]!r} has no test rows in this stream.")
