"""Divide the training examples among tasks: by the plan that the config makes, or as the data says.

A plan lists the cells (classes, or classes in a domain) that each task visits. A cell that is
visited several times arrives in as many parts.
"""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jaxcl.data.dataset import rank_in_class
from jaxcl.data.labels import as_whole, normalise_accents
from jaxcl.errors import InputError, unknown
from jaxcl.streams.cells import Cells
from jaxcl.streams.purposes import StreamPurpose, generator
from jaxcl.streams.settings import Order, Stream
from jaxcl.utils import bounds

SLACK = 1e-9  # Or 0.29 × 100 would be rounded down to 28.


class Division(NamedTuple):
    """Which examples each task trains on, and which cells it is scored on."""

    task_cells: np.ndarray  # [tasks, cells] bool
    task_size: np.ndarray  # [tasks] The number of examples that each trains on.
    arrival: np.ndarray  # The cells, in the order of their first tasks.
    largest: int  # The most examples that a task could get with any seed's order.
    recurring: bool  # Whether a cell may be scored in two tasks.
    task_of_rows: Callable[[int], np.ndarray]  # For a seed: [examples], -1 if not trained on.


def by_plan(cells: Cells, stream: Stream, seed: int) -> Division:
    """Give each visit an equal part of its cell, less the share `blur`, which goes elsewhere."""
    plan = _plan(cells, stream, seed)
    bounds.check_tasks(len(plan), cells.count)
    if stream.blur and len(plan) == 1:
        raise InputError("stream.blur moves rows to other tasks, and there is only one task.")
    task = np.repeat(np.arange(len(plan)), list(map(len, plan)))  # [visits], as the next three.
    cell = np.concatenate(plan)
    part = _parts(cells, cell)
    moved = share_of(part, stream.blur)
    if stream.blur and not moved.any():
        raise InputError(f"stream.blur={stream.blur} moves none of the {part.sum():,} rows.")

    task_cells = np.zeros((len(plan), cells.count), bool)
    task_cells[task, cell] = True
    counts = np.zeros(task_cells.shape, int)
    np.add.at(counts, (task, cell), part - moved)
    others = max(1, len(plan) - 1)
    turn = 0  # The remainders go round, so that no task always gets them.
    for i in np.flatnonzero(moved):
        shares = np.bincount((turn + np.arange(moved[i])) % others, minlength=others)
        counts[:, cell[i]] += np.insert(shares, task[i], 0)
        turn += moved[i]

    most_own = np.sort(part)[-max(map(len, plan)) :].sum()
    most_received = np.ceil(np.ceil(stream.blur * part) / others).sum()
    arrival = cell[rank_in_class(cell) == 0]
    largest = int(most_own + most_received)
    recurring = len(arrival) < len(cell)
    return Division(task_cells, counts.sum(1), arrival, largest, recurring, dealer(cells, counts))


def as_given(cells: Cells, stream: Stream) -> Division:
    """Follow the data's task ids or, with none, cut equal stretches. All seeds share the result."""
    task = _given_tasks(cells, stream)
    tasks = int(task.max()) + 1
    task[cells.withheld_rows(0)] = -1
    trained = task >= 0
    if cells.probe_source == "last_group":  # Its tasks go with it.
        left, task[trained] = np.unique(task[trained], return_inverse=True)
        tasks = max(1, len(left))
    bounds.check_tasks(tasks, cells.count)
    size = np.bincount(task[trained], minlength=tasks)
    if not size.all():
        hint = " If its group holds whole tasks, set evaluation.probe=last_group."
        raise InputError(
            f"Task {size.argmin() + 1} of {tasks} has no rows left once the probe is "
            "held out. Join it with another, or for an order of single rows, give no task ids."
            + ("" if cells.dataset.train.group is None else hint)
        )
    task_cells = np.zeros((tasks, cells.count), bool)
    task_cells[task[trained], cells.train[trained]] = True
    used = np.flatnonzero(task_cells.any(0))
    arrival = used[np.argsort(task_cells.argmax(0)[used], kind="stable")]
    return Division(task_cells, size, arrival, int(size.max()), True, lambda seed: task)


def share_of(sizes: np.ndarray, share: float) -> np.ndarray:
    """Take a share of each size, and leave each a row. Rounding is carried over to the next."""
    so_far = np.floor(share * np.cumsum(sizes) + SLACK).astype(int)
    return np.minimum(np.diff(so_far, prepend=0), np.maximum(sizes - 1, 0))


def dealer(cells: Cells, counts: np.ndarray) -> Callable[[int], np.ndarray]:
    """Make a `task_of_rows` that deals `[tasks, cells]` examples of each cell to each task."""
    counts = counts.astype(np.min_scalar_type(counts.max()))  # There may be 10**8 of them.
    group = cells.dataset.train.group

    def task_of_rows(seed: int) -> np.ndarray:
        random = generator(seed, StreamPurpose.DEALING)
        task = np.zeros(len(cells.train), np.min_scalar_type(-len(counts)))
        task[cells.withheld_rows(seed)] = -1
        # A visit brings new instances, so it takes whole groups as far as their sizes allow.
        turn = None if group is None else random.permutation(group.max() + 1)[group]
        for cell, members in enumerate(cells.members):
            rows = members[task[members] == 0]
            tasks = np.repeat(np.arange(len(counts)), counts[:, cell])
            if len(tasks) and tasks[0] != tasks[-1]:
                rows = random.permutation(rows)
                rows = rows if turn is None else rows[np.argsort(turn[rows], kind="stable")]
            task[rows] = tasks if len(tasks) else -1
        return task

    return task_of_rows


