"""What a job would do and cost. It compiles the programs, to ask them for their memory."""

import json
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np
from rich.filesize import decimal

from jaxcl.parallel import planning, scheduling
from jaxcl.parallel.workload import Workload
from jaxcl.prepare.experiment import Experiment, ResolvedRun
from jaxcl.results.results import load
from jaxcl.runner.job import Job
from jaxcl.runner.progress import overview
from jaxcl.storage.trace import Record, RunId
from jaxcl.utils.pytree import size_in_bytes


def describe(job: Job, process: tuple[int, int] = (0, 1)) -> str:
    """Describe the job. The plan is that of one of several hosts, if `process` names one."""
    sweep = job.sweep
    exists = job.workdir.check(sweep.description, job.redo, job.accept_edits)
    stored = load(job.workdir.path)._records if exists else []
    runs = scheduling.runs_of_host(job.runs, *process)
    remaining = job.remaining(runs, [record for record in stored if record.method not in job.redo])
    hidden = "planned", "selected", "redos", "code_fingerprints", "accepted_edits"
    shown = {key: value for key, value in sweep.description.items() if key not in hidden}
    what = "methods and their settings" if sweep.config.sweep else "methods"
    seeds = len(sweep.config.seeds)
    total = len(sweep.runs)
    counts = {
        f"Runs: {total:,} ({what} × seeds = {total // seeds:,} × {seeds:,})": True,
        f"{len(job.runs):,} in shard {job.shard}/{job.shards}": job.shards > 1,
        f"{len(runs):,} for process {process[0]}/{process[1]}": process[1] > 1,
        f"{len(remaining):,} still to train": len(remaining) < len(runs),
        f"and then up to {seeds * len(sweep.config.methods):,} for --select": job.select,
    }
    groups = planning.groups(ResolvedRun(experiment, 0) for experiment in sweep.experiments)
    lines = [
        json.dumps(shown, indent=2),
        "",
        overview(job.workdir, sweep.experiments),
        ", ".join(text for text, applies in counts.items() if applies),
        *dict.fromkeys(_steps(group[0].experiment, job.stop) for group in groups),
    ]
    if remaining:
        lines += _plan(job, runs, remaining)
    return "\n".join(lines)


def _plan(
    job: Job, runs: Sequence[ResolvedRun], remaining: Mapping[RunId, Record]
) -> Iterator[str]:
    yield f"Plan, with up to {decimal(int(job.budget))} of device memory:"
    ends = np.zeros(jax.local_device_count(), int)  # The waves so far on each device.
    for share in scheduling.shares(runs, remaining, lambda _: job.runs_per_device):
        device_data, needed = share.fit(job.budget)
        layout = device_data.layout
        experiment = share.runs[0].experiment
        records = share.records(remaining)
        waves = len(planning.waves(records, layout.width))
        ends[share.devices] = ends[share.devices].max() + waves
        manner = f"vectorised {layout.block} at a time" if layout.vectorised else "taking turns"
        disk = len(records) * _disk(experiment)
        training, evaluation = Workload(experiment, layout.vectorised).left(stop=job.stop)
        yield (
            f"  {planning.label(share.runs)}: {_count(len(records), 'run')} in "
            f"{_count(waves, 'wave')} of up to {layout.width} on "
            f"{_count(len(layout.devices), 'device')}"
            + (f", {manner}" if layout.per_device > 1 else "")
        )
        yield (
            f"    device memory {decimal(needed)}, disk {decimal(disk)}, "
            f"evaluation {evaluation / (training + evaluation):.0%} of the arithmetic"
            + (", data streamed from the host" if device_data.streamed else "")
        )
    untimed = not job.runs_per_device and len(remaining) > len(ends)
    untimed &= any(map(scheduling.vectorising_may_pay, planning.groups(runs)))
    total = f"In all, {_count(int(ends.max()), 'wave')} on {_count(len(ends), 'device')}"
    yield f"{total}, or fewer if a short timing favours vectorising" if untimed else total


def _steps(experiment: Experiment, stop: int | None) -> str:
    spec = experiment.spec
    steps = int(experiment.batch_plan().task_end[-1])
    about = "about " if experiment.stream.settings.shuffled or spec.traits.chooses_rows else ""
    whose = f" of {experiment.method}" if spec.traits.plans_tasks or spec.method.repeats > 1 else ""
    text = f"Steps: {about}{steps:,} a run{whose}, in {experiment.stream.tasks} tasks"
    return f"{text}, stopping at {stop}" if stop and stop < steps else text


def _disk(experiment: Experiment) -> int:
    """Count the bytes of one run's trace and last checkpoint, before compression."""
    probe_rows = experiment.probe_rows(experiment.batch_plan())
    counts_each = experiment.stream.cells.count * len(experiment.spec.models)
    counts = int(np.count_nonzero(probe_rows)) * counts_each
    return size_in_bytes(experiment.state_shapes) + 4 * (len(probe_rows) + counts)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
