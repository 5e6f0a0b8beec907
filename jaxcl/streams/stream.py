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
from jaxcl.streams import domains, si_blurry
from jaxcl.streams.cells import Cells, ProbeChoice
from jaxcl.streams.division import Division, as_given, by_plan
from jaxcl.streams.purposes import StreamPurpose, generator
from jaxcl.streams.settings import Stream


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


def in_blocks(rows: np.ndarray, block: int) -> np.ndarray:
    """Cut `rows` into `[blocks, block]`. The last is padded with its own rows, and no others."""
    whole = len(rows) // block * block
    padding = np.resize(rows[whole:], -len(rows) % block)
    return np.concatenate([rows, padding]).reshape(-1, block).astype(np.int32)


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
    """Make epochs over `rows` or, online, over each mini-batch in turn. `random` shuffles them."""
    count = batch_count(len(rows), size, drop_last)

    def epoch() -> np.ndarray:
        return in_blocks(rows if random is None else random.permutation(rows), size)[:count]

    valid = (np.arange(count * size) < len(rows)).reshape(-1, size)
    if online:
        return Batches(np.repeat(epoch(), epochs, 0), np.repeat(valid, epochs, 0))
    return Batches(np.concatenate([epoch() for _ in range(epochs)]), np.tile(valid, (epochs, 1)))


@dataclasses.dataclass(frozen=True, eq=False)
class TaskStream:
    """The tasks of one seed.

    The probe (the validation set) and the test set list their cells in order of arrival. So the
    tasks that have started are always the first so many examples of each.
    """

    settings: Stream
    cells: Cells
    division: Division
    seed: int = 0
    notes: tuple[str, ...] = ()  # What `build` warned of.

    @classmethod
    def build(cls, dataset: Dataset, stream: Stream, probe: ProbeChoice) -> Self:
        """Build the stream of seed 0. Raises `InputError` if the settings do not suit the data."""
        cells = Cells(domains.make_domains(dataset, stream), stream.by_domain, probe)
        built = cls(stream, cells, _divide(cells, stream, 0))
        _check_rows(built)
        notes = tuple(_notes(built))
        for note in notes:
            warnings.warn(note, stacklevel=1)
        return dataclasses.replace(built, notes=notes)

    def for_seed(self, seed: int) -> Self:
        shuffled = self.settings.shuffled
        division = _divide(self.cells, self.settings, seed) if shuffled else self.division
        return dataclasses.replace(self, seed=seed, division=division)

    def with_dataset(self, dataset: Dataset) -> Self:
        """Return the same stream over other inputs, such as latents."""
        cells = copy.copy(self.cells)
        cells.dataset = dataset
        return dataclasses.replace(self, cells=cells)

    @property
    def dataset(self) -> Dataset:
        return self.cells.dataset

    @property
    def batch_size(self) -> int:
        return min(self.settings.batch_size, len(self.cells.train))  # More would only be padding.

    @property
    def tasks(self) -> int:
        return len(self.task_cells)

    @property
    def task_cells(self) -> np.ndarray:
        return self.division.task_cells

    @property
    def task_size(self) -> np.ndarray:
        return self.division.task_size

    @property
    def largest_task(self) -> int:
        """Return the most examples that a task trains on, with any seed."""
        return self.division.largest if self.settings.shuffled else int(self.task_size.max())

    def epochs(self, task: int) -> int:
        return (task == 0 and self.settings.first_task_epochs) or self.settings.epochs

    @functools.cached_property
    def task_end(self) -> np.ndarray:
        """Return the number of each task's last update: `[tasks]`."""
        epochs = [self.epochs(task) for task in range(self.tasks)]
        batches = batch_count(self.task_size, self.batch_size, self.settings.drop_last)
        return np.cumsum(batches * epochs)

    @functools.cached_property
    def started(self) -> np.ndarray:
        """Mark the cells of each task and of those before it: `[tasks, cells]`."""
        return np.logical_or.accumulate(self.task_cells)

    @property
    def probe_size(self) -> np.ndarray:
        """Count the probe's examples: `[cells]`, with 0 for a cell that is in no task."""
        return self.cells.probe_size * self.started[-1]

    @property
    def test_size(self) -> np.ndarray:
        return self.cells.test_size * self.started[-1]

    @functools.cached_property
    def probe(self) -> np.ndarray:
        """Return the indices of the probe's examples, in the split `cells.probe_split`."""
        by_cell = self.cells.probe(0 if self.settings.given else self.seed)
        return np.concatenate([by_cell[cell] for cell in self.division.arrival])

    def test(self) -> np.ndarray:
        """Return the indices of the test examples that some task is scored on."""
        arrival = self.division.arrival
        place = np.full(self.cells.count, len(arrival))
        place[arrival] = np.arange(len(arrival))
        return np.argsort(place[self.cells.test], kind="stable")[: self.test_size.sum()]

    @functools.cached_property
    def task_of_rows(self) -> np.ndarray:
        return self.division.task_of_rows(self.seed)

    def rows(self, task: int) -> np.ndarray:
        return np.flatnonzero(self.task_of_rows == task)

    def batches(self, task: int, rows: np.ndarray | None = None) -> Batches:
        """Make the usual epochs over `rows`, by default the task's. The last batch may be short."""
        rows = self.rows(task) if rows is None else rows
        settings = self.settings
        in_order = settings.scenario == "arrival"
        random = None if in_order else generator(self.seed, StreamPurpose.ORDER, task)
        epochs = self.epochs(task)
        return passes(rows, self.batch_size, epochs, settings.online, random, settings.drop_last)


