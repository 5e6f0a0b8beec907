"""What a job would do and cost. It compiles the programs, to ask them for their memory."""

import json
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np
from rich.filesize import decimal

from jaxcl.parallel import planning, scheduling, vectorising
from jaxcl.parallel.planning import Group
from jaxcl.results.results import load
from jaxcl.runner.job import Job
from jaxcl.storage.trace import Record, RunId
from jaxcl.utils.pytree import size_in_bytes


def describe(job: Job, process: tuple[int, int] = (0, 1)) -> str:
    """The plan is that of one of several hosts, if `process` names one."""
    sweep, (index, shards) = job.sweep, job.shard
    exists = job.workdir.check(sweep.description, job.redo, job.accept_edits)
    stored = load(job.workdir.path) if exists else None
    runs = job.runs_of_host(job.runs, *process)
    redone = [run for run in runs if run.method in job.redo]
    kept = [run for run in runs if run.method not in job.redo]
    remaining = job.remaining(kept, stored) | job.remaining(redone, None)
    seeds, left = len(sweep.config.seeds), len(remaining)
    what = "methods and their settings" if sweep.config.sweep else "methods"
    hidden = "planned", "selected", "redos", "code_fingerprints", "accepted_edits"
    shown = {key: value for key, value in sweep.description.items() if key not in hidden}
    total = len(sweep.runs)
    counts = {
        f"Runs: {total:,} ({what} × seeds = {total // seeds:,} × {seeds:,})": True,
        f"{len(job.runs):,} in shard {index}/{shards}": shards > 1,
        f"{len(runs):,} for process {process[0]}/{process[1]}": process[1] > 1,
        f"{left:,} still to train": left < len(runs),
        f"and then up to {seeds * len(sweep.config.methods):,} for --select": job.select,
    }
    lines = [
        json.dumps(shown, indent=2),
        "",
        f"Work directory: {job.workdir.path}",
        sweep.overview(sweep.runs),
        ", ".join(text for text, applies in counts.items() if applies),
        *dict.fromkeys(_steps(group, job.stop) for group in planning.groups(sweep, sweep.runs)),
    ]
    if remaining:
        lines += _plan(job, planning.groups(sweep, runs), remaining)
    return "\n".join(lines)


def _plan(job: Job, groups: Sequence[Group], remaining: Mapping[RunId, Record]) -> Iterator[str]:
    yield f"Plan, with up to {decimal(int(job.budget))} of device memory:"
    ends = np.zeros(jax.local_device_count(), int)  # The waves so far on each device.
    for share in scheduling.shares(groups, remaining, lambda *_: job.runs_per_device):
        (device_data, needed), group, runs = share.fit(job.budget), share.group, len(share.records)
        layout = device_data.layout
        waves, devices = len(planning.waves(share.records, layout.width)), len(layout.devices)
        ends[share.devices] = ends[share.devices].max() + waves
        manner = f"vectorised {layout.block} at a time" if layout.block > 1 else "taking turns"
        training, evaluation = (w[: job.stop].sum() for w in group.experiment.work(group.method))
        yield (
            f"  {group.label}: {_count(runs, 'run')} in {_count(waves, 'wave')} of up to "
            f"{layout.width} on {_count(devices, 'device')}"
            + (f", {manner}" if layout.per_device > 1 else "")
        )
        yield (
            f"    device memory {decimal(needed)}, disk {decimal(runs * _disk(group))}, "
            f"evaluation {evaluation / (training + evaluation):.0%} of the arithmetic"
            + (", data streamed from the host" if device_data.streamed else "")
        )
    untimed = not job.runs_per_device and len(remaining) > len(ends)
    untimed &= any(vectorising.may_pay(group, len(group.runs)) for group in groups)
    total = f"In all, {_count(int(ends.max()), 'wave')} on {_count(len(ends), 'device')}"
    yield f"{total}, or fewer if a short timing favours vectorising" if untimed else total


def _steps(group: Group, stop: int | None) -> str:
    stream, run = group.experiment.stream, group.run(group.runs[0])
    steps = int(group.experiment.batch_plan(group.method, 0).task_end[-1])
    about = "about " if stream.settings.shuffled or run.traits.chooses_rows else ""
    whose = f" of {group.method}" if run.traits.plans_tasks or run.method.repeats > 1 else ""
    text = f"Steps: {about}{steps:,} a run{whose}, in {stream.tasks} tasks"
    return f"{text}, stopping at {stop}" if stop and stop < steps else text


def _disk(group: Group) -> int:
    """The trace and the last checkpoint of one run, before compression."""
    experiment = group.experiment
    probe_rows = experiment.probe_rows(experiment.batch_plan(group.method, 0))
    models = len(group.run(group.runs[0]).models)
    counts = int(np.count_nonzero(probe_rows)) * experiment.stream.cells.count * models
    return size_in_bytes(group.state_shapes) + 4 * (len(probe_rows) + counts)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
