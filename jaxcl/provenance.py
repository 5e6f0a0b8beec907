"""What ran, where and on which data: one entry for each command that trained."""

import datetime
import importlib.metadata
import json
import platform
import subprocess
from pathlib import Path
from typing import Any

import jax

from jaxcl.data.dataset import Dataset
from jaxcl.errors import InputError
from jaxcl.workdir import Workdir

_PACKAGES = "jaxcl", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "pillow"


def append(workdir: Workdir, dataset: Dataset, runs: dict[str, list[int]]) -> None:
    file = workdir.path / "provenance.json"
    try:
        earlier = list(json.loads(file.read_bytes())["commands"]) if file.exists() else []
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged ({error!r}). Move it away to go on.") from error
    mean, std = dataset.normalisation
    data = {
        "fingerprint": dataset.fingerprint,
        "shape": dataset.shape,
        "class_names": dataset.class_names,
        "mean": mean,
        "std": std,
    }
    command = {
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "runs": runs,
        "versions": {"python": platform.python_version()} | {p: _version(p) for p in _PACKAGES},
        "commit": _commit(),
        "platform": platform.platform(),
        "devices": [device.device_kind for device in jax.devices()],
    }
    workdir.write_json(file.name, {"data": data, "commands": [*earlier, command]})


def _version(package: str) -> Any:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _commit() -> str | None:
    """jaxcl's own commit, if it runs from a checkout or was installed from a git URL."""
    root = Path(__file__).parents[1]
    try:
        if (root / ".git").exists():
            describe = "git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"
            result = subprocess.run(describe, cwd=root, capture_output=True, text=True, check=True)
            return result.stdout.strip()
        origin = importlib.metadata.distribution("jaxcl").read_text("direct_url.json") or "{}"
        return json.loads(origin).get("vcs_info", {}).get("commit_id")
    except (OSError, subprocess.CalledProcessError, importlib.metadata.PackageNotFoundError):
        return None
