"""The races: shipped experiments, with the long ones cut to a few steps of each task."""

import dataclasses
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
        overrides={
            **_BRIEFLY,
            "stream.batch_size": 10,
            "evaluation.every": 0,
            "evaluation.probe_per_class": 1,
        },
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
}


def prepare(work: Work, folder: Path) -> None:
    """Write the data, which all contenders load, and the batches and probe of seed 0."""
    overrides = work.overrides | {"methods": work.method, "evaluation.test_every": 0}
    dataset = sources.load(jaxcl.load_config(work.config, overrides).data, None, False)
    arrays = _cut(dataset.train, "train", work.rows[0]) | _cut(dataset.test, "test", work.rows[1])
    np.savez(folder / "data.npz", **arrays)
    seeds = work.seeds or jax.local_device_count()
    overrides |= {"data.source": str(folder / "data.npz"), "seeds": f"0-{seeds - 1}"}
    sweep = Sweep(jaxcl.load_config(work.config, overrides))
    experiment = sweep.experiment(sweep.runs[0])
    config = sweep.config
    steps = experiment.batch_plan(0)
    stream = steps.stream
    latents = experiment.model.latents
    scale = latents.encoder if latents else experiment.network
    plan = Plan(
        config=work.config,
        overrides=overrides,
        seeds=seeds,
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
        memory=config.memory.size,
        replayed=stream.batch_size,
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


def _cut(split: Split, name: str, per_class: int) -> dict[str, Any]:
    rows = np.flatnonzero(rank_in_class(split.y) < per_class)
    return {f"x_{name}": split.x[rows], f"y_{name}": split.y[rows]}


if __name__ == "__main__":
    prepare(WORKS[sys.argv[1]], Path(sys.argv[2]))
