"""The race on one device: each way of sharing it and each precision, beside the PyTorch loop."""

import dataclasses
import functools
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from tools.accelerator import stand_ins
from tools.accelerator.pieces import Piece, Result, Site
from tools.race import works
from tools.race.plan import Plan
from tools.race.processes import child, side_by_side

_ALONE = "--runs-per-device=1"
_VECTORISED = "--runs-per-device=8"

# For each work, jaxcl's entries with their processes and flags.
_OURS: dict[str, dict[str, tuple[Any, ...]]] = {
    "cifar10": {
        "alone": (1, _ALONE),
        "vectorised": (1, _VECTORISED),
        "two-processes": (2, _ALONE),
        "bfloat16": (1, "--bfloat16", _ALONE),
        "highest": (1, "--exact", _ALONE),
    },
    "cifar100_nic": {"alone": (1, _ALONE), "vectorised": (1, _VECTORISED)},
    "digits": {"vectorised": (1,)},
    "steady": {"alone": (1, _ALONE), "vectorised": (1, _VECTORISED)},
}
# Whether the loop has bfloat16 autocast, and whether it is compiled.
_PEERS = {"float32": (0, 0), "autocast": (1, 0), "compiled-autocast": (1, 1)}


def pieces() -> dict[str, Piece]:
    timings: dict[str, Piece] = {}
    for work, entries in _OURS.items():
        timings |= {f"time-{work}-jaxcl-{e}": functools.partial(_ours, work, e) for e in entries}
        timings |= {f"time-{work}-pytorch-{e}": functools.partial(_peer, work, e) for e in _PEERS}
    return timings


def _ours(work: str, entry: str, site: Site) -> Result:
    folder = _prepared(work, site)
    (processes, *flags) = _OURS[work][entry]
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(0.75 / processes)
    if site.platform == "tpu" and processes > 1:
        return {"status": "skipped", "cause": ["A TPU serves one process at a time."]}
    os.environ["JAX_PLATFORMS"] = {"gpu": "cuda"}.get(site.platform, site.platform)
    return _result(
        work, side_by_side(processes, sys.executable, "with_jaxcl", folder, *flags), site
    )


def _peer(work: str, entry: str, site: Site) -> Result:
    if not (tuned := _tuning(work, site)):
        return {"status": "skipped", "cause": [f"{site.peers} has no PyTorch for this device."]}
    peer = _prepared(work, site), tuned["threads"], tuned["block"], *_PEERS[entry]
    loop = "with_steady" if work == "steady" else "with_loop"
    return _result(work, side_by_side(tuned["at_once"], site.peers, loop, *peer), site)


def _result(work: str, answer: dict[str, Any], site: Site) -> Result:
    steps = len(Plan.read(_prepared(work, site)).timed)
    tuned = _tuning(work, site)
    return {
        "status": "done",
        "work": work,
        "ms_a_step": 1000 * answer["seconds"] / steps,  # Of one run.
        "of_float32_peak": tuned["floor"] / answer["seconds"] if tuned else None,
        "host_share": answer.get("host_share"),
        "device_bytes": answer["device_bytes"],
    }


def _tuning(work: str, site: Site) -> dict[str, Any] | None:
    """Find the loop's best settings and the device's peak, or None without PyTorch."""
    file = _prepared(work, site) / "tuning.json"
    if not file.exists():
        test = f"from tools.race.pytorch import DEVICE; exit(DEVICE.type != {site.platform!r})"
        if subprocess.call([site.peers, "-c", test.replace("'gpu'", "'cuda'")]):
            return None
        file.write_text(json.dumps(child(site.peers, "tuning", file.parent)))
    return dict(json.loads(file.read_text()))


def _prepared(name: str, site: Site) -> Path:
    folder = site.work(f"race-{name}")
    if not (folder / "tables.npz").exists():
        folder.mkdir(exist_ok=True)
        works.prepare(_work(name, site), folder)
    return folder


def _work(name: str, site: Site) -> works.Work:
    """Lengthen the race's work for an accelerator, or shorten it for a trial."""
    work = works.WORKS[name]
    changes = dict[str, Any]()
    if name == "digits":
        return dataclasses.replace(work, seeds=8 if site.small else 1000)
    if name == "cifar10":
        classes, rows, seeds = (10, (16, 5), 2) if site.small else (10, (2560, 250), 6)
        changes["evaluation.probe_per_class"] = rows[1]
        changes |= (
            {"stream.batch_size": 16, "model.width": 8}
            if site.small
            else {"stream.batch_size": 256}
        )
    elif name == "steady":
        classes, rows, seeds = (10, (10, 2), 2) if site.small else (50, (40, 25), 5)
        changes |= {"data.classes": classes, "stream.tasks": classes // 5}
        changes["evaluation.probe_per_class"] = rows[1]
        changes |= {"model.width": 8} if site.small else {}
    else:
        classes, rows, seeds = (12, (45, 1), 2) if site.small else (30, (500, 1), 5)
        changes |= {"model.weights": str(stand_ins.resnet18(site)), "data.classes": classes}
        changes["stream.tasks"] = 1 + 10 + 2 * (classes - 10)  # Each class comes in two halves.
        changes |= {"data.image_size": 32, "memory.size": 100} if site.small else {}
    changes["data.source"] = str(stand_ins.images(site, classes, *rows))
    return dataclasses.replace(
        work, overrides=work.overrides | changes, rows=rows, seeds=seeds, stop=-1
    )
