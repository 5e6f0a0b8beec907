"""The training loop on the host, with checkpoints and progress reports.

A share of the runs trains in waves, each as many runs as fit on its devices. A wave advances in
chunks of steps, and is saved between them.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import numpy as np

from jaxcl.errors import InputError
from jaxcl.parallel import planning, scheduling, vectorising
from jaxcl.parallel.device_data import DeviceData
from jaxcl.parallel.planning import Group
from jaxcl.parallel.scheduling import Share
from jaxcl.parallel.wave import Wave
from jaxcl.results import tracking
from jaxcl.runner import dispatching
from jaxcl.runner.checkpointing import Saver
from jaxcl.runner.dispatching import Calls, Task
from jaxcl.runner.distributed import Stopped
from jaxcl.runner.job import Job
from jaxcl.runner.progress import Progress
from jaxcl.storage.trace import Record, RunId
from jaxcl.utils.text import in_words

_CHUNK_SECONDS = 1.0  # Long enough to hide the host, short enough for the bar and for Ctrl-C.
# On a CPU each call gets its scratch memory anew, which can cost a tenth of a large step.
_CHUNK_STEPS, _SLOW_CHUNK_SECONDS = 8, 10.0
_POLL_SECONDS = 0.1
_TRACE_SECONDS = 10.0
_TRACE_SHARE = 0.005  # Of the time. Long traces, or a slow disk, are written less often.


class Trainer:
    """Trains runs to their end, or to step `job.stop`."""

    def __init__(
        self, job: Job, saver: Saver, stopping: Callable[[], bool], after_wave: Callable[[], object]
    ):
        self._job, self._saver, self._after_wave = job, saver, after_wave
        self._errors: list[Exception] = []  # Once one share has failed, the others save and stop.
        self._stopping = lambda: bool(self._errors) or stopping()
        self._held: list[int] = []  # The bytes of each share that is training.
        self._trace_seconds = _TRACE_SECONDS
        self._device_data: DeviceData | None = None  # That of the last share to end.

    def train(self, groups: Sequence[Group], remaining: Mapping[RunId, Record]) -> None:
        """Raises `Stopped`, with all saved, once `stopping` says so."""
        total = 0.0
        for group in groups:
            if records := [remaining[run] for run in group.runs if run in remaining]:
                total += _Work(group, self._job.stop).left(records)
        with Progress(total, self._job.shown) as progress, _explain_out_of_memory():
            shares = scheduling.shares(groups, remaining, self._chooser(progress))
            tasks = [Task(share.devices, self._train_share(share, progress)) for share in shares]
            dispatching.carry_out(tasks, self._errors.append)
            if self._errors:
                raise min(self._errors, key=lambda error: isinstance(error, Stopped))

    def _chooser(self, progress: Progress) -> Callable[[Group, int], int | None]:
        if self._job.runs_per_device:
            return lambda group, runs: self._job.runs_per_device
        doing = "timing its runs alone and vectorised"
        announce = functools.partial(self._begin, doing=doing, progress=progress)
        return vectorising.make_chooser(self._job.budget, announce)

    def _begin(self, group: Group, doing: str, progress: Progress) -> None:
        self._stop_if_asked()
        if latents := group.experiment.model.latents:
            latents.compute(functools.partial(self._show_encoding, progress))
        progress.show(f"{group.label}  {doing}", milestone=True)

    def _train_share(self, share: Share, progress: Progress) -> Calls:
        self._begin(share.group, "compiling", progress)
        data, needed = yield functools.partial(share.fit, self._job.budget)
        if self._device_data == data:  # Its examples may still be on the devices.
            data = self._device_data
        self._device_data = None
        # A CPU's devices have one memory between them.
        while jax.default_backend() == "cpu" and sum(self._held) + needed > self._job.budget:
            self._stop_if_asked()
            yield functools.partial(time.sleep, _POLL_SECONDS)
        self._held.append(needed)
        yield from self._train_waves(share.group, share.records, data, progress)
        self._held.remove(needed)
        self._device_data = data

    def _train_waves(
        self, group: Group, records: Sequence[Record], data: DeviceData, progress: Progress
    ) -> Calls:
        work = _Work(group, self._job.stop)
        waves, finished = planning.waves(records, data.layout.width), 0
        while waves:
            self._stop_if_asked()
            next_runs = waves.pop(0)
            states, fallen_back = self._saver.restore(next_runs, group.state_shapes)
            if fallen_back:
                progress.advance(work.left(next_runs) - work.left(fallen_back))
                waves = planning.waves(fallen_back, data.layout.width) + waves
                continue
            runs = [group.run(record.id) for record in next_runs]
            wave = yield functools.partial(Wave, group.experiment, data, runs, next_runs, states)
            count = (
                f"  wave {finished + 1}/{finished + 1 + len(waves)}" if finished or waves else ""
            )
            yield from self._train_wave(wave, group, group.label + count, work, progress)
            del wave, states  # The next wave needs their memory.
            finished += 1
            self._after_wave()

    def _train_wave(
        self, wave: Wave, group: Group, label: str, work: "_Work", progress: Progress
    ) -> Calls:
        interval = group.experiment.config.checkpoint.every_seconds
        steps, first, over = 1, wave.step, False
        save_due, trace_due = time.monotonic() + interval, time.monotonic() + self._trace_seconds
        while not over:
            start, live, left = wave.step, wave.live, work.left(wave.records)
            began = time.monotonic()
            steps = steps if self._job.stop is None else min(steps, self._job.stop - start)
            yield functools.partial(wave.advance, steps)
            now = time.monotonic()
            seconds = max(now - began, 1e-6)
            steps = _chunk_steps((wave.step - start) / seconds)
            spent = seconds / len(self._held) if start > first else None
            progress.advance(left - work.left(wave.records), spent)
            over = wave.step == self._job.stop or not wave.live or self._stopping()
            progress.show(f"{label}  {_status(wave)}", milestone=over)
            # A run that is done ahead of the others must be saved before its row trains on.
            if over or now >= save_due or any(wave.records[i].status == "done" for i in live):
                self._saver.save(wave)
                save_due = time.monotonic() + interval
            elif now >= trace_due:
                self._saver.write_traces(wave.records)
                self._trace_seconds = max(_TRACE_SECONDS, (time.monotonic() - now) / _TRACE_SHARE)
                trace_due = now + self._trace_seconds
            self._track(wave, group, live, start)
        if diverged := [record for record in wave.records if record.status == "diverged"]:
            progress.note(_divergence(diverged))

    def _track(self, wave: Wave, group: Group, runs: Sequence[int], since: int) -> None:
        faults = []
        for record in (wave.records[i] for i in runs if self._job.trackers):
            chunk = tracking.chunk(record, since, group.sweep.setting(record.id))
            for tracker in self._job.trackers:
                try:
                    tracker(chunk)
                except Exception as fault:
                    faults.append(fault)
        if faults:  # They cost no training, and no other run its chunk.
            self._saver.save(wave)
            raise faults[0]

    def _show_encoding(self, progress: Progress, share: float) -> None:
        self._stop_if_asked()
        progress.show_apart("computing latents, once", share)

    def _stop_if_asked(self) -> None:
        if self._stopping():
            raise Stopped


class _Work:
    """The rough cost of a group's runs, for the time left."""

    def __init__(self, group: Group, stop: int | None):
        per_step = np.add(*group.experiment.work(group.method))[:stop]
        self._from_step = np.append(np.cumsum(per_step[::-1])[::-1], 0)

    def left(self, records: Sequence[Record]) -> float:
        steps = [len(record.loss) for record in records if record.status == "unfinished"]
        return float(self._from_step.take(np.array(steps, int), mode="clip").sum())


