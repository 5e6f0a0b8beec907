"""The steps of one run: the stream's own, or those that its method makes of each task.

A method may choose by the labels in its memory. No weight affects those, so the memory is played
through with labels alone, and every step is known before the first is made.
"""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from jaxcl import engine
from jaxcl.core import replay_buffer
from jaxcl.core.replay_buffer import ReplayBuffer
from jaxcl.core.state import Batch
from jaxcl.engine.spec import Run
from jaxcl.methods.arguments import Task
from jaxcl.methods.base import Method
from jaxcl.streams.stream import Batches, Stream, in_blocks


@jax.jit
def _remember(
    run: Run, stored: ReplayBuffer, y: Array, valid: Array, step: Array, task: Array
) -> ReplayBuffer:
    return engine.remember(run, stored, Batch(y, y, valid), step, task)


def steps(method: Method, task: Task, rows: np.ndarray, usual: Callable[[], Batches]) -> Batches:
    """A task's batches: a part's, or else the `usual` ones. `rows` are those that are kept."""
    own = (part.batches(task, rows) for part in method.using("batches"))
    batches = next((each for each in own if each is not None), None) or usual()
    tables = vars(batches).values()
    return Batches(*(a if a is None else np.repeat(a, method.repeats, 0) for a in tables))  # type: ignore[arg-type]


def kept(method: Method, task: Task, rows: np.ndarray) -> np.ndarray:
    return functools.reduce(lambda rows, part: part.keep(task, rows), method.using("keep"), rows)


class BatchPlan:
    def __init__(self, run: Run, stream: Stream):
        """`stream` is that of the run's seed."""
        self.stream, self._run = stream, run
        self._stored = [np.zeros(0, np.int32)] * stream.tasks
        planned = run.method.uses("keep", "batches")
        self.task_end = self._play_through() if planned else stream.task_end * run.method.repeats

    def batches(self, task: int) -> Batches:
        rows = self._kept(task)
        usual = functools.partial(self.stream.batches, task, rows)
        return steps(self._run.method, self._task(task), rows, usual)

    def last_pass(self, step: np.ndarray) -> np.ndarray:
        """Whether each of these updates, counted from 0, is the last on its mini-batch."""
        settings = self.stream.settings
        passes = self._run.method.repeats * (settings.epochs if settings.online else 1)
        return (step + 1) % passes == 0

    def counts(self, task: int) -> np.ndarray:
        """[classes] The rows that a task trains on, less those of the memory."""
        dataset = self.stream.dataset
        return np.bincount(dataset.train.y[self._kept(task)], None, dataset.classes).astype("i4")

    def offered(self, task: int) -> tuple[np.ndarray, np.ndarray]:
        """The task's own rows, padded to one length, and which of them are real."""
        rows, width = self.stream.rows(task), self.stream.largest_task
        return in_blocks(rows, width)[0], np.arange(width) < len(rows)

    def _task(self, task: int) -> Task:
        stream, stored = self.stream, self._stored[task]
        y = stream.dataset.train.y
        return Task(task, stream.seed, stream.epochs(task), stream.batch_size, y, stored, stream)

    def _kept(self, task: int) -> np.ndarray:
        return kept(self._run.method, self._task(task), self.stream.rows(task))

    def _play_through(self) -> np.ndarray:
        run, ends, label = self._run, [0], np.int32(0)
        stored = (
            replay_buffer.init({"x": label, "y": label}, run.memory_size)
            if run.replay_rows
            else None
        )
        for task in range(self.stream.tasks):
            ends.append(ends[-1] + len(self.batches(task).index))
            if stored is not None and task + 1 < self.stream.tasks:
                rows, valid = self.offered(task)
                y = self.stream.dataset.train.y[rows].astype(np.int32)
                stored = _remember(run, stored, y, valid, ends[-1], task)
                self._stored[task + 1] = np.asarray(stored.rows["y"])[: int(stored.size)]
        return np.array(ends[1:])
