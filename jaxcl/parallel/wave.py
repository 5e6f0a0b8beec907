"""Runs that train in step with each other: the host's side of the programs. It does no I/O.

With shuffled classes their tasks may end at different steps. A chunk then stops at the first end.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxcl.core.state import Output, State, Weights
from jaxcl.evaluation.accuracy import Scoring, count_correct
from jaxcl.evaluation.diagnostics import count_logits
from jaxcl.parallel import compiled, shortcuts, static_calls
from jaxcl.parallel.compiled import Examples, Log, RowNumbers, Schedule, Trips
from jaxcl.parallel.feeding import BatchIndices, DeviceData
from jaxcl.prepare.experiment import ResolvedRun
from jaxcl.storage.trace import Record, joined
from jaxcl.streams.stream import TaskStream
from jaxcl.utils import branching
from jaxcl.utils.stopwatch import Stopwatch

Tasks = Mapping[int, int]  # The number of a task for some runs, by their place in the wave.
_Piece = tuple[Examples, RowNumbers, int]  # To evaluate, with the number of its rows that count.


class _Window(NamedTuple):
    """The batches of some consecutive steps, within which no run's task ends."""

    start: int
    end: int
    data: Examples
    rows: RowNumbers


class Wave:
    """`runs` differ only in their leaves, and their `records` all stand at the same step."""

    def __init__(
        self,
        device_data: DeviceData,
        runs: Sequence[ResolvedRun],
        records: Sequence[Record],
        states: Sequence[State] = (),
    ):
        self.runs = runs
        self.records = list(records)
        self.step = len(records[0].loss)
        self._device_data = device_data
        self._layout = layout = device_data.layout
        self._experiment = experiment = runs[0].experiment  # For what the runs have in common.
        self._traits = experiment.spec.traits
        self._shortcuts = shortcuts.choose(experiment, layout.vectorised)
        tabulates = self._shortcuts.tabulate_teacher
        self._indices = [BatchIndices(run.experiment, run.seed, tabulates) for run in runs]
        self._teacher_table: Output | None = None
        self._tabulated: Tasks = {}  # Which task each run's part of that table is of.
        self._lines = device_data.lines(experiment.stream.batch_size)
        self._windows = [self._window(self.step)]  # The present one, and maybe the next.
        probes = layout.arrange([indices.probe() for indices in self._indices])
        self._probe_data, probes = device_data.place(device_data.cells.probe_split, probes)
        self._probe = layout.put(probes)
        specs = layout.stack([run.spec for run in runs])
        self._specs = specs.replace(frozen=layout.replicate(experiment.model.given.frozen))
        if states:
            self._states = layout.stack(states)
        else:
            initial = experiment.model.given.initial
            self._states = compiled.init(layout, specs, experiment.example, initial)
            self._start_tasks(dict.fromkeys(self.live, 0))

    @property
    def live(self) -> list[int]:
        """List the runs that have neither finished nor diverged."""
        return [i for i, record in enumerate(self.records) if record.status == "unfinished"]

    def states(self) -> State:
        """Fetch the states to NumPy, with a row for each of `records`."""
        return self._layout.unstack(self._states, len(self.records))

    def advance(self, steps: int) -> None:
        """Train one chunk of at most `steps` steps, and end the tasks that are then over."""
        start = self.step
        by_run = {i: self._indices[i] for i in self.live}
        self._windows = [window for window in self._windows if window.end > start]
        window = self._windows[0]
        end = min(start + steps, window.end)
        with ThreadPoolExecutor(1) as reader:  # It reads the next window while the devices work.
            goes_on = any(each.steps > window.end for each in by_run.values())
            starts = [window.end] if goes_on and len(self._windows) == 1 else []
            ahead = reader.map(self._window, starts)
            log = self._train(window, end, by_run)
            self._windows += ahead
        self.step = end
        for i, indices in by_run.items():
            # Weights count only at a task's end: where else a chunk ends depends on the clock.
            finite = log.finite[i] or end < indices.end(start)
            # A wave evaluates a run's later tasks too, if other runs have reached theirs.
            correct = log.correct[i, : end - start] * indices.stream.started[indices.task(start)]
            scalars = {name: values[i, : end - start] for name, values in log.scalars.items()}
            its_log = Log(log.loss[i, : end - start], correct, finite, scalars)
            self.records[i] = _extended(self.records[i], its_log, indices.probe_rows[start:end] > 0)
        ending = {i: by_run[i].task(start) for i in self.live if by_run[i].end(start) == end}
        if ending:
            self._boundary(ending)

    def advance_at_a_cost(self, steps: int) -> None:
        """Advance, and add what that has cost to the records of the runs that took part."""
        live = self.live
        with Stopwatch() as watch:
            self.advance(steps)
        for i in live:
            record = self.records[i]
            costs = {"seconds": record.seconds + watch.seconds / len(live)}
            if record.status == "done":
                costs["train_flops"] = self._experiment.train_flops(record.task_end)
            self.records[i] = record.replace(**costs)

    def _window(self, start: int) -> _Window:
        by_run = {i: self._indices[i] for i in self.live if self._indices[i].steps > start}
        end = min(start + self._lines, *(indices.end(start) for indices in by_run.values()))
        steps = self._padded(start, end)
        with jax.enable_x64(False):  # Each thread has its own setting, and hooks may draw here.
            rows = self._arranged({i: indices.batches(steps) for i, indices in by_run.items()})
            return _Window(start, end, *self._device_data.place("train", rows))

    def _padded(self, start: int, end: int) -> np.ndarray:
        """Repeat the last step, so that every call has the same shapes. No repeat is ever read."""
        return np.minimum(np.arange(start, start + self._lines), end - 1)

    def _train(self, window: _Window, end: int, by_run: Mapping[int, BatchIndices]) -> Log:
        """Train up to step `end`, and fetch the log, which has a row for each of `records`."""
        steps = self._padded(self.step, end)
        rows = window.rows.at(steps - window.start).replace(live=self._mask(by_run))
        due = np.max([self._due(indices, steps) for indices in by_run.values()], axis=0)
        schedule = Schedule(np.int32(end - self.step), self._indices[0].last_pass(steps), due)
        if self._shortcuts.tabulate_teacher:
            self._tabulate({i: indices.task(self.step) for i, indices in by_run.items()})
        inputs = window.data, self._layout.put(rows), self._probe_data, self._probe.index
        schedule = self._layout.replicate(schedule)

        def call(schedule: Schedule, trips: Trips | None = None) -> Log:
            options = {"skip_padding": self._shortcuts.skip_padding, "trips": trips}
            chunk = functools.partial(compiled.chunk, **options)
            self._states, log = self._call(chunk, *inputs, schedule, self._teacher_table)
            return log

        if not branching.stalls():
            return self._layout.unstack(call(schedule), len(self.records))
        cutter = static_calls.StaticCalls(self._probe.index.shape[1:], self._specs.network.spatial)
        calls = list(cutter.cut(due[: end - self.step]))
        firsts = self._layout.replicate([np.int32(line) for line, _ in calls])
        logs = [call(schedule.replace(first=a), b) for a, (_, b) in zip(firsts, calls, strict=True)]
        return static_calls.joined(calls, self._layout.unstack(logs, len(self.records)))

    def _due(self, indices: BatchIndices, steps: np.ndarray) -> np.ndarray:
        """Count the probe's rows by step. A model that its task's end may change waits for that."""
        later = self._traits.changes_at_task_end & (steps + 1 == indices.end(steps[0]))
        return np.where(later, 0, indices.probe_rows[steps])

    def _tabulate(self, tasks: Tasks) -> None:
        begun = tasks.items() - self._tabulated.items()
        if begun:
            rows = self._arranged({i: self._indices[i].tabulated(task) for i, task in begun})
            self._teacher_table = shortcuts.tabulate_teacher(
                self._device_data, self._specs, self._states, rows, self._teacher_table
            )
        self._tabulated = tasks

    def _boundary(self, tasks: Tasks) -> None:
        """End these tasks, evaluate their runs, and start the next tasks."""
        if not self._specs.online:
            self._end_tasks(tasks)
        live = self._layout.put(self._mask(tasks))
        models = self._call(compiled.evaluated, live)
        models = [self._specs.with_frozen(weights) for weights in models]
        if self._traits.changes_at_task_end:
            self._probe_anew(models, tasks, live)
        due = {i: task for i, task in tasks.items() if self._experiment.tested[task]}
        correct = self._test(models, due) if due else {}
        histograms = self._experiment.config.evaluation.logits
        logits = self._count_logits(models, due) if due and histograms else {}
        for i in tasks:
            record = _with_test(self.records[i], self._indices[i].stream, correct.get(i))
            if histograms:
                counts = _appended(record.logit_counts, logits.get(i, 0))
                record = record.replace(logit_counts=counts)
            status = "done" if self._indices[i].steps == self.step else "unfinished"
            self.records[i] = record.replace(status=status)
        self._start_tasks({i: tasks[i] + 1 for i in self.live if i in tasks})

    def _start_tasks(self, tasks: Tasks) -> None:
        if not (tasks and self._traits.starts_tasks):
            return
        counts = {i: self._indices[i].plan.counts(task) for i, task in tasks.items()}
        idle = counts[min(counts)]
        by_run = [counts.get(i, idle) for i in range(len(self.records))]
        arguments = self._layout.stack(by_run), self._layout.put(self._mask(tasks))
        self._states = self._call(compiled.start_task, *arguments)

    def _end_tasks(self, tasks: Tasks) -> None:
        """Call the engine's `end_task`. Of streamed data, only what the memory admits is read."""
        layout = self._layout
        feed = self._device_data
        rows = self._arranged({i: self._indices[i].task_rows(task) for i, task in tasks.items()})
        data = feed.numbers if feed.streamed else feed.place("train", rows)[0]
        memory = self._states.memory
        if not feed.streamed or memory is None or self._specs.stores_each_step:
            self._states = self._call(compiled.end_task, data, layout.put(rows))
            return
        unfilled = layout.put(np.full(memory.group.shape, -1, np.int32))
        self._states = compiled.with_stored_inputs(self._states, unfilled)
        states = self._call(compiled.end_task, data, layout.put(rows))
        numbers = jax.device_get(states.memory.rows["x"])
        data, admitted = feed.place("train", RowNumbers(numbers.clip(0), numbers >= 0, rows.live))
        x = compiled.fill(layout, self._specs, memory.rows["x"], data, layout.put(admitted))
        self._states = compiled.with_stored_inputs(states, x)

    def _probe_anew(self, models: list[Weights], tasks: Tasks, live: Array) -> None:
        due = max(self._indices[i].probe_rows[self.step - 1] for i in tasks)
        rows = self._probe.replace(live=live)
        correct = self._count_correct(self._specs.scoring, models, [(self._probe_data, rows, due)])
        for i, task in tasks.items():
            line = correct[i, None] * self._indices[i].stream.started[task]
            record = self.records[i]
            self.records[i] = _with_evaluations(
                record.at_evaluations(slice(-1)), record.step[-1:], line
            )

    def _test(self, models: list[Weights], tasks: Tasks) -> dict[int, np.ndarray]:
        """Count each run's `[models, cells]` test hits. Of domains, the next is tested too."""
        stream = self._experiment.stream
        if stream.settings.by_domain:
            tasks = {i: min(task + 1, stream.tasks - 1) for i, task in tasks.items()}
        scoring = self._specs.scoring.replace(loss=False)
        correct = self._count_correct(scoring, models, self._test_set(tasks))
        return {i: correct[i] for i in tasks}

    def _count_logits(self, models: list[Weights], tasks: Tasks) -> dict[int, np.ndarray]:
        """Count each run's logits on the test set into `[models, old and new, bins]`."""
        focuses = [indices.focus(tasks.get(i, 0)) for i, indices in enumerate(self._indices)]
        focus = self._layout.stack(focuses)
        by_model = [(weights, focus) for weights in models]
        counts = self._count(count_logits, by_model, self._test_set(tasks))
        return {i: counts[i] for i in tasks}

    def _test_set(self, tasks: Tasks) -> Iterator[_Piece]:
        """Yield the test set of the tasks so far, in pieces that fit the devices."""
        left = max(self._indices[i].test_count(task) for i, task in tasks.items())
        rows = self._arranged({i: self._indices[i].test() for i in tasks})
        for data, piece in self._device_data.pieces("test", rows):
            count = min(left, math.prod(piece.index.shape[1:]))
            yield data, piece, count
            left -= count
            if not left:
                return

    def _count_correct(
        self, scoring: Scoring, models: list[Weights], pieces: Iterable[_Piece]
    ) -> np.ndarray:
        seen = self._specs.active_classes(self._states)
        by_model = [(scoring, weights, seen) for weights in models]
        return self._count(count_correct, by_model, pieces)

    def _count(self, counter: Any, by_model: list[Any], pieces: Iterable[_Piece]) -> Any:
        """Sum the counts of `compiled.test` over the pieces, into `[runs, models, ...]`."""
        test = functools.partial(compiled.test, self._layout, counter, self._specs.network)
        total = 0
        for data, rows, count in pieces:
            count = self._layout.replicate(np.int32(count))
            counts = [test(arguments, data, rows, count) for arguments in by_model]
            total += np.stack(self._layout.unstack(counts, len(self.records)), axis=1)
        return total

    def _call(self, program: Callable[..., Any], *arguments: Any) -> Any:
        return program(self._layout, self._specs, self._states, *arguments)

    def _mask(self, runs: Collection[int]) -> np.ndarray:
        return self._layout.arrange([i in runs for i in range(len(self.records))], False)

    def _arranged(self, rows: Mapping[int, RowNumbers]) -> RowNumbers:
        """Stack the rows of some runs to `[width, ...]`. The other runs take no part."""
        idle = rows[min(rows)].replace(live=np.False_)
        return self._layout.arrange([rows.get(i, idle) for i in range(len(self.records))], idle)


