"""Assign the training examples to tasks: by a plan, or as the data says."""

import functools

import numpy as np

from jaxcl.data.dataset import rank_in_class
from jaxcl.errors import InputError
from jaxcl.streams import settings
from jaxcl.streams.cells import Cells
from jaxcl.streams.plans import Plan
from jaxcl.streams.purposes import Purpose, generator
from jaxcl.utils import limits


class PlannedDivision:
    """Each visit takes an equal part of its cell, less the share `blur`, which goes elsewhere."""

    def __init__(self, cells: Cells, plan: Plan, blur: float):
        limits.check_tasks(len(plan), cells.count)
        if blur and len(plan) == 1:
            raise InputError("stream.blur moves rows to other tasks, and there is only one task.")
        self._cells, self._longest = cells, max(map(len, plan))
        self._task = np.repeat(np.arange(len(plan)), list(map(len, plan)))
        self._cell = cell = np.concatenate(plan)
        rows, visits = cells.trained_size[cell], np.bincount(cell)[cell]
        if (short := (visits > 1) & (rows < visits)).any():
            name = cells.dataset.class_names[cell[short.argmax()]]
            raise InputError(
                f"Class {name!r} has {rows[short][0]} rows to train on, too few for "
                f"{visits[short][0]} visits."
            )
        self._part = rows // visits + (rank_in_class(cell) < rows % visits)
        # Rounding is carried over from each part to the next.
        moved = np.diff(np.floor(blur * np.cumsum(self._part) + 1e-9), prepend=0).astype(int)
        self._moved = moved.clip(0, (self._part - 1).clip(0))
        self._most_moved = np.ceil(blur * self._part).astype(int)
        if blur and not self._moved.any():
            raise InputError(f"stream.blur={blur} moves none of the {self._part.sum():,} rows.")
        self.recurring = bool(visits.max() > 1)
        self.task_cells = np.zeros((len(plan), cells.count), bool)
        self.task_cells[self._task, cell] = True
        self.arrival = cell[rank_in_class(cell) == 0]  # The cells, in the order of first visits.

    @functools.cached_property
    def task_size(self) -> np.ndarray:
        return self._counts().sum(1)

    def largest_in_any_order(self) -> int:
        visitors = -(-self._most_moved // max(1, len(self.task_cells) - 1))
        return int(np.sort(self._part)[-self._longest :].sum() + visitors.sum())

    def task_of_rows(self, seed: int, withheld: np.ndarray) -> np.ndarray:
        return deal_rows(self._cells, self._counts(), seed, withheld)

    def _counts(self) -> np.ndarray:
        """[tasks, cells] How many examples of each cell each task gets."""
        counts, others, turn = np.zeros(self.task_cells.shape, int), len(self.task_cells) - 1, 0
        np.add.at(counts, (self._task, self._cell), self._part - self._moved)
        for i in np.flatnonzero(self._moved):
            # The remainder goes round, so that no task always gets them.
            shares = np.bincount((turn + np.arange(self._moved[i])) % others, minlength=others)
            counts[:, self._cell[i]] += np.insert(shares, self._task[i], 0)
            turn += self._moved[i]
        return counts


class GivenDivision:
    """Tasks by the data's ids or, with none, in equal stretches. The same for every seed."""

    recurring = True  # For all that is known.

    def __init__(self, cells: Cells, stream: settings.Stream, withheld: np.ndarray):
        ids, rows = _task_ids_of_run(cells.dataset.train.task, stream.run), len(cells.train)
        if ids is not None:
            task = np.unique(ids, return_inverse=True)[1]
            task = _by_arrival(task) if stream.scenario == "arrival" else task
        elif stream.scenario == "arrival":
            task = np.arange(rows) * stream.tasks // rows
        else:
            raise InputError(
                "stream.scenario=task_ids needs a task for each training row: task_train among "
                "arrays, or a column task in a list of images."
            )
        tasks, task[withheld] = int(task.max()) + 1, -1
        if cells.probe_source == "last_group":  # Its tasks go with it.
            left, task[task >= 0] = np.unique(task[task >= 0], return_inverse=True)
            tasks = max(1, len(left))
        limits.check_tasks(tasks, cells.count)
        self.task_cells = np.zeros((tasks, cells.count), bool)
        self.task_cells[task[task >= 0], cells.train[task >= 0]] = True
        used = np.flatnonzero(self.task_cells.any(0))
        self.arrival = used[np.argsort(self.task_cells.argmax(0)[used], kind="stable")]
        self._task, self.task_size = task, np.bincount(task[task >= 0], minlength=tasks)
        if not self.task_size.all():
            hint = " If its group holds whole tasks, set evaluation.probe=last_group."
            raise InputError(
                f"Task {self.task_size.argmin() + 1} of {tasks} has no rows left once the probe is "
                "held out. Join it with another, or for an order of single rows, give no task ids."
                + ("" if cells.dataset.train.group is None else hint)
            )

    def task_of_rows(self, seed: int, withheld: np.ndarray) -> np.ndarray:
        return self._task


def deal_rows(cells: Cells, counts: np.ndarray, seed: int, withheld: np.ndarray) -> np.ndarray:
    """[examples] Each one's task, or -1 if it is not trained on. `counts` is [tasks, cells]."""
    random, group = generator(seed, Purpose.DEALING), cells.dataset.train.group
    task = np.zeros(len(cells.train), np.min_scalar_type(-len(counts)))
    task[withheld] = -1
    # A visit brings new instances, so it takes whole groups as far as their sizes allow.
    turn = None if group is None else random.permutation(group.max() + 1)[group]
    for cell, rows in enumerate(cells.members):
        rows, tasks = rows[task[rows] == 0], np.repeat(np.arange(len(counts)), counts[:, cell])
        if len(tasks) and tasks[0] != tasks[-1]:
            rows = random.permutation(rows)
            rows = rows if turn is None else rows[np.argsort(turn[rows], kind="stable")]
        task[rows] = tasks if len(tasks) else -1
    return task


def _task_ids_of_run(ids: np.ndarray | None, run: int) -> np.ndarray | None:
    if ids is None:
        return None
    runs = ids.reshape(len(ids), -1)
    if run not in (present := np.flatnonzero(runs[0] >= 0)):
        raise InputError(
            f"stream.run is {run}, and the data has task ids only for run "
            f"{', '.join(map(str, present))}."
        )
    return runs[:, run]


def _by_arrival(task: np.ndarray) -> np.ndarray:
    stretch = np.cumsum(np.diff(task, prepend=task[0]) != 0)
    if stretch[-1] != task.max():
        raise InputError(
            f"With stream.scenario=arrival, the rows of a task must lie together, but "
            f"{task.max() + 1} tasks make {stretch[-1] + 1} stretches. Sort them, or use "
            "stream.scenario=task_ids."
        )
    return stretch
