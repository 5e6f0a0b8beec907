"""Si-Blurry (Moon et al., arXiv 2308.09303): blurry tasks whose classes and sizes are random.

Each class has one home task, which is scored on it. A disjoint class arrives there whole. A blurry
class gives the share `blur` of its examples to a pool, which is dealt to all tasks.

The authors' sampler takes from each task as many examples as it later deals to it, which can be
all that its blurry classes have. Here every blurry class gives the same share, so that no task is
scored on a class that it has not trained on.
"""

import numpy as np

from jaxcl.errors import InputError
from jaxcl.streams import settings
from jaxcl.streams.cells import Cells
from jaxcl.streams.division import deal_rows
from jaxcl.streams.purposes import Purpose, generator
from jaxcl.utils import limits

_SLACK = 1e-9  # Or 0.29 × 100 would be rounded down to 28.


class SiBlurryDivision:
    """The tasks of one seed. Whether the settings are refused does not depend on the seed."""

    recurring = False  # No class is scored in two tasks.

    def __init__(self, cells: Cells, stream: settings.Stream, seed: int):
        self._cells, self._blur, size = cells, stream.blur, cells.trained_size
        order = generator(seed, Purpose.CLASSES).permutation(np.flatnonzero(size))
        disjoint = int(stream.disjoint * len(order) + _SLACK)
        _check(stream, size[order], len(order) - disjoint)
        limits.check_tasks(stream.tasks, cells.count)

        home = _home_tasks(len(order), disjoint, stream.tasks, generator(seed, Purpose.CUTS))
        self.task_cells = np.zeros((stream.tasks, cells.count), bool)
        self.task_cells[home, order] = True
        self.arrival = order[np.argsort(home, kind="stable")]

        blurry, pooled = order[disjoint:], np.zeros_like(size)
        pooled[blurry] = _pooled_rows(size[blurry], stream.blur)
        random = generator(seed, Purpose.POOL)
        pool = random.permutation(np.repeat(np.arange(cells.count), pooled))
        self._counts = self.task_cells * (size - pooled)  # [tasks, cells]
        np.add.at(self._counts, (_cut_at_random(len(pool), stream.tasks, random), pool), 1)
        self.task_size = self._counts.sum(1)

    def largest_in_any_order(self) -> int:
        """A task may get everything but what one small class keeps in each of the others."""
        size = self._cells.trained_size[self.arrival]
        kept = np.maximum(size - np.ceil(self._blur * size), 1)
        return int(size.sum() - np.sort(kept)[: len(self.task_cells) - 1].sum())

    def task_of_rows(self, seed: int, withheld: np.ndarray) -> np.ndarray:
        return deal_rows(self._cells, self._counts, seed, withheld)


def _cut_at_random(items: int, tasks: int, random: np.random.Generator) -> np.ndarray:
    """[items] Each one's task. Cuts may coincide, as the authors' do, and leave a task none."""
    cuts = np.sort(random.integers(max(items, 1), size=tasks - 1))
    return np.searchsorted(cuts, np.arange(items), side="right")


def _home_tasks(classes: int, disjoint: int, tasks: int, random: np.random.Generator) -> np.ndarray:
    """[classes] Each one's task, with the `disjoint` classes first. Every task has a class."""
    kinds = disjoint, classes - disjoint
    home = np.concatenate([_cut_at_random(count, tasks, random) for count in kinds])
    # An empty task takes a spare class. Drawing anew might never end with about a class a task.
    occupied, first = np.unique(home, return_index=True)
    empty, spare = np.delete(np.arange(tasks), occupied), np.delete(np.arange(classes), first)
    home[random.choice(spare, len(empty), replace=False)] = empty
    return home


def _pooled_rows(size: np.ndarray, blur: float) -> np.ndarray:
    """How many rows each class gives. Rounding is carried over, and each class keeps a row."""
    so_far = np.floor(blur * np.cumsum(size) + _SLACK).astype(int)
    return np.minimum(np.diff(so_far, prepend=0), size - 1)


def _check(stream: settings.Stream, size: np.ndarray, blurry: int) -> None:
    """`size` has the training rows of each class, and `blurry` of the classes are blurry."""
    if stream.tasks == 1:
        raise InputError("stream.scenario=si_blurry needs two tasks or more; stream.tasks is 1.")
    if stream.tasks > len(size):
        raise InputError(
            f"stream.tasks is {stream.tasks}, but the data has only {len(size)} classes to train "
            "on, and each task needs one of its own."
        )
    if not blurry:
        return  # Any blur will do, so that a sweep of stream.disjoint can go up to 1.
    if not stream.blur:
        raise InputError(
            "stream.scenario=si_blurry needs stream.blur, which is 0. Set stream.blur=0.1 as in "
            "the published protocol, or stream.disjoint=1 for random tasks that are not blurry."
        )
    largest = np.sort(size)[-blurry:]
    if not _pooled_rows(largest, stream.blur).any():
        raise InputError(
            f"stream.blur={stream.blur} moves none of the blurry classes' rows, of which there are "
            f"at most {largest.sum():,}. Raise it, or lower stream.disjoint."
        )
