"""What a command records in its work directory: checkpoints, traces and provenance."""

import concurrent.futures
import datetime
import importlib.metadata
import itertools
import json
import platform
import subprocess
import warnings
from collections.abc import Sequence
from typing import Any

import jax

from jaxcl.core.state import State
from jaxcl.data import checksums
from jaxcl.data.dataset import Dataset
from jaxcl.errors import InputError
from jaxcl.kernels import library, products
from jaxcl.parallel.wave import Wave
from jaxcl.prepare.experiment import ResolvedRun
from jaxcl.runner.job import Job
from jaxcl.storage import checkpoints, files
from jaxcl.storage.locks import Lock
from jaxcl.storage.trace import Record, RunId, seeds_by_method
from jaxcl.storage.workdir import Workdir
from jaxcl.utils import paths

_PACKAGES = "jaxcl", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "pillow"


class Saver:
    """Writes the runs that `lock` holds."""

    def __init__(self, workdir: Workdir, lock: Lock):
        self._workdir = workdir
        self._lock = lock
        self._count = itertools.count()
        self._written: dict[RunId, Record] = {}

    def write_traces(self, records: Sequence[Record]) -> None:
        """Write the traces that changed. They may be ahead of their checkpoints, unless done."""
        self._lock.check()
        changed = [record for record in records if self._written.get(record.id) is not record]
        # Each write waits for a disk or a bucket, and a wave may have a thousand runs.
        with concurrent.futures.ThreadPoolExecutor(16) as pool:
            list(pool.map(self._workdir.write_record, changed))
        self._written = {record.id: record for record in records}

    def save(self, wave: Wave) -> None:
        """Write a checkpoint, point the traces to it, and only then drop what it supersedes."""
        self._lock.check()
        before = list(wave.records)
        method = before[0].method
        # A run that has ended or diverged earlier is no longer what its row of the state holds.
        current = [
            i for i, r in enumerate(before) if r.status != "diverged" and len(r.loss) == wave.step
        ]
        if current:
            name = f"step-{wave.step}-{self._lock.id}-{next(self._count)}"
            states = jax.tree.map(lambda a: a[current], wave.states())
            checkpoints.save(self._workdir.checkpoint(method, name), states)
            for row, i in enumerate(current):
                wave.records[i] = before[i].with_checkpoint(name, row)
        self.write_traces(wave.records)
        superseded = {name for record in before for name in record.checkpoints}
        superseded -= {name for record in wave.records for name in record.checkpoints}
        for name in superseded:
            if self._lock.id in name:  # An earlier process's may hold runs of other waves too.
                files.remove(self._workdir.checkpoint(method, name))

    def restore(self, records: Sequence[Record], like: State) -> tuple[list[State], list[Record]]:
        """Return `(states, [])`, or `([], records)` with those of a damaged checkpoint moved back.

        New runs have no states.
        """
        if not records[0].checkpoint:
            return [], []
        states: dict[Record, State] = {}
        for name in dict.fromkeys(record.checkpoint for record in records):
            saved = [record for record in records if record.checkpoint == name]
            path = self._workdir.checkpoint(saved[0].method, name)
            try:
                rows = checkpoints.restore(path, like, [record.checkpoint_row for record in saved])
            except checkpoints.DamagedCheckpoint as error:
                step = min(len(record.at_previous_checkpoint().loss) for record in saved)
                earlier = f"the one before, at step {step}" if step else "the start"
                warnings.warn(
                    f"The checkpoint {path} is damaged ({error}). Its runs go back to {earlier}.",
                    stacklevel=1,
                )
                return [], [r.at_previous_checkpoint() if r in saved else r for r in records]
            states |= dict(zip(saved, rows, strict=True))
        return [states[record] for record in records], []


def append_provenance(job: Job, runs: Sequence[ResolvedRun], process: tuple[int, int]) -> None:
    """Add to provenance.json what this command trains, where and on which data."""
    seeds = seeds_by_method(run.id for run in runs)
    notes: dict[str, list[str]] = {}
    for experiment in job.sweep.experiments:
        notes.setdefault(experiment.method, []).extend(experiment.notes)
    command = {
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "runs": seeds,
        "notes": {method: list(dict.fromkeys(notes[method])) for method in seeds},
        "arguments": job.arguments,
        "shard": (job.shard, job.shards),
        "process": process,
        "versions": {"python": platform.python_version()} | {p: _version(p) for p in _PACKAGES},
        "commit": _commit(),
        "host": platform.node(),
        "platform": platform.platform(),
        "devices": [device.device_kind for device in jax.local_devices()],
        "kernels": _kernels(runs),
    }
    file = job.workdir.path / "provenance.json"
    with job.workdir.edit_lock():
        content = files.read(file) or b'{"commands": []}'
        try:
            stored = json.loads(content)
            commands = [*stored["commands"], command]
            earlier = [stored["data"], *stored.get("other_data", ())] if "data" in stored else []
            data = {each["fingerprint"]: each for each in earlier}
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{file} is damaged ({error!r}). Move it away to go on.") from error
        # An export takes its normalisation and its classes' names from these.
        data |= {d.fingerprint: checksums.seal(_data(d)) for d in job.sweep.datasets.values()}
        first, *others = data.values()
        updated = {"data": first, "other_data": others, "commands": commands}
        job.workdir.write_json(file.name, updated)


def _kernels(runs: Sequence[ResolvedRun]) -> str:
    """Say whether XLA or the C++ kernels ran, as they round differently. A small MLP uses none."""
    least = products.LEAST_INPUTS * products.LEAST_OUTPUTS
    used = any(
        each.model.latents or each.network.spatial or each.network.parameters >= least
        for each in {run.experiment for run in runs}
    )
    lanes = library.widest() if used else None
    return f"cpp, {32 * lanes}-bit vectors" if lanes else "xla"


def _data(dataset: Dataset) -> dict[str, Any]:
    mean, std = dataset.normalisation
    return {
        "fingerprint": dataset.fingerprint,
        "shape": dataset.shape,
        "dtype": dataset.train.x.dtype.name,
        "class_names": dataset.class_names,
        "domain_names": dataset.domain_names,
        "feature_names": dataset.feature_names,
        "text_columns": dataset.text_columns,
        "notes": dataset.notes,
        "mean": mean,
        "std": std,
    }


def _version(package: str) -> Any:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _commit() -> str | None:
    """Find jaxcl's own commit, if it runs from a checkout or was installed from a git URL."""
    root = paths.PACKAGE.parent
    try:
        if (root / ".git").exists():
            describe = "git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"
            result = subprocess.run(describe, cwd=root, capture_output=True, text=True, check=True)
            return result.stdout.strip()
        origin = importlib.metadata.distribution("jaxcl").read_text("direct_url.json") or "{}"
        return json.loads(origin).get("vcs_info", {}).get("commit_id")
    except (OSError, subprocess.CalledProcessError, importlib.metadata.PackageNotFoundError):
        return None
