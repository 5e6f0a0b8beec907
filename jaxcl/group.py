"""Runs of one method that train in step with each other: the host's side of the programs."""

import dataclasses
import math
import uuid
from collections.abc import Sequence
from typing import Self

import jax
import numpy as np

from jaxcl import checkpoints, programs
from jaxcl.data.stream import in_blocks
from jaxcl.evaluation import block_size
from jaxcl.experiment import Experiment
from jaxcl.programs import Examples, Log, Schedule
from jaxcl.trace import Record
from jaxcl.workdir import Workdir

LONGEST_CHUNK = 256


@dataclasses.dataclass(frozen=True)
class DeviceData:
    """Placed on the device once, for all groups."""

    train: Examples
    test: Examples

    @classmethod
    def of(cls, experiment: Experiment) -> Self:
        dataset = experiment.stream.dataset
        return cls(*jax.device_put((tuple(dataset.train), tuple(dataset.test))))


class Group:
    """`records` are all new, or all point to the same checkpoint."""

    def __init__(
        self, experiment: Experiment, data: DeviceData, workdir: Workdir, records: Sequence[Record]
    ):
        self.records, self.method = list(records), records[0].method
        self.step = len(records[0].loss)
        self._experiment, self._data, self._workdir = experiment, data, workdir
        self._stream = stream = experiment.stream
        self._runs = programs.stack([experiment.run(self.method, r.seed) for r in records])
        self._probes = [stream.probe(record.seed) for record in records]
        self._probe = jax.device_put(np.stack([self._blocks(probe) for probe in self._probes]))
        self._probe_rows = experiment.probe_rows()
        example = stream.dataset.train.x[0]
        if self.step:
            self._states = checkpoints.restore(
                workdir.checkpoint(self.method, records[0].checkpoint),
                programs.state_shapes(self._runs, example),
                [record.checkpoint_row for record in records],
            )
        else:
            self._states = programs.init(self._runs, example)
        self._start_task()

    @property
    def training(self) -> bool:
        return any(record.status == "unfinished" for record in self.records)

    def advance(self, steps: int) -> None:
        """One compiled call of at most `steps` steps, and then the task's end if it has come."""
        end = int(self._stream.task_end[self.task])
        steps = min(steps, end - self.step, LONGEST_CHUNK)
        # Lines past the last step are never read. They only give every call the same shapes.
        lines = np.minimum(np.arange(LONGEST_CHUNK), steps - 1) + self.step
        own = lines - (end - len(self._valid))
        schedule = Schedule(steps, self._valid[own], self._last_pass[own], self._probe_rows[lines])
        self._states, log = programs.chunk(
            self._runs, self._states, self._data.train, self._index[:, own], self._probe, schedule
        )
        log, evaluated = jax.device_get(log), self._probe_rows[lines[:steps]] > 0
        self.records = [
            _extended(record, Log(log.loss[i], log.correct[i], log.finite[i]), evaluated)
            for i, record in enumerate(self.records)
        ]
        self.step += steps
        if self.step == end:
            self._end_task()

    def save(self) -> None:
        """Write a checkpoint, point the traces to it, and only then drop the one before."""
        previous, name = self.records[0].checkpoint, f"step-{self.step}-{uuid.uuid4().hex[:8]}"
        checkpoints.save(self._workdir.checkpoint(self.method, name), self._states)
        self.records = [
            record.replace(checkpoint=name, checkpoint_row=row)
            for row, record in enumerate(self.records)
        ]
        for record in self.records:
            self._workdir.write_record(record)
        if previous:
            self._workdir.discard_checkpoint(self.method, previous)

    def _start_task(self) -> None:
        stream = self._stream
        self.task = task = int(np.searchsorted(stream.task_end, self.step + 1))
        self._rows = np.stack([stream.rows(task, probe) for probe in self._probes])
        self._index = np.stack(
            [
                stream.index(r.seed, task, rows)
                for r, rows in zip(self.records, self._rows, strict=True)
            ]
        )
        self._valid, self._last_pass = stream.valid(task), stream.last_pass(task)

    def _end_task(self) -> None:
        stream, last = self._stream, self.task == self._stream.tasks - 1
        rows = int(stream.rows_so_far(stream.test_per_class)[self.task])
        test = self._blocks(stream.test())
        correct = programs.test(self._runs, self._states, self._data.test, test, rows)
        for i, record in enumerate(self.records):
            if record.status == "unfinished":
                self.records[i] = record.replace(
                    test_correct=np.concatenate([record.test_correct, correct[i, None]]),
                    status="done" if last else "unfinished",
                )
        if not stream.online:
            widest = stream.task_size.max()
            index = np.concatenate([in_blocks(rows, widest) for rows in self._rows])
            valid = np.arange(widest) < stream.task_size[self.task]
            self._states = programs.end_task(
                self._runs, self._states, self._data.train, index, valid
            )
        if not last:
            self._start_task()

    def _blocks(self, rows: np.ndarray) -> np.ndarray:
        per_task = math.ceil(len(rows) / self._stream.tasks)
        return in_blocks(rows, block_size(self._experiment.network, per_task))


def _extended(record: Record, log: Log, evaluated: np.ndarray) -> Record:
    """`record` after one more chunk. A diverged run's trace ends with the step that failed."""
    if record.status != "unfinished":
        return record
    healthy = np.isfinite(log.loss[: len(evaluated)])
    healthy[-1] &= bool(log.finite)
    good = len(healthy) if healthy.all() else int(healthy.argmin())
    lines = np.flatnonzero(evaluated[:good])
    return record.replace(
        loss=np.concatenate([record.loss, log.loss[: min(good + 1, len(healthy))]]),
        step=np.concatenate([record.step, len(record.loss) + lines + 1]),
        probe_correct=np.concatenate([record.probe_correct, log.correct[lines]]),
        status="unfinished" if healthy.all() else "diverged",
    )
