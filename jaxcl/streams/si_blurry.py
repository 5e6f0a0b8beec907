"""Si-Blurry (Moon et al., arXiv 2308.09303): blurry tasks whose classes and sizes are random.

Each class has one home task, which is scored on it. A disjoint class arrives there whole. A blurry
class gives the share `blur` of its examples to a pool, which is dealt to all tasks.

The authors' sampler takes from each task as many examples as it later deals to it, which can be
all that its blurry classes have. Here every blurry class gives the same share, so that no task is
scored on a class that it has not trained on.
"""

import numpy as np

from jaxcl.errors import InputError
from jaxcl.streams.cells import Cells
from jaxcl.streams.division import SLACK, Division, dealer, share_of
from jaxcl.streams.purposes import StreamPurpose, generator
from jaxcl.streams.settings import Stream
from jaxcl.utils import bounds


def divide(cells: Cells, stream: Stream, seed: int) -> Division:
    """Make the tasks of one seed. Whether the settings are refused does not depend on the seed."""
    size = cells.trained_size
    order = generator(seed, StreamPurpose.CLASSES).permutation(np.flatnonzero(size))
    disjoint = int(stream.disjoint * len(order) + SLACK)
    blurry = order[disjoint:]
    _check(stream, size[order], len(blurry))
    bounds.check_tasks(stream.tasks, cells.count)

    home = _home_tasks(len(order), disjoint, stream.tasks, generator(seed, StreamPurpose.CUTS))
    task_cells = np.zeros((stream.tasks, cells.count), bool)
    task_cells[home, order] = True
    arrival = order[np.argsort(home, kind="stable")]

    pooled = np.zeros_like(size)
    pooled[blurry] = share_of(size[blurry], stream.blur)
    random = generator(seed, StreamPurpose.POOL)
    pool = random.permutation(np.repeat(np.arange(cells.count), pooled))
    counts = task_cells * (size - pooled)
    np.add.at(counts, (_cut_at_random(len(pool), stream.tasks, random), pool), 1)

    # A task may get everything but what one small class keeps in each of the others.
    kept = np.maximum(size - np.ceil(stream.blur * size), 1)[order]
    largest = int(size.sum() - np.sort(kept)[: stream.tasks - 1].sum())
    return Division(task_cells, counts.sum(1), arrival, largest, False, dealer(cells, counts))


def _cut_at_random(items: int, tasks: int, random: np.random.Generator) -> np.ndarray:
    """Give each of `[items]` a task. Cuts may coincide, as the authors' do, leaving a task none."""
    cuts = np.sort(random.integers(max(items, 1), size=tasks - 1))
    return np.searchsorted(cuts, np.arange(items), side="right")


def _home_tasks(classes: int, disjoint: int, tasks: int, random: np.random.Generator) -> np.ndarray:
    """Give each of `[classes]`, the `disjoint` ones first, a task. Every task gets a class."""
    kinds = disjoint, classes - disjoint
    home = np.concatenate([_cut_at_random(count, tasks, random) for count in kinds])
    # An empty task takes a spare class. Drawing anew might never end with about a class a task.
    occupied, first = np.unique(home, return_index=True)
    empty = np.delete(np.arange(tasks), occupied)
    spare = np.delete(np.arange(classes), first)
    home[random.choice(spare, len(empty), replace=False)] = empty
    return home


def _check(stream: Stream, size: np.ndarray, blurry: int) -> None:
    """Refuse settings that do not suit classes of `size` rows, of which `blurry` are blurry."""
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
    if not share_of(largest, stream.blur).any():
        raise InputError(
            f"stream.blur={stream.blur} moves none of the blurry classes' rows, of which there are "
            f"at most {largest.sum():,}. Raise it, or lower stream.disjoint."
        )
