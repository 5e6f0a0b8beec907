"""The steps of one run: the stream's own, or those that its method makes of each task.

A method may choose by the labels in its memory. No weight affects those, so the memory is played
through with labels alone, and every step is known before the first is made.
"""

from typing import Any

import jax
import numpy as np

from jaxcl.core.state import Batch, State
from jaxcl.engine import hook_checks, replay
from jaxcl.engine.spec import Run
from jaxcl.methods.task import Task
from jaxcl.methods.traits import parts_with
from jaxcl.streams.stream import Batches, Stream, in_blocks

_store = jax.jit(replay.store)


def trained_rows(run: Run, task: Task, rows: np.ndarray) -> np.ndarray:
    """Those that a task trains on, given its own."""
    for part in parts_with(run.method, "task_rows"):
        rows = hook_checks.rows(part, part.task_rows(task, rows), task)
    return rows


def task_batches(run: Run, task: Task, rows: np.ndarray, shuffle: bool) -> Batches:
    """The steps over the `trained_rows`: a part's, or else the usual epochs."""
    composing = parts_with(run.method, "task_batches")
    batches = (
        composing[0].task_batches(task, rows) if composing else task.epochs_over(rows, shuffle)
    )
    if composing:
        batches = hook_checks.batches(composing[0], batches, task)
    tables: Any = jax.tree.map(lambda a: np.repeat(a, run.method.repeats, 0), vars(batches))
    return Batches(**tables)


def passes(run: Run, epochs: int) -> int:
    """The updates in a row that are made on one mini-batch."""
    return run.method.repeats * (epochs if run.online else 1)


def last_pass(run: Run, epochs: int, step: np.ndarray) -> np.ndarray:
    """Whether each of these updates, counted from 0, is the last on its mini-batch."""
    return (step + 1) % passes(run, epochs) == 0


def positions(run: Run, step: np.ndarray, steps: int) -> np.ndarray | None:
    """[steps, 2] As `engine.step` takes them, for these updates of a task that has `steps`."""
    return None if run.online else np.stack([step, np.full_like(step, steps)], 1).astype(np.int32)


class BatchPlan:
    def __init__(self, run: Run, stream: Stream):
        """`stream` is that of the run's seed."""
        self.stream, self.run = stream, run
        self._stored = [np.zeros(0, np.int32)] * stream.tasks
        planned = run.traits.plans_tasks
        self.task_end = self._play_through() if planned else stream.task_end * run.method.repeats

    def batches(self, task: int) -> Batches:
        shuffle = self.stream.settings.scenario != "arrival"
        return task_batches(self.run, self._task(task), self._trained_rows(task), shuffle)

    def counts(self, task: int) -> np.ndarray:
        """[classes] The rows that a task trains on, less those of the memory."""
        dataset, rows = self.stream.dataset, self._trained_rows(task)
        return np.bincount(dataset.train.y[rows], None, dataset.classes).astype(np.int32)

    def offered(self, task: int) -> tuple[np.ndarray, np.ndarray]:
        """The task's own rows, padded to one length, and which of them are real."""
        rows, width = self.stream.rows(task), self.stream.largest_task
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
        run, ends, none = self.run, [0], np.zeros(self.run.network.classes, bool)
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
    """[slots in use]"""
    if state.memory is None:
        return np.zeros(0, np.int32)
    return np.asarray(state.memory.rows["y"])[: int(state.memory.size)]
