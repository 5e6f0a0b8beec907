"""The steps of one run: the stream's own, or those that its method makes of each task.

A method may choose by the labels in its memory. No weight affects those, so the memory is played
through with labels alone, and every step is known before the first is made.
"""

from typing import Any

import chex
import jax
import numpy as np

from jaxcl.core.state import Batch, State
from jaxcl.engine import hooks, replay
from jaxcl.engine.spec import Run
from jaxcl.methods.arguments import Task
from jaxcl.methods.base import Part
from jaxcl.streams.stream import Batches, TaskStream, in_blocks

_store = jax.jit(replay.store)


def trained_rows(run: Run, task: Task, rows: np.ndarray) -> np.ndarray:
    """Return the rows that a task trains on, given its own."""
    wanted = "the numbers of one or more rows of the data"
    for part in run.traits.parts_with["task_rows"]:
        rows = part.task_rows(task, rows)
        with hooks.must_return(part, "task_rows", wanted, rows):
            rows = np.asarray(rows)
            chex.assert_rank(rows, 1)
            chex.assert_type(rows, int)
            _assert_rows_of(task, rows)
    return rows


def task_batches(run: Run, task: Task, rows: np.ndarray, shuffle: bool) -> Batches:
    """Plan the steps over the `trained_rows`: a part's, or else the usual epochs."""
    if run.traits.composes_batches:
        (part,) = run.traits.parts_with["task_batches"]
        batches = _checked(part, task, part.task_batches(task, rows))
    else:
        batches = task.epochs_over(rows, shuffle)
    tables: Any = jax.tree.map(lambda a: np.repeat(a, run.method.repeats, 0), vars(batches))
    return Batches(**tables)


def _checked(part: Part, task: Task, batches: Batches) -> Batches:
    """Refuse rows and slots that do not exist, for which a device would take the nearest."""
    wanted = f"Batches of [steps, {task.batch_size}], with rows of the data and slots in use"
    tables = vars(batches) if isinstance(batches, Batches) else batches
    with hooks.must_return(part, "task_batches", wanted, tables):
        chex.assert_shape(jax.tree.leaves(tables), (len(batches.index), task.batch_size))
        _assert_rows_of(task, batches.index)
        if batches.slot is not None:
            chex.assert_scalar_in(int(batches.slot.max(initial=-1)), -1, len(task.stored) - 1)
    index, slot = jax.tree.map(lambda a: a.astype(np.int32), (batches.index, batches.slot))
    return Batches(index, batches.valid.astype(bool), slot)


def _assert_rows_of(task: Task, rows: np.ndarray) -> None:
    for row in rows.min(), rows.max():
        chex.assert_scalar_in(int(row), 0, len(task.y) - 1)


def passes(run: Run, epochs: int) -> int:
    """Count the updates in a row that are made on one mini-batch."""
    return run.method.repeats * (epochs if run.online else 1)


def last_pass(run: Run, epochs: int, step: np.ndarray) -> np.ndarray:
    """Mark those of these updates, counted from 0, that are the last on their mini-batch."""
    return (step + 1) % passes(run, epochs) == 0


def positions(run: Run, step: np.ndarray, steps: int) -> np.ndarray | None:
    """Return `engine.step`'s positions, [updates, 2], within a task that has `steps`."""
    return None if run.online else np.stack([step, np.full_like(step, steps)], 1).astype(np.int32)


class BatchPlan:
    """The batches of each task, and the step at which it ends. `stream` is the run's seed's."""

    def __init__(self, run: Run, stream: TaskStream):
        self.run = run
        self.stream = stream
        self._stored = [np.zeros(0, np.int32)] * stream.tasks
        planned = run.traits.plans_tasks
        self.task_end = self._play_through() if planned else stream.task_end * run.method.repeats

    def batches(self, task: int) -> Batches:
        shuffle = self.stream.settings.scenario != "arrival"
        return task_batches(self.run, self._task(task), self._trained_rows(task), shuffle)

    def counts(self, task: int) -> np.ndarray:
        """Count the rows that a task trains on, [classes], without those of the memory."""
        dataset = self.stream.dataset
        labels = dataset.train.y[self._trained_rows(task)]
        return np.bincount(labels, minlength=dataset.classes).astype(np.int32)

    def offered(self, task: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the task's own rows, padded to one length, and which of them are real."""
        rows = self.stream.rows(task)
        width = self.stream.largest_task
        return in_blocks(rows, width)[0], np.arange(width) < len(rows)

    def _task(self, number: int) -> Task:
        stream = self.stream
        return Task(
            number=number,
            seed=stream.seed,
            epochs=stream.epochs(number),
            batch_size=stream.batch_size,
            y=stream.dataset.train.y,
            stored=self._stored[number],
            stream=stream.settings,
            task_of_row=stream.task_of_rows,
            drop_last=stream.settings.drop_last,
        )

    def _trained_rows(self, task: int) -> np.ndarray:
        return trained_rows(self.run, self._task(task), self.stream.rows(task))

    def _play_through(self) -> np.ndarray:
        """Find each task's last step, and the labels that the memory holds at its start."""
        run = self.run
        ends = [0]
        none = np.zeros(run.network.classes, bool)
        memory = replay.empty_memory(run, np.int32(0))  # type: ignore[arg-type]
        state = State(None, None, None, None, memory, {}, none, none, 0)  # type: ignore[arg-type]
        for task in range(self.stream.tasks):
            ends.append(ends[-1] + len(self.batches(task).index))
            if state.memory is not None and task + 1 < self.stream.tasks:
                rows, valid = self.offered(task)
                y: Any = self.stream.dataset.train.y[rows].astype(np.int32)
                state = _store(run, state.replace(step=ends[-1], task=task), Batch(y, y, valid))  # type: ignore[arg-type]
                self._stored[task + 1] = stored_labels(state)
        return np.array(ends[1:])


def stored_labels(state: State) -> np.ndarray:
    """Read the labels in the memory, [slots in use]."""
    if state.memory is None:
        return np.zeros(0, np.int32)
    return np.asarray(state.memory.rows["y"])[: int(state.memory.size)]
