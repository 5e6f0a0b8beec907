"""A few steps of each family of methods on the device, beside the same on the CPU."""

import functools
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

import jaxcl
from tools.accelerator import stand_ins
from tools.accelerator.pieces import Piece, Result, Site, provenance, succeed

Tolerance = tuple[float, float]  # Of the largest loss: in the first two steps, and in all.

# Rounding grows with each step, and much faster where batch normalisation meets ReLU.
_DENSE = (1e-4, 2e-3)
_NORMALISED = (1e-3, 2e-2)
_BFLOAT16 = (3e-2, 0.1)

# Three tasks of about four steps.
_BRIEFLY = {
    "stream.tasks": 3,
    "stream.epochs": 2,
    "stream.batch_size": 16,
    "memory.size": 18,
    "evaluation.probe_per_class": 4,
    "compute.matmul_precision": "highest",
}

_CALL_EXPORTED = """
import pathlib, sys, jax, numpy
folder, data = map(pathlib.Path, sys.argv[2:])
assert jax.default_backend() == sys.argv[1], f"JAX has chosen the {jax.default_backend()}."
program = jax.export.deserialize((folder / "model.jax").read_bytes())
numpy.save(folder / "logits.npy", program.call(numpy.load(data)["x_test"]))
"""


def _flags(config: str, methods: str, changes: dict[str, object]) -> list[str]:
    changes = _BRIEFLY | {"optimizer.learning_rate": 0.005} | changes
    overrides = [f"--config.{key}={value}" for key, value in changes.items()]
    return [f"--config={config}", f"--methods={methods}", "--seeds=0,1", *overrides]


def _images(site: Site) -> Path:
    return stand_ins.images(site, classes=6, train=20, test=10)


def _dense(config: str, methods: str) -> Callable[[Site], list[str]]:
    return lambda site: _flags(config, methods, {"data.classes": 6, "data.train_per_class": 20})


def _convolutional(site: Site) -> list[str]:
    return _flags("cifar10", "er_ed", {"data.source": _images(site), "model.width": 8})


def _latent(site: Site) -> list[str]:
    changes: dict[str, object] = {"data.source": _images(site), "data.image_size": 64}
    changes |= {"model.weights": stand_ins.resnet18(site), "model.latent_layer": 7}
    changes |= {"stream.first_task_classes": 2, "stream.first_task_epochs": 1, "stream.visits": 1}
    return _flags("cifar100_nic", "ar1_class_weight", changes)


_FAMILIES = {
    "boundaries": _dense("digits", "er_ed,agem,ewc"),
    "online": _dense("digits:online", "er_mt_ed,stable,steady,mir"),
    "convolutional": _convolutional,
    "latent": _latent,
}


def pieces() -> dict[str, Piece]:
    checks: dict[str, Piece] = {name: functools.partial(_family, name) for name in _FAMILIES}
    checks["vectorised"] = functools.partial(
        _variation, "vectorised", "--runs-per-device=2", _NORMALISED
    )
    checks["bfloat16"] = functools.partial(
        _variation, "bfloat16", "--config.compute.dtype=bfloat16", _BFLOAT16
    )
    checks["default-precision"] = functools.partial(
        _variation, "default-precision", "--config.compute.matmul_precision=default", _BFLOAT16
    )
    checks |= {"resuming": _resuming, "export": _export}
    return {f"check-{name}": piece for name, piece in checks.items()}


def _family(name: str, site: Site) -> Result:
    flags = _FAMILIES[name](site)
    ours = _fresh(site, name)
    theirs = _fresh(site, f"{name}-cpu")
    normalised = name in ("convolutional", "latent")
    alone = ["--runs-per-device=1"] if normalised else []
    succeed(site.start(ours, *flags, *alone), site.start(theirs, *flags, reference=True))
    return _compared(ours, theirs, _NORMALISED if normalised else _DENSE)


def _variation(name: str, flag: str, tolerance: Tolerance, site: Site) -> Result:
    succeed(
        site.start(ours := _fresh(site, name), *_convolutional(site), "--runs-per-device=1", flag)
    )
    return _compared(ours, _plain(site), tolerance)


def _resuming(site: Site) -> Result:
    ours = _fresh(site, "resuming")
    for stop in ["--stop-after=6"], []:
        succeed(site.start(ours, *_convolutional(site), "--runs-per-device=1", *stop))
    return _compared(ours, _plain(site), _NORMALISED)


def _export(site: Site) -> Result:
    """Compare the exported program on the device with the exported weights on the CPU."""
    folder = _fresh(site, "exported")
    command = "from jaxcl.main import command; command()"
    flags = "export", _plain(site), "--seed=0", f"--out={folder}"
    succeed(subprocess.Popen([sys.executable, "-c", command, *flags]))
    succeed(
        subprocess.Popen(
            [sys.executable, "-c", _CALL_EXPORTED, site.platform, folder, _images(site)]
        )
    )
    expected = jaxcl.load_model(folder).logits(np.load(_images(site))["x_test"])
    return _verdict([_error(np.load(folder / "logits.npy"), expected)], [1e-3])


def _plain(site: Site) -> Path:
    """Train the convolutional runs one at a time in float32, unless an earlier piece has."""
    if not site.read("check-convolutional").get("devices"):
        succeed(
            site.start(site.work("convolutional"), *_convolutional(site), "--runs-per-device=1")
        )
    return site.work("convolutional")


def _fresh(site: Site, name: str) -> Path:
    shutil.rmtree(site.work(name), ignore_errors=True)
    return site.work(name)


def _compared(ours: Path, theirs: Path, tolerance: Tolerance) -> Result:
    losses = ([record.loss for record in jaxcl.load(each)._records] for each in (ours, theirs))
    pairs = list(zip(*losses, strict=True))
    errors = [np.max([_error(a[:end], b[:end]) for a, b in pairs]) for end in (2, None)]
    return _verdict(errors, tolerance) | provenance(ours)


def _error(ours: np.ndarray, theirs: np.ndarray) -> float:
    return float(np.abs(ours - theirs).max() / np.abs(theirs).max())


def _verdict(errors: Sequence[float], tolerances: Sequence[float]) -> Result:
    status = "done" if np.less_equal(errors, tolerances).all() else "failed"
    return {"status": status, "errors": errors, "tolerances": tolerances}
