"""The races: shipped experiments, with the long ones cut to a few steps of each task."""

import dataclasses
import importlib
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxcl
from jaxcl.data import sources
from jaxcl.data.dataset import Split, rank_in_class
from jaxcl.prepare.sweep import Sweep
from tools.race.plan import Plan


@dataclasses.dataclass(frozen=True)
class Work:
    config: str
    method: str = "er"
    seeds: int | None = 1  # None is one for each core.
    overrides: dict[str, Any] = dataclasses.field(default_factory=dict)
    rows: tuple[int, int] = 10**9, 10**9  # Of each class, for training and for the test.
    stop: int = -1  # Before the last step, which would add the test set.


_BRIEFLY = {"stream.epochs": 1, "evaluation.probe": "test", "evaluation.probe_per_class": 25}
_AS_THEY_ARE = {"augmentation.crop_padding": 0, "augmentation.flip": False}  # As the peers' images.
_UNPROBED = {"evaluation.every": 0, "evaluation.probe_per_class": 1}
_HALF_THE_SURVEY = {
    "data.classes": 50,
    "stream.tasks": 10,
    "evaluation.probe": "test",
    "evaluation.probe_per_class": 25,
}

WORKS = {
    "digits": Work("digits", seeds=64),
    "split_mnist": Work("split_mnist:small"),
    # Two steps a task. The probe keeps its 500 rows a task by coming from the test set.
    "cifar10": Work(
        "cifar10",
        overrides={**_BRIEFLY, "stream.batch_size": 128, "evaluation.probe_per_class": 250},
        rows=(128, 250),
    ),
    # The first half of the stream, with two steps a task and a probe of the usual size.
    "cifar100": Work(
        "cifar100",
        overrides={"data.classes": 50, "stream.tasks": 5, **_BRIEFLY, **_AS_THEY_ARE},
        rows=(25, 25),
    ),
    # The first fifth, likewise.
    "mini_imagenet": Work(
        "mini_imagenet",
        overrides={"data.classes": 20, "stream.tasks": 4, **_BRIEFLY},
        rows=(51, 25),
    ),
    # Training alone, as in the online literature: 10 + 10 rows, and 20 steps a task.
    "small_batches": Work(
        "cifar10",
        seeds=None,
        overrides={**_BRIEFLY, **_UNPROBED, "stream.batch_size": 10},
        rows=(100, 1),
    ),
    # Ten classes, and then 12 steps on the next. The whole stream's probe grows 9 times as large.
    "cifar100_nic": Work(
        "cifar100_nic",
        method="ar1",
        overrides={
            "data.classes": 14,
            "stream.tasks": 19,
            "stream.first_task_classes": 10,
            "stream.first_task_epochs": 1,
            "evaluation.probe_per_class": 25,
        },
        rows=(125, 1),
        stop=28,
    ),
    # The class-balancing paper's network and largest batch, on a stream like the last.
    "core50": Work(
        "cifar100_nic:memory1500",
        method="ar1_class_weight",
        overrides={
            "data.classes": 14,
            "data.image_size": 128,
            "stream.tasks": 19,
            "stream.first_task_classes": 10,
            "stream.first_task_epochs": 1,
            "evaluation.probe_per_class": 25,
            "model.name": "mobilenet_v1",
            "model.latent_layer": 19,
        },
        rows=(125, 1),
        stop=20,
    ),
    # The survey's first half, with three mini-batches a task and a probe of the usual size.
    "steady": Work("cifar100_survey", "steady", overrides=_HALF_THE_SURVEY, rows=(6, 25)),
    "steady_training": Work(
        "cifar100_survey", "steady", overrides=_HALF_THE_SURVEY | _UNPROBED, rows=(12, 1)
    ),
    # 10 new and 64 replayed rows, and 10 steps a task.
    "full_width": Work(
        "cifar100",
        overrides={
            **_BRIEFLY,
            **_AS_THEY_ARE,
            **_UNPROBED,
            "data.classes": 20,
            "stream.tasks": 2,
            "stream.batch_size": 10,
            "memory.batch_size": 64,
            "model.name": "full_resnet18",
        },
        rows=(10, 1),
    ),
}


def prepare(work: Work, folder: Path) -> None:
    """Write the data, which all contenders load, and the batches and probe of seed 0."""
    overrides = work.overrides | {"methods": work.method, "evaluation.test_every": 0}
    dataset = sources.load(jaxcl.load_config(work.config, overrides).data, None, False)
    arrays = _cut(dataset.train, "train", work.rows[0]) | _cut(dataset.test, "test", work.rows[1])
    np.savez(folder / "data.npz", **arrays)
    if overrides.get("model.name") == "mobilenet_v1":
        overrides |= random_mobilenet(folder)
    seeds = work.seeds or jax.local_device_count()
    overrides |= {"data.source": str(folder / "data.npz"), "seeds": f"0-{seeds - 1}"}
    sweep = Sweep(jaxcl.load_config(work.config, overrides))
    experiment = sweep.experiment(sweep.runs[0])
    config = experiment.config
    steps = experiment.batch_plan(0)
    stream = steps.stream
    latents = experiment.model.latents
    scale = latents.encoder if latents else experiment.network
    plan = Plan(
        config=work.config,
        overrides=overrides,
        seeds=seeds,
        method=work.method,
        network=config.model.name,
        width=config.model.width,
        latent_layer=config.model.latent_layer,
        parameters=experiment.network.parameters,
        classes=dataset.classes,
        mean=list(scale.mean),
        std=list(scale.std),
        learning_rate=config.optimizer.learning_rate,
        momentum=config.optimizer.momentum,
        weight_decay=config.optimizer.weight_decay,
        epochs=config.stream.epochs,
        crop_padding=config.augmentation.crop_padding,
        memory=config.memory.size,
        replayed=config.memory.batch_size or stream.batch_size,
        task_end=steps.task_end.tolist(),
        probe_rows=experiment.probe_rows(steps)[: work.stop].tolist(),
    )
    tasks = [steps.batches(task) for task in range(stream.tasks)]
    valid = np.concatenate([task.valid for task in tasks])
    slots = [np.full(task.valid.shape, -1) if task.slot is None else task.slot for task in tasks]
    new = valid & (np.concatenate(slots) < 0)
    probe_x, probe_y = (arrays[f"{a}_{stream.cells.probe_split}"][stream.probe] for a in "xy")
    plan.write(
        folder,
        index=np.where(new, np.concatenate([task.index for task in tasks]), -1),
        slot=np.concatenate(slots),  # Where the method names them itself.
        probe_x=probe_x,
        probe_y=probe_y,
    )


def random_mobilenet(folder: Path) -> dict[str, Any]:
    """Write weights, which cost the same as trained ones, and return the settings that use them."""
    path = str(folder / "mobilenet.safetensors")
    importlib.import_module("tests.models.peers").write_random("timm_mobilenet", path)
    return {"model.weights": path, "model.mean": (0.5,) * 3, "model.std": (0.5,) * 3}


def _cut(split: Split, name: str, per_class: int) -> dict[str, Any]:
    rows = np.flatnonzero(rank_in_class(split.y) < per_class)
    return {f"x_{name}": split.x[rows], f"y_{name}": split.y[rows]}


if __name__ == "__main__":
    prepare(WORKS[sys.argv[1]], Path(sys.argv[2]))
