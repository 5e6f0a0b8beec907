"""How time and memory grow with the size of an experiment, and how soon an absurd one is refused.

python -m tools.growth split_mnist:small --memory 1000 --epochs 1
python -m tools.growth --whole [NAME ...]
python -m tools.growth --absurd

The first times the steps of `er` with ten times the memory, and ten times the steps. The others
measure whole commands under a cap on their memory, and need Linux.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import jaxcl
from jaxcl.parallel import planning
from jaxcl.prepare.sweep import Sweep
from tools import stopwatch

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


class Spent(NamedTuple):
    status: int
    seconds: float  # Of the CPU.
    peak_bytes: int
    last_line: str


def command(flags: list[str], folder: str) -> Spent:
    """`jaxcl run` in a new process, with no compiled programs."""
    with tempfile.TemporaryDirectory(dir=folder) as own, tempfile.TemporaryFile("w+") as printed:
        usual = "--config=digits", "--methods=er", f"--workdir={own}/work"
        process = subprocess.Popen(
            [sys.executable, "-m", "jaxcl.main", *usual, *flags],
            stdout=subprocess.DEVNULL,
            stderr=printed,
            env=os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{own}/compiled"},
        )
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (CAP, CAP))
        _, status, used = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        printed.seek(0)
        line = printed.read().strip().rpartition("\n")[2]
    return Spent(process.returncode, used.ru_utime + used.ru_stime, 1024 * used.ru_maxrss, line)


def with_classes(classes: int, folder: str) -> Path:
    """Ten rows of 32 features to train on, and two to test, around a centre for each class."""
    random, path = np.random.default_rng(0), Path(folder, f"{classes}.npz")
    centres, arrays = 2 * random.normal(size=(classes, 32)), dict[str, Any]()
    for split, rows in ("train", 10), ("test", 2):
        y = np.arange(classes).repeat(rows)
        arrays |= {f"x_{split}": centres[y] + random.normal(size=(len(y), 32)), f"y_{split}": y}
    np.savez(path, **arrays)
    return path


def multiplications(overrides: dict[str, Any]) -> float:
    """Of all the run's passes of the network, in training and in evaluation."""
    sweep = Sweep(jaxcl.load_config("digits", overrides))
    experiment = sweep.experiment(sweep.runs[0])
    return float(np.sum(experiment.work("er")) * experiment.network.multiplications)


def whole_commands(names: list[str], folder: str) -> None:
    for name in names:
        for changes in WHOLE[name]:
            overrides = USUAL | changes
            if classes := overrides.pop("classes", None):
                overrides["data.source"] = with_classes(classes, folder)
            flags = [f"--config.{path}={value}" for path, value in overrides.items()]
            spent = command(flags, folder)
            print(
                f"{changes}: exit {spent.status}, {multiplications(overrides) / 1e9:.3g} billion "
                f"multiplications, {spent.seconds:.1f} CPU s, {spent.peak_bytes / 1e9:.2f} GB",
                flush=True,
            )


def absurd_commands(folder: str) -> None:
    for flags in ABSURD:
        spent = command(flags.split(), folder)
        print(
            f"{flags[:70]}: exit {spent.status}, {spent.seconds:.1f} CPU s, "
            f"{spent.peak_bytes / 1e9:.2f} GB\n    {spent.last_line}",
            flush=True,
        )


def planned_bytes(config: str, overrides: dict[str, Any]) -> int:
    """With the programs' scratch space, by the compiler's analysis."""
    sweep = Sweep(jaxcl.load_config(config, overrides))
    (group,) = planning.groups(sweep, sweep.runs)
    return planning.fit(group, 1, planning.device_bytes(None))[1]


def steps_alone(args: argparse.Namespace) -> None:
    """The settings take turns."""
    base = {"methods": "er", "seeds": "0", "memory.size": args.memory, "stream.epochs": args.epochs}
    base["evaluation.test_every"] = 0
    settings = {
        "as given": base,
        "10 × the memory": base | {"memory.size": 10 * args.memory},
        "10 × the steps": base | {"stream.epochs": 10 * args.epochs},
    }
    seconds: dict[str, list[float]] = {name: [] for name in settings}
    sizes = {}
    for _ in range(args.repeats):
        for name, overrides in settings.items():
            timed = stopwatch.run(args.config, overrides)
            steps = len(timed.results.trace().loss)
            seconds[name].append(timed.seconds / steps)
            sizes[name] = steps, timed.held_bytes
    for name, own in seconds.items():
        median, (steps, held) = statistics.median(own), sizes[name]
        planned = planned_bytes(args.config, settings[name])
        print(
            f"{name}: {steps} steps of {1000 * median:.3g} ms ({1000 * min(own):.3g} to "
            f"{1000 * max(own):.3g}), {median / statistics.median(seconds['as given']):.2f} times; "
            f"{held / 1e6:.2f} MB held, {planned / 1e6:.2f} planned"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    one = parser.add_mutually_exclusive_group(required=True).add_argument
    one("config", nargs="?")
    one("--whole", nargs="*", choices=WHOLE)
    one("--absurd", action="store_true")
    parser.add_argument("--memory", type=int, default=1000)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if args.config:
        return steps_alone(args)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["JAXCL_CACHE_DIR"] = folder
        absurd_commands(folder) if args.absurd else whole_commands(args.whole or [*WHOLE], folder)


if __name__ == "__main__":
    main()
