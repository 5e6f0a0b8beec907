"""Runs that train in step with each other: the host's side of the programs. It does no I/O.

With shuffled classes their tasks may end at different steps. A chunk then stops at the first end.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from jaxcl import engine, programs
from jaxcl.cursor import LONGEST_CHUNK, Cursor
from jaxcl.data.dataset import Dataset
from jaxcl.engine import Run
from jaxcl.experiment import Experiment
from jaxcl.programs import Examples, Log, Rows
from jaxcl.run_axis import Layout
from jaxcl.state import State
from jaxcl.trace import Record


@dataclasses.dataclass(frozen=True)
class DeviceData:
    train: Examples
    test: Examples

    @classmethod
    def of(cls, dataset: Dataset, layout: Layout) -> Self:
        return cls(*layout.replicate((tuple(dataset.train), tuple(dataset.test))))


class Wave:
    """`runs` differ only in their leaves, and their `records` all stand at the same step."""

    def __init__(
        self,
        experiment: Experiment,
        layout: Layout,
        data: DeviceData,
        runs: Sequence[Run],
        records: Sequence[Record],
        states: Sequence[State] = (),
    ):
        self.records, self.step = list(records), len(records[0].loss)
        self._layout, self._data, self._runs = layout, data, layout.stack(runs)
        self._cursors = [Cursor(experiment, record.seed, self.step) for record in records]
        self._probe = layout.stack([cursor.probe() for cursor in self._cursors])
        if states:
            self._states = layout.stack(states)
        else:
            self._states = programs.init(layout, self._runs, experiment.example)

    @property
    def live(self) -> list[int]:
        """The runs that have neither finished nor diverged."""
        return [i for i, record in enumerate(self.records) if record.status == "unfinished"]

    def states(self) -> State:
        """In NumPy, with a row for each of `records`."""
        return self._layout.unstack(self._states, len(self.records))

    def advance(self, steps: int) -> None:
        """One compiled call of at most `steps` steps, and then the ends of tasks that have come."""
        layout, cursors = self._layout, {i: self._cursors[i] for i in self.live}
        steps = min(steps, LONGEST_CHUNK, *(cursor.end - self.step for cursor in cursors.values()))
        rows, schedules = zip(*(c.chunk(self.step, steps) for c in cursors.values()), strict=True)
        probe_rows = np.max([schedule.probe_rows for schedule in schedules], axis=0)
        self._states, log = programs.chunk(
            layout,
            self._runs,
            self._states,
            self._data.train,
            self._stacked(dict(zip(cursors, rows, strict=True))),
            self._probe,
            layout.replicate(schedules[0].replace(probe_rows=probe_rows)),
        )
        log = layout.unstack(log, len(self.records))
        self.step += steps
        for (i, cursor), schedule in zip(cursors.items(), schedules, strict=True):
            # Weights count only at a task's end: where else a chunk ends depends on the clock.
            finite = log.finite[i] or self.step < cursor.end
            own = Log(log.loss[i, :steps], cursor.started(log.correct[i, :steps]), finite)
            self.records[i] = _extended(self.records[i], own, schedule.probe_rows[:steps] > 0)
        if ending := {i: cursors[i] for i in self.live if cursors[i].end == self.step}:
            self._test(ending)
            self._end_tasks(ending)

    def _test(self, cursors: Mapping[int, Cursor]) -> None:
        layout, runs = self._layout, self._runs
        rows, counts = zip(*(cursor.test() for cursor in cursors.values()), strict=True)
        index = self._stacked(dict(zip(cursors, rows, strict=True)))
        seen = engine.active_classes(runs, self._states)
        arguments = seen, self._data.test, index, layout.replicate(max(counts))
        by_model = [
            programs.test(layout, runs.network, weights, *arguments)
            for weights in engine.evaluated(runs, self._states)
        ]
        correct = np.stack(layout.unstack(by_model, len(self.records)), axis=1)
        for i, cursor in cursors.items():
            test_correct = [self.records[i].test_correct, cursor.started(correct[i, None])]
            self.records[i] = self.records[i].replace(test_correct=np.concatenate(test_correct))

    def _end_tasks(self, cursors: Mapping[int, Cursor]) -> None:
        if not self._runs.online:
            rows = self._stacked({i: cursor.task_rows() for i, cursor in cursors.items()})
            self._states = programs.end_task(
                self._layout, self._runs, self._states, self._data.train, rows
            )
        for i, cursor in cursors.items():
            if cursor.task + 1 < cursor.stream.tasks:
                cursor.start_task(cursor.task + 1)
            else:
                self.records[i] = self.records[i].replace(status="done")

    def _stacked(self, rows: Mapping[int, Rows]) -> Rows:
        """Given the rows of some runs. The others take no part."""
        idle = next(iter(rows.values())).replace(live=np.False_)
        return self._layout.stack([rows.get(i, idle) for i in range(len(self.records))], idle)


def _extended(record: Record, log: Log, evaluated: np.ndarray) -> Record:
    """`record` after one more chunk. A diverged run's trace ends with the step that failed."""
    healthy = np.isfinite(log.loss)
    healthy[-1] &= bool(log.finite)
    good = len(healthy) if healthy.all() else int(healthy.argmin())
    lines = np.flatnonzero(evaluated[:good])
    return record.replace(
        loss=np.concatenate([record.loss, log.loss[: good + 1]]),
        step=np.concatenate([record.step, len(record.loss) + lines + 1]),
        probe_correct=np.concatenate([record.probe_correct, log.correct[lines]]),
        status="unfinished" if healthy.all() else "diverged",
    )
