"""Write provenance.json: what ran, where and on which data, for each command that trained."""

import datetime
import importlib.metadata
import json
import platform
import subprocess
from collections.abc import Sequence
from typing import Any

import jax

from jaxcl.data import checksums
from jaxcl.data.dataset import Dataset
from jaxcl.errors import InputError
from jaxcl.kernels import library, products
from jaxcl.prepare.experiment import ResolvedRun
from jaxcl.runner.job import Job
from jaxcl.storage import files
from jaxcl.storage.trace import seeds_by_method
from jaxcl.utils import paths

_PACKAGES = "jaxcl", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "pillow"


def append(job: Job, runs: Sequence[ResolvedRun], process: tuple[int, int]) -> None:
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