def _appended(table: np.ndarray, line: np.ndarray | int) -> np.ndarray:
    return joined(table, np.full((1, *table.shape[1:]), line, table.dtype))


def _with_test(record: Record, stream: TaskStream, correct: np.ndarray | None) -> Record:
    """Add a task's end to `record`, with `correct[models, cells]` if it was tested."""
    task = len(record.test_correct)
    if record.next_correct.shape[1] and task + 1 < stream.tasks:
        ahead = -1 if correct is None else correct @ stream.task_cells[task + 1]
        record = record.replace(next_correct=_appended(record.next_correct, ahead))
    started = -1 if correct is None else correct * stream.started[task]
    return record.replace(test_correct=_appended(record.test_correct, started))


def _with_evaluations(record: Record, steps: np.ndarray, counts: np.ndarray) -> Record:
    """Add `[steps, models, ...]` results of `count_correct`."""
    if record.probe_loss.shape[-1]:
        record = record.replace(probe_loss=joined(record.probe_loss, counts[:, :, 1]))
        counts = counts[:, :, 0].astype(np.int32)
    correct = joined(record.probe_correct, counts)
    return record.replace(step=np.concatenate([record.step, steps]), probe_correct=correct)


def _extended(record: Record, log: Log, evaluated: np.ndarray) -> Record:
    """Add a chunk to `record`. A diverged run's trace ends with the step that failed."""
    healthy = np.isfinite(log.loss)
    healthy[-1] &= bool(log.finite)
    good = len(healthy) if healthy.all() else int(healthy.argmin())
    lines = np.flatnonzero(evaluated[:good])
    names = sorted(log.scalars)
    scalars = np.array([log.scalars[name] for name in names], np.float32).T
    scalars = scalars.reshape(len(healthy), len(names))[: good + 1]
    record = _with_evaluations(record, len(record.loss) + lines + 1, log.correct[lines])
    return record.replace(
        scalar_names=tuple(names),
        scalars=np.concatenate([record.scalars.reshape(len(record.loss), len(names)), scalars]),
        loss=np.concatenate([record.loss, log.loss[: good + 1]]),
        status="unfinished" if healthy.all() else "diverged",
    )