def _chunk_steps(per_second: float) -> int:
    least = min(_CHUNK_STEPS, per_second * _SLOW_CHUNK_SECONDS)
    return int(max(1, least, per_second * _CHUNK_SECONDS))


def _status(wave: Wave) -> str:
    ends = max((record.task_end for record in wave.records), key=lambda ends: ends[-1])
    task = np.searchsorted(ends, wave.step) + 1
    status = f"task {task}/{len(ends)}  step {wave.step}/{ends[-1]}"
    latest = [
        record.latest_accuracy()
        for record in wave.records
        if len(record.step) and record.status != "diverged"
    ]
    if latest:
        status += f"  accuracy {np.nanmean(np.concatenate(latest)):.1%}"
    return status


def _divergence(records: Sequence[Record]) -> str:
    first, *others = records
    which = ", ".join(filter(None, [first.method, in_words(first.id.changes)]))
    more = f", and so did {len(others)} more of this wave" if others else ""
    return f"{which}, seed {first.seed}, diverged at step {len(first.loss)}{more}."


@contextlib.contextmanager
def _explain_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        text = str(error).partition("\n")[0]
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in text or "of memory" in text:
            raise InputError(
                f"The experiment does not fit in memory ({text}). Set a lower --device-memory for "
                "smaller waves, or lower stream.batch_size, memory.size or model.width."
            ) from error
        raise
