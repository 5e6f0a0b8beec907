"""From a config to results: which runs remain, and the host loop that trains them."""

import contextlib
import operator
import os
import time
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from jaxcl import interrupts, provenance
from jaxcl.config.fields import names
from jaxcl.config.schema import Config
from jaxcl.errors import InputError
from jaxcl.experiment import Experiment
from jaxcl.group import DeviceData, Group
from jaxcl.progress import Progress
from jaxcl.results import Results, load, write_csv
from jaxcl.trace import Record
from jaxcl.workdir import Workdir

_CHUNK_SECONDS = 1.0  # Long enough to hide the host, short enough for the bar and for Ctrl-C.


def run(
    config: Config,
    workdir: str | os.PathLike[str] | None = None,
    *,
    data_dir: str | os.PathLike[str] | None = None,
    stop_after: int | None = None,
    redo: Sequence[str] = (),
    progress: bool = True,
) -> Results:
    """Train each of the config's methods on each of its seeds, and return all that `workdir` holds.

    Runs that `workdir` already has are kept if finished, and continued if not.

    Args:
        workdir: By default under `runs/`, named from the config and the data.
        data_dir: Holds one folder per data set. By default `$JAXCL_DATA_DIR`, or the user's cache.
        stop_after: Stop once each run has made this many steps in all.
        redo: Methods whose earlier runs are set aside, to be run again.
        progress: Whether to report on standard error.

    Raises:
        InputError: Before any training, if the config, the data or the directory is wrong.
    """
    experiment = Experiment.prepare(config, data_dir)
    directory = Workdir(workdir or experiment.default_workdir())
    stop, redo = last_step(experiment, stop_after), methods_to_redo(experiment, redo)
    directory.open(experiment.description(), redo)
    write_csv(load(directory.path))
    plan = remaining(experiment, directory, stop)
    # Runs are float32, also in a process that has switched 64-bit types on for its own ends.
    with interrupts.deferred() as interrupted, jax.enable_x64(False), _naming_lack_of_memory():
        if plan:
            _train_all(experiment, directory, plan, stop, progress, interrupted)
    return load(directory.path)


def last_step(experiment: Experiment, stop_after: int | None) -> int:
    steps = int(experiment.stream.task_end[-1])
    if stop_after is not None and operator.index(stop_after) < 1:
        raise InputError(f"--stop-after must be 1 or more, not {stop_after}.")
    return min(steps, stop_after or steps)


def methods_to_redo(experiment: Experiment, redo: Sequence[str]) -> list[str]:
    chosen = names(redo) if isinstance(redo, str) else list(redo)
    methods = experiment.config.methods
    if strangers := [name for name in chosen if name not in methods]:
        raise InputError(
            f"--redo names {strangers[0]!r}, which is not among the methods to run: "
            f"{', '.join(methods)}."
        )
    return chosen


def remaining(experiment: Experiment, workdir: Workdir, stop: int) -> list[list[Record]]:
    """The runs with steps still to make, grouped by method and by where they start from."""
    groups: dict[tuple[str, str], list[Record]] = {}
    for method in experiment.config.methods:
        stored = {record.seed: record for record in workdir.records(method)}
        for seed in experiment.config.seeds:
            record = stored.get(seed) or experiment.empty_record(method, seed)
            if record.status == "unfinished" and len(record.loss) < stop:
                groups.setdefault((method, record.checkpoint), []).append(record)
    return list(groups.values())


@contextlib.contextmanager
def _naming_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        text = str(error).partition("\n")[0]
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in text or "of memory" in text:
            raise InputError(
                f"The experiment does not fit in memory ({text}). Run fewer --seeds at a time, or "
                "lower stream.batch_size, memory.size or model.width. --dry-run has estimates."
            ) from error
        raise


def _train_all(
    experiment: Experiment,
    workdir: Workdir,
    plan: list[list[Record]],
    stop: int,
    shown: bool,
    interrupted: Callable[[], bool],
) -> None:
    seeds: dict[str, list[int]] = {}
    for records in plan:
        seeds.setdefault(records[0].method, []).extend(record.seed for record in records)
    provenance.append(workdir, experiment.stream.dataset, seeds)
    data = DeviceData.of(experiment)
    work = [len(records) * np.add(*experiment.work(records[0].method))[:stop] for records in plan]
    total = sum(w[len(records[0].loss) :].sum() for w, records in zip(work, plan, strict=True))
    with Progress(total, shown) as progress:
        progress.note(f"Work directory: {workdir.path}\n{experiment.overview()}")
        for records, cost in zip(plan, work, strict=True):
            if interrupted():
                break
            progress.show(f"{records[0].method}  compiling", milestone=True)
            every = experiment.config.checkpoint.every_seconds
            _train(Group(experiment, data, workdir, records), cost, every, progress, interrupted)
            write_csv(load(workdir.path))
        if interrupted():
            progress.note("Interrupted, and saved. The same command, less any --redo, goes on.")


def _train(
    group: Group,
    work: np.ndarray,
    checkpoint_seconds: float,
    progress: Progress,
    interrupted: Callable[[], bool],
) -> None:
    """`work` has the cost of each step up to the last that is wanted."""
    first, steps, saved = group.step, 1, time.monotonic()
    while True:
        start, began = group.step, time.monotonic()
        group.advance(min(steps, len(work) - start))
        seconds = max(time.monotonic() - began, 1e-6)
        steps = max(1, int((group.step - start) * _CHUNK_SECONDS / seconds))
        # The first call includes compilation.
        progress.advance(work[start : group.step].sum(), seconds if start > first else None)
        over = group.step == len(work) or not group.training or interrupted()
        progress.show(_status(group), milestone=over)
        if over or time.monotonic() - saved >= checkpoint_seconds:
            group.save()
            saved = time.monotonic()
        if over:
            break
    if not group.training:
        progress.advance(work[group.step :].sum())
    for record in group.records:
        if record.status == "diverged":
            progress.note(
                f"{record.method}, seed {record.seed}, diverged at step {len(record.loss)}."
            )


def _status(group: Group) -> str:
    ends = group.records[0].task_end
    task = np.searchsorted(ends, group.step) + 1
    status = f"{group.method}  task {task}/{len(ends)}  step {group.step}/{ends[-1]}"
    latest = [
        record.replace(step=record.step[-1:], probe_correct=record.probe_correct[-1:])
        for record in group.records
        if len(record.step) and record.status != "diverged"
    ]
    if latest:
        accuracy = np.nanmean([record.trace("student").accuracy for record in latest])
        status += f"  accuracy {accuracy:.1%}"
    return status
