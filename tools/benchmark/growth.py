"""How time and memory grow with the size of an experiment.

With a config, it times the steps of `er` with ten times the memory, and ten times the steps.
--whole measures whole commands with more tasks or classes, and --absurd how soon an absurd one is
refused. Both cap the command's memory, and need Linux.
"""

import os
import resource
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import jaxcl
from jaxcl.parallel import planning
from jaxcl.parallel.workload import Workload
from jaxcl.prepare.sweep import Sweep
from tools.benchmark import stopwatch
from tools.benchmark.processes import Spent, measure_run

CAP = 4 * 10**9
USUAL: dict[str, Any] = {"methods": "er", "seeds": "0", "stream.epochs": 1}
PERMUTED = {"stream.scenario": "permuted", "data.train_per_class": 10, "evaluation.every": 0}
# The smaller and the larger of each pair. `classes` makes data with so many.
WHOLE: dict[str, list[dict[str, Any]]] = {
    "tasks": [{"classes": 1000, "stream.tasks": n} for n in (100, 1000)],
    "permuted": [PERMUTED | {"stream.tasks": n, "evaluation.test_every": 0} for n in (100, 1000)],
    "classes": [{"classes": n, "stream.tasks": 10, "evaluation.every": 100} for n in (1000, 10000)],
}
ABSURD = [
    "--config.stream.epochs=1000000000",
    "--config.recipes.er.repeats=1000000000",
    "--config.stream.scenario=permuted --config.stream.tasks=90000",
    "--config.stream.scenario=permuted --config.stream.tasks=10000",
    "--config.stream.epochs=10000 --config.recipes.er.repeats=10000",
    "--config.stream.epochs=1000000",
    "--config.stream.visits=10000 --config.stream.classes_per_task=1",
    "--config.model.width=65536",
    "--config.data.image_size=4096",
    "--methods=ar1 --config.memory.size=1000000000",
    "--seeds=0-999999999",
    "--seeds=0-999999",
    " ".join(
        f"--sweep={path}={','.join(map(str, range(1, 101)))}"
        for path in ("memory.size", "stream.epochs", "model.width")
    ),
]


def command(flags: list[str]) -> Spent:
    """Measure `jaxcl run` under the cap, with no compiled programs."""
    with tempfile.TemporaryDirectory() as compiled:
        return measure_run(
            *("--config=digits", "--methods=er", *flags),
            watch=lambda pid: resource.prlimit(pid, resource.RLIMIT_DATA, (CAP, CAP)),
            stdout=subprocess.DEVNULL,
            env=os.environ | {"JAX_COMPILATION_CACHE_DIR": compiled},
        )


def cost(spent: Spent) -> str:
    return f"{spent.cpu_seconds:.1f} CPU s, {spent.peak_bytes / 1e9:.2f} GB"


def with_classes(classes: int, folder: str) -> Path:
    """Ten rows of 32 features to train on, and two to test, around a centre for each class."""
    random = np.random.default_rng(0)
    path = Path(folder, f"{classes}.npz")
    centres = 2 * random.normal(size=(classes, 32))
    arrays = dict[str, Any]()
    for split, rows in ("train", 10), ("test", 2):
        y = np.arange(classes).repeat(rows)
        arrays |= {f"x_{split}": centres[y] + random.normal(size=(len(y), 32)), f"y_{split}": y}
    np.savez(path, **arrays)
    return path


def multiplications(overrides: dict[str, Any]) -> float:
    """Count the multiplications of all the run's passes, in training and in evaluation."""
    sweep = Sweep(jaxcl.load_config("digits", overrides))
    experiment = sweep.experiment(sweep.runs[0])
    return float(Workload(experiment).left().sum() * experiment.network.multiplications)


def whole_commands(names: list[str], folder: str) -> None:
    for name in names:
        for changes in WHOLE[name]:
            overrides = USUAL | changes
            if classes := overrides.pop("classes", None):
                overrides["data.source"] = with_classes(classes, folder)
            spent = command([f"--config.{path}={value}" for path, value in overrides.items()])
            work = f"{multiplications(overrides) / 1e9:.3g} billion multiplications"
            print(f"{changes}: exit {spent.status}, {work}, {cost(spent)}", flush=True)


def absurd_commands() -> None:
    for flags in ABSURD:
        spent = command(flags.split())
        last_line = spent.output.strip().rpartition("\n")[2]
        print(f"{flags[:70]}: exit {spent.status}, {cost(spent)}\n    {last_line}", flush=True)


def planned_bytes(config: str, overrides: dict[str, Any]) -> int:
    """Measure the memory with the programs' scratch space, by the compiler's analysis."""
    sweep = Sweep(jaxcl.load_config(config, overrides))
    return planning.fit(sweep.resolve(sweep.runs), planning.device_bytes(None))[1]


def steps_alone(config: str, memory: int, epochs: int, repeats: int) -> None:
    """Time each setting, in turns."""
    base = {"methods": "er", "seeds": "0", "memory.size": memory, "stream.epochs": epochs}
    base["evaluation.test_every"] = 0
    settings = {
        "as given": base,
        "10 × the memory": base | {"memory.size": 10 * memory},
        "10 × the steps": base | {"stream.epochs": 10 * epochs},
    }
    seconds: dict[str, list[float]] = {name: [] for name in settings}
    sizes = {}
    for _ in range(repeats):
        for name, overrides in settings.items():
            timed = stopwatch.run(config, overrides)
            steps = len(timed.results.trace().loss)
            seconds[name].append(timed.seconds / steps)
            sizes[name] = steps, timed.held_bytes
    for name, times in seconds.items():
        median = statistics.median(times)
        (steps, held) = sizes[name]
        planned = planned_bytes(config, settings[name])
        ratio = median / statistics.median(seconds["as given"])
        print(
            f"{name}: {steps} steps of {1000 * median:.3g} ms ({1000 * min(times):.3g} to "
            f"{1000 * max(times):.3g}), {ratio:.2f} times; "
            f"{held / 1e6:.2f} MB held, {planned / 1e6:.2f} planned"
        )


def run(config: str | None, whole: list[str] | None, absurd: bool, **sizes: int) -> None:
    if config:
        return steps_alone(config, **sizes)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["JAXCL_CACHE_DIR"] = folder
        absurd_commands() if absurd else whole_commands(whole or [*WHOLE], folder)