def _given_tasks(cells: Cells, stream: Stream) -> np.ndarray:
    """Number each training example's task from 0: `[examples]`."""
    ids = cells.dataset.train.task
    if ids is None and stream.scenario == "arrival":
        return np.arange(len(cells.train)) * stream.tasks // len(cells.train)
    if ids is None:
        raise InputError(
            "stream.scenario=task_ids needs a task for each training row: task_train among "
            "arrays, or a column task in a list of images."
        )
    by_run = ids.reshape(len(ids), -1)
    runs = np.flatnonzero(by_run[0] >= 0)
    if stream.run not in runs:
        raise InputError(
            f"stream.run is {stream.run}, and the data has task ids only for run "
            f"{', '.join(map(str, runs))}."
        )
    _, task = np.unique(by_run[:, stream.run], return_inverse=True)
    if stream.scenario != "arrival":
        return task
    stretch = np.cumsum(np.diff(task, prepend=task[0]) != 0)
    if stretch[-1] != task.max():
        raise InputError(
            f"With stream.scenario=arrival, the rows of a task must lie together, but "
            f"{task.max() + 1} tasks make {stretch[-1] + 1} stretches. Sort them, or use "
            "stream.scenario=task_ids."
        )
    return stretch


def _parts(cells: Cells, cell: np.ndarray) -> np.ndarray:
    """Count the examples that each of `[visits]` to a cell brings. Earlier ones get any extra."""
    rows = cells.trained_size[cell]
    visits = np.bincount(cell)[cell]
    short = (visits > 1) & (rows < visits)
    if short.any():
        i = short.argmax()
        raise InputError(
            f"Class {cells.dataset.class_names[cell[i]]!r} has {rows[i]} rows to train on, "
            f"too few for {visits[i]} visits."
        )
    return rows // visits + (rank_in_class(cell) < rows % visits)


def _plan(cells: Cells, stream: Stream, seed: int) -> list[np.ndarray]:
    """List the cells that each task visits. The seed matters only to an order that is shuffled."""
    dataset = cells.dataset
    if stream.by_domain:
        by_domain = np.arange(cells.count).reshape(cells.domains, -1)
        order = _order("domain", stream.domain_order, dataset.domain_names, seed)
        return [by_domain[d] for d in order if cells.size[by_domain[d]].any()]
    if stream.task_classes is not None:
        return [_numbers("class", task, dataset.class_names) for task in stream.task_classes]
    order = _order("class", stream.class_order, dataset.class_names, seed)
    classes = len(order)
    if classes * stream.visits > max(len(cells.train), 10**6):  # Before they are allocated.
        raise InputError(f"stream.visits={stream.visits} makes more visits than there are rows.")
    sizes = _visits_per_task(stream, classes)
    # Classes first come in their order. They return at random times, after the first task.
    random = generator(seed if stream.shuffled else 0, StreamPurpose.VISITS)
    first_times = np.arange(classes, dtype=float)
    earliest = np.maximum(first_times, min(sizes[0], classes) - 1)
    later_times = random.uniform(earliest, classes, (stream.visits - 1, classes))
    by_time = np.argsort(np.append(first_times, later_times), kind="stable")
    return np.split(np.tile(order, stream.visits)[by_time], np.cumsum(sizes)[:-1])


def _order(kind: str, order: Order, names: Sequence[str], seed: int) -> np.ndarray:
    if order == "shuffled":
        return generator(seed, StreamPurpose.CLASSES).permutation(len(names))
    return np.arange(len(names)) if order == "natural" else _numbers(kind, order, names)


def _numbers(kind: str, given: Iterable[str | int], names: Sequence[str]) -> np.ndarray:
    """Look classes or domains up by name or, unless some name is itself a number, by index."""
    places = {name: place for place, name in enumerate(names)}
    if not any(as_whole(name).isdecimal() for name in names):
        places |= {str(place): place for place in range(len(names))}
    wanted = [normalise_accents(str(item)) for item in given]
    for name in wanted:
        if name not in places:
            raise unknown(kind, name, names)
    numbers = [places[name] for name in wanted]
    number, count = collections.Counter(numbers).most_common(1)[0]
    if count > 1:
        raise InputError(f"The {kind} {names[number]!r} is more than once in {','.join(wanted)}.")
    return np.array(numbers)


def _visits_per_task(stream: Stream, classes: int) -> list[int]:
    """Count the visits in each task. If they do not divide, the first tasks get one more."""
    has = f"{classes} classes" + (f" in {stream.visits} visits each" if stream.visits > 1 else "")
    if not isinstance(stream.class_order, str):
        has += " in stream.class_order"
    first = stream.first_task_classes or 0
    if first > classes:
        raise InputError(f"stream.first_task_classes is {first}, and the data has only {has}.")
    base = [first] if first else []
    rest = classes * stream.visits - first
    counts = stream.classes_per_task
    if counts is None:
        later = stream.tasks - len(base)
        if not first and later > rest:
            raise InputError(
                f"stream.tasks is {stream.tasks}, but the data has only {has}, "
                "and each task needs one of its own."
            )
        if later > rest or (rest and not later):
            raise InputError(
                f"The data's {has} cannot make a first task of {first} (stream.first_task_classes) "
                f"and {later} more (stream.tasks is {stream.tasks})."
            )
        return base + [rest // later + (i < rest % later) for i in range(later)]
    if len(counts) == 1:
        return base + [min(counts[0], rest - start) for start in range(0, rest, counts[0])]
    if sum(counts) != rest:
        after = f" after a first task of {first}" if first else ""
        raise InputError(
            f"stream.classes_per_task adds up to {sum(counts)}{after}, and the data has {has}."
        )
    return [*base, *counts]
