"""The training loop on the host, with checkpoints and progress reports.

A share of the runs trains in waves, each as many runs as fit on its devices. A wave advances in
chunks of steps, and is saved between them.

One thread keeps all devices at work. Each share has a generator, which yields every call that waits
for its devices, and is sent the result. Only those calls go to other threads, so files, signals and
the user's callbacks need no locks.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcl.errors import InputError
from jaxcl.parallel import planning, scheduling
from jaxcl.parallel.feeding import DeviceData
from jaxcl.parallel.planning import Group
from jaxcl.parallel.scheduling import Share
from jaxcl.parallel.wave import Wave
from jaxcl.parallel.workload import Workload
from jaxcl.prepare.experiment import ResolvedRun
from jaxcl.results import tracking
from jaxcl.runner.hosts import Stopped
from jaxcl.runner.job import Job
from jaxcl.runner.progress import ProgressBar
from jaxcl.runner.recording import Saver
from jaxcl.storage.trace import Record, RunId
from jaxcl.utils.text import in_words

Calls = Generator[Callable[[], Any], Any, None]

_CHUNK_SECONDS = 1.0  # Long enough to hide the host, short enough for the bar and for Ctrl-C.
# On a CPU each call gets its scratch memory anew, which can cost a tenth of a large step.
_CHUNK_STEPS = 8
_SLOW_CHUNK_SECONDS = 10.0
_POLL_SECONDS = 0.1
_TRACE_SECONDS = 10.0
_TRACE_SHARE = 0.005  # Of the time. Long traces, or a slow disk, are written less often.
# Thread-local settings of JAX, which the caller may have changed in a `with` block.
_PER_THREAD = jax.enable_x64, jax.debug_nans, jax.debug_infs, jax.threefry_partitionable


class Trainer:
    """Trains runs to their end, or to step `job.stop`."""

    def __init__(
        self, job: Job, saver: Saver, stopping: Callable[[], bool], after_wave: Callable[[], object]
    ):
        self._job = job
        self._saver = saver
        self._after_wave = after_wave
        self._errors: list[Exception] = []  # Once one share has failed, the others save and stop.
        self._stopping = lambda: bool(self._errors) or stopping()
        self._bar = ProgressBar(job.shown)
        # It counts work rather than steps, since a step costs more the more tasks it evaluates.
        self._training = self._bar.add_task("")
        self._workload = functools.cache(Workload)
        self._held = 0  # Bytes, by the shares that are training.
        self._trace_seconds = _TRACE_SECONDS
        self._device_data: DeviceData | None = None  # That of the last share to end.
        self._vectorising_pays: dict[object, bool] = {}  # By network and batch size.

    def train(self, runs: Sequence[ResolvedRun], remaining: Mapping[RunId, Record]) -> None:
        """Train the `remaining` runs. Raises `Stopped`, with all saved, once `stopping` says so."""
        groups = planning.groups(run for run in runs if run.id in remaining)
        work = [self._work_left(group, [remaining[run.id] for run in group]) for group in groups]
        self._bar.update(self._training, total=sum(work))
        with self._bar, _explain_out_of_memory():
            shares = scheduling.shares(runs, remaining, self._runs_per_device)
            routines = [Routine(s.devices, self._train_share(s, remaining)) for s in shares]
            interleave(routines, self._errors.append)
            if self._errors:
                raise min(self._errors, key=lambda error: isinstance(error, Stopped))

    def _runs_per_device(self, group: Group) -> int | None:
        """Choose how many runs to vectorise. Methods share a timing, since it compiles twice."""
        group = group[: scheduling.MOST_VECTORISED]
        if self._job.runs_per_device or not scheduling.vectorising_may_pay(group):
            return self._job.runs_per_device
        shapes = group[0].experiment.network, group[0].experiment.stream.batch_size
        if shapes not in self._vectorising_pays:
            self._begin(group, "timing its runs alone and vectorised")
            self._vectorising_pays[shapes] = scheduling.vectorising_pays(group, self._job.budget)
        return len(group) if self._vectorising_pays[shapes] else None

    def _begin(self, group: Group, doing: str) -> None:
        def show_encoding(share: float) -> None:
            self._stop_if_asked()
            self._bar.update(encoding, completed=share)
            self._bar.show(encoding, "computing latents, once")

        self._stop_if_asked()
        latents = group[0].experiment.model.latents
        if latents:
            encoding = self._bar.add_task("", total=1, visible=False)
            latents.compute(show_encoding)
        self._bar.show(self._training, f"{planning.label(group)}  {doing}", milestone=True)

    def _train_share(self, share: Share, remaining: Mapping[RunId, Record]) -> Calls:
        self._begin(share.runs, "compiling")
        data, needed = yield functools.partial(share.fit, self._job.budget)
        if self._device_data == data:  # Its examples may still be on the devices.
            data = self._device_data
        self._device_data = None
        # A CPU's devices have one memory between them.
        while jax.default_backend() == "cpu" and self._held + needed > self._job.budget:
            self._stop_if_asked()
            yield functools.partial(time.sleep, _POLL_SECONDS)
        self._held += needed
        yield from self._train_waves(share.runs, share.records(remaining), data)
        self._held -= needed
        self._device_data = data

    def _train_waves(self, group: Group, records: Sequence[Record], data: DeviceData) -> Calls:
        by_id = {run.id: run for run in group}
        label = planning.label(group)
        waves = planning.waves(records, data.layout.width)
        done = 0
        while waves:
            self._stop_if_asked()
            records = waves.pop(0)
            states, fallen_back = self._saver.restore(records, group[0].experiment.state_shapes)
            if fallen_back:
                lost = self._work_left(group, fallen_back) - self._work_left(group, records)
                self._bar.update(self._training, advance=-lost)
                waves = planning.waves(fallen_back, data.layout.width) + waves
                continue
            runs = [by_id[record.id] for record in records]
            wave = yield functools.partial(Wave, data, runs, records, states)
            count = f"  wave {done + 1}/{done + 1 + len(waves)}" if done or waves else ""
            yield from self._train_wave(wave, group, label + count)
            del wave, states  # The next wave needs their memory.
            done += 1
            self._after_wave()

    def _train_wave(self, wave: Wave, group: Group, label: str) -> Calls:
        interval = self._job.sweep.config.checkpoint.every_seconds
        save_due = time.monotonic() + interval
        trace_due = time.monotonic() + self._trace_seconds
        steps = 1
        over = False
        while not over:
            start = wave.step
            live = wave.live
            left = self._work_left(group, wave.records)
            if self._job.stop is not None:
                steps = min(steps, self._job.stop - start)
            began = time.monotonic()
            yield functools.partial(wave.advance_at_a_cost, steps)
            now = time.monotonic()
            steps = _chunk_steps((wave.step - start) / max(now - began, 1e-6))
            self._bar.advance(self._training, left - self._work_left(group, wave.records))
            over = wave.step == self._job.stop or not wave.live or self._stopping()
            self._bar.show(self._training, f"{label}  {_status(wave)}", milestone=over)
            # A run that is done ahead of the others must be saved before its row trains on.
            if over or now >= save_due or any(wave.records[i].status == "done" for i in live):
                self._saver.save(wave)
                save_due = time.monotonic() + interval
            elif now >= trace_due:
                self._saver.write_traces(wave.records)
                self._trace_seconds = max(_TRACE_SECONDS, (time.monotonic() - now) / _TRACE_SHARE)
                trace_due = now + self._trace_seconds
            if self._job.trackers:
                self._track(wave, live, start)
        diverged = [record for record in wave.records if record.status == "diverged"]
        if diverged:
            self._job.note(_divergence(diverged))

    def _track(self, wave: Wave, live: Sequence[int], since: int) -> None:
        faults = []
        for i in live:
            setting = self._job.sweep.swept_values(wave.runs[i].experiment)
            chunk = tracking.chunk(wave.records[i], since, setting)
            for tracker in self._job.trackers:
                try:
                    tracker(chunk)
                except Exception as fault:
                    faults.append(fault)
        if faults:  # They cost no training, and no other run its chunk.
            self._saver.save(wave)
            raise faults[0]

    def _work_left(self, group: Group, records: Sequence[Record]) -> float:
        steps = [len(record.loss) for record in records if record.status == "unfinished"]
        return float(self._workload(group[0].experiment).left(steps, self._job.stop).sum())

    def _stop_if_asked(self) -> None:
        if self._stopping():
            raise Stopped


class Routine(NamedTuple):
    devices: range
    calls: Calls


def interleave(routines: Sequence[Routine], failed: Callable[[Exception], object]) -> None:
    """Start each routine once the earlier ones on its devices have ended. `failed` gets errors."""
    waiting = list(routines)
    running: dict[Future[Any], Routine] = {}
    one_by_one = all(0 in routine.devices for routine in routines)
    settings = [(setting, setting.value) for setting in _PER_THREAD]

    def in_thread(call: Callable[[], Any]) -> Any:
        with contextlib.ExitStack() as stack:
            for setting, value in settings:
                stack.enter_context(setting(value))
            return call()

    def resume(routine: Routine, result: Callable[[], Any]) -> None:
        try:
            call = _next_call(routine.calls, result())
            while call and one_by_one:  # No thread is needed, and a debugger sees the whole stack.
                call = _next_call(routine.calls, call())
            if call:
                running[pool.submit(in_thread, call)] = routine
        except Exception as error:
            routine.calls.close()
            failed(error)

    with ThreadPoolExecutor(jax.local_device_count()) as pool:
        while waiting or running:
            taken = {device for routine in running.values() for device in routine.devices}
            for routine in waiting:
                if taken.isdisjoint(routine.devices):
                    waiting.remove(routine)
                    resume(routine, lambda: None)
                    break
                taken.update(routine.devices)
            else:
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    resume(running.pop(future), future.result)


def _next_call(calls: Calls, result: Any) -> Callable[[], Any] | None:
    try:
        return calls.send(result)
    except StopIteration:
        return None


def _chunk_steps(per_second: float) -> int:
    least = min(_CHUNK_STEPS, per_second * _SLOW_CHUNK_SECONDS)
    return int(max(1, least, per_second * _CHUNK_SECONDS))


def _status(wave: Wave) -> str:
    ends = max((record.task_end for record in wave.records), key=lambda ends: ends[-1])
    task = np.searchsorted(ends, wave.step) + 1
    status = f"task {task}/{len(ends)}  step {wave.step}/{ends[-1]}"
    scored = [record for record in wave.records if len(record.step) and record.status != "diverged"]
    if scored:
        latest = np.concatenate([record.latest_accuracy() for record in scored])
        status += f"  accuracy {np.nanmean(latest):.1%}"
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