def _divide(cells: Cells, stream: Stream, seed: int) -> Division:
    if stream.scenario == "si_blurry":
        return si_blurry.divide(cells, stream, seed)
    return as_given(cells, stream) if stream.given else by_plan(cells, stream, seed)


def _notes(stream: TaskStream) -> Iterator[str]:
    """Say what a user may not expect of the stream."""
    cells = stream.cells
    used = stream.started[-1].reshape(cells.domains, -1)
    for kind, present in ("classes", used.any(0)), ("domains", used.any(1)):
        if not present.all():
            yield f"The stream has {present.sum()} of the data's {len(present)} {kind}."
    ids = stream.dataset.train.task
    if ids is not None and not stream.settings.given:
        yield "The data has task ids, which only stream.scenario=task_ids or arrival follows."
    from_user = stream.settings.given and (ids is None or ids.ndim == 1)
    if from_user and len(np.unique(stream.task_cells, axis=0)) < stream.tasks:
        yield (
            "Some tasks have the same classes, and so will have the same accuracies. To score "
            "each on its own rows, give their ids as domains, with stream.scenario=domains."
        )
    size = cells.probe_size.sum()
    if cells.probe_source == "held_out" and 2 * size < cells.probe_wanted.sum():
        yield f"The groups allow a probe of only {size:,} rows."


def _check_rows(stream: TaskStream) -> None:
    """Refuse a class or a domain that lacks examples to train on, or to be scored on."""
    cells = stream.cells
    by_domain = stream.settings.by_domain
    sizes = np.stack([cells.size, cells.probe_size, cells.trained_size, cells.test_size])
    in_use = (sizes * stream.started[-1]).reshape(4, cells.domains, -1)
    units = [("Class", stream.dataset.class_names, in_use)]
    if by_domain:
        units.append(("Domain", stream.dataset.domain_names, in_use.swapaxes(1, 2)))
    for kind, names, counts in units:  # [4, the cells of one, classes or domains]
        rows, probe, trained, test = counts.sum(1)
        for i in np.flatnonzero((rows > 0) & (probe == 0)):
            if cells.probe_source != "held_out":
                raise InputError(
                    f"{kind} {names[i]!r} has no rows in the probe that evaluation.probe="
                    f"{cells.probe_source} makes. Use evaluation.probe=held_out."
                )
            if counts[0, :, i].max() >= 5:
                raise InputError(
                    f"{kind} {names[i]!r} has no group that can be held out for the probe and "
                    "leave every class another to train on"
                    f"{' in each domain' if by_domain else ''}. Use smaller groups."
                )
            raise InputError(
                f"{kind} {names[i]!r} has {rows[i]} training examples, and needs 5"
                f"{' of one class in one domain' if by_domain else ''} to hold one out "
                "for the probe. For few-shot classes, set evaluation.probe=test, which holds "
                "none out. Or if data.train_per_class is set, raise it."
            )
        for i in np.flatnonzero((rows > 0) & (trained == 0)):
            raise InputError(f"{kind} {names[i]!r} has no training rows outside the probe.")
        for i in np.flatnonzero((rows > 0) & (test == 0)):
            raise InputError(f"{kind} {names[i]!r} has no test rows in this stream.")
