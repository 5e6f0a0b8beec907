"""Time and memory of `jaxcl report` over made-up traces.

The traces have noise and a dip at each switch, so they also serve to try the figures' layout.
"""

from pathlib import Path
from typing import Any

import numpy as np

from jaxcl.config import Config
from jaxcl.config.fields import as_dict
from jaxcl.methods.recipes import BUILT_IN
from jaxcl.storage.description import FORMAT_VERSION, completed
from jaxcl.storage.trace import LOGIT_EDGES, Record, RunId
from jaxcl.storage.workdir import Workdir
from tools.benchmark.processes import jaxcl_command, measure

RATE = "optimizer.learning_rate"
PROBE = 25


def made_up(run: RunId, number: int, steps: int, tasks: int, classes: int) -> Record:
    """Make up a run. With more tasks than classes, the classes return."""
    random = np.random.default_rng([number, run.seed])
    task_end = np.arange(1, tasks + 1) * steps // tasks
    step = np.arange(1, steps + 1)
    task = np.searchsorted(task_end, step)
    since = (step - np.append(0, task_end)[task]) / max(steps / tasks / 20, 1)
    first = np.arange(classes) * min(tasks, classes) // classes
    task_classes = first == np.arange(tasks)[:, None] % classes
    dip = (since * np.exp(1 - since))[:, None] / (1.2 + number)
    old = (0.9 - 0.3 * (task[:, None] - first) / tasks - run.changes.get(RATE, 0)) * (1 - dip)
    chance = np.where(task_classes[task], 0.9 * (1 - np.exp(-since))[:, None], old)
    correct = random.binomial(PROBE, chance.clip(0, 1) * (first <= task[:, None])).astype(np.int32)
    noise = random.lognormal(0, 0.2, (steps, 3))
    scalars = np.column_stack([0.3 + 8 * np.exp(-since), 0.2 + 4 * dip, -dip]) * noise
    bells = np.exp(-(((LOGIT_EDGES[1:] - [[-3], [5]]) / (2 + number / 3)) ** 2))
    return Record(
        **run._asdict(),
        models=("student",),
        task_end=task_end,
        task_classes=task_classes,
        probe_size=np.full(classes, PROBE),
        test_size=np.full(classes, PROBE),
        loss=scalars[:, 0].astype(np.float32),
        step=step,
        probe_correct=correct[:, None],
        test_correct=correct[task_end - 1, None],
        status="done",
        scalar_names=("plasticity_norm", "stability_norm", "gradient_cosine"),
        scalars=scalars.astype(np.float32),
        logit_counts=random.poisson(100 * bells, (tasks, 1, *bells.shape)).astype(np.int32),
    )


def fill(folder: Path, methods: int, seeds: int, rates: list[float], **sizes: int) -> None:
    names = tuple(BUILT_IN)[:methods]
    workdir = Workdir(folder)
    config: dict[str, Any] = as_dict(Config(methods=names, seeds=tuple(range(seeds))))
    config |= {"sweep": [{"values": {RATE: rates}, "methods": None}] if rates else []}
    workdir.open(completed(config | {"format_version": FORMAT_VERSION, "data_fingerprint": "none"}))
    for number, name in enumerate(names):
        for changes in [{RATE: rate} for rate in rates] or [{}]:
            for seed in range(seeds):
                workdir.write_record(
                    made_up(RunId.from_changes(name, changes, seed), number, **sizes)
                )


def run(folder: Path, **sizes: Any) -> None:
    if not folder.exists():
        fill(folder, **sizes)
    spent = measure(jaxcl_command("report", folder), stderr=None)
    peak = spent.peak_bytes / 1e9
    page = (folder / "report.html").stat().st_size / 1e6
    print(f"{spent.seconds:.1f} s, {peak:.2f} GB at most, and a page of {page:.1f} MB")
