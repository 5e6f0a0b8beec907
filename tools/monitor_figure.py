"""Make docs/monitor.png: Avalanche's replay on Split-MNIST, beside jaxcl's `er` and `stable`.

    jaxcl run --config split_mnist:small --methods er,stable --seeds 0 --workdir runs/own
    python -m tools.monitor_figure train MNIST runs/avalanche    # needs avalanche-lib
    python -m tools.monitor_figure draw runs/avalanche runs/own docs/monitor.png

MNIST is the folder with the four .gz files. `train` runs Avalanche with the plugin and without. It
fails unless both reach the same weights, and the plugin's test accuracies are Avalanche's own.
"""

import argparse
import gzip
import io
import random
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import jaxcl

SEED = 0
TASKS = 5


def read(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    x = gzip.decompress((folder / f"{split}-images-idx3-ubyte.gz").read_bytes())
    y = gzip.decompress((folder / f"{split}-labels-idx1-ubyte.gz").read_bytes())
    pixels = np.frombuffer(x, np.uint8, offset=16).reshape(-1, 784).astype(np.float32)
    return (pixels / 255 - 0.1307) / 0.3081, np.frombuffer(y, np.uint8, offset=8).astype(np.int64)


def split_mnist(folder: Path) -> Any:
    """Read MNIST, and hold out 5% of each class for the probe, as jaxcl does."""
    import torch
    from avalanche.benchmarks import benchmark_from_datasets
    from avalanche.benchmarks.utils import classification_dataset

    def by_task(x: np.ndarray, y: np.ndarray) -> list[Any]:
        # The replay buffer wants task labels, which the public constructor does not give.
        make = classification_dataset._make_taskaware_tensor_classification_dataset
        tasks = [(x[y // 2 == task], y[y // 2 == task]) for task in range(TASKS)]
        return [
            make(torch.from_numpy(x), torch.from_numpy(y), targets=y.tolist(), task_labels=0)
            for x, y in tasks
        ]

    x, y = read(folder, "train")
    held = np.zeros(len(y), bool)
    generator = np.random.default_rng(SEED)
    for rows in (np.flatnonzero(y == label) for label in range(10)):
        held[generator.permutation(rows)[: len(rows) // 20]] = True
    return benchmark_from_datasets(
        train=by_task(x[~held], y[~held]),
        valid=by_task(x[held], y[held]),
        test=by_task(*read(folder, "t10k")),
    )


def replay(benchmark: Any, plugins: list[Any]) -> tuple[list[np.ndarray], np.ndarray]:
    """Train as split_mnist:small does, and return the weights and Avalanche's accuracies."""
    import torch
    from avalanche.evaluation.metrics import accuracy_metrics
    from avalanche.training import Replay
    from avalanche.training.plugins import EvaluationPlugin
    from torch import nn

    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(SEED)
    hidden = nn.Linear(784, 400), nn.ReLU(), nn.Linear(400, 400), nn.ReLU()
    model = nn.Sequential(*hidden, nn.Linear(400, 10))
    strategy = Replay(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9),
        criterion=nn.CrossEntropyLoss(),
        mem_size=1000,
        train_mb_size=128,
        train_epochs=3,
        eval_mb_size=1024,
        evaluator=EvaluationPlugin(accuracy_metrics(experience=True), loggers=[]),
        plugins=plugins,
    )
    accuracy = np.full((TASKS, TASKS), np.nan)
    for task, experience in enumerate(benchmark.train_stream):
        strategy.train(experience)
        found = strategy.eval(benchmark.test_stream[: task + 1])
        accuracy[task, : task + 1] = [found[key] for key in sorted(found) if "test_stream" in key]
    return [weights.numpy() for weights in model.state_dict().values()], accuracy


def train(mnist: Path, workdir: Path) -> None:
    benchmark = split_mnist(mnist)
    plugin = jaxcl.AvalanchePlugin(
        workdir, benchmark.valid_stream, "avalanche_replay", SEED, test=benchmark.test_stream
    )
    weights, accuracy = replay(benchmark, [plugin])
    np.testing.assert_array_equal(jaxcl.load(workdir).trace().test_accuracy, accuracy)
    print(f"The plugin's test accuracies are Avalanche's own:\n{accuracy}", flush=True)
    alone, _ = replay(benchmark, [])
    assert [each.tobytes() for each in weights] == [each.tobytes() for each in alone]
    print("The weights are the same without the plugin, bit for bit.")


def draw(monitored: Path, own: Path, file: Path) -> None:
    report = jaxcl.Report(monitored, own)
    print(report)
    report.figure("accuracy").savefig(content := io.BytesIO(), format="png", dpi=130)
    Image.open(content).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=("train", "draw"))
    parser.add_argument("paths", nargs="+", type=Path)
    args = parser.parse_args()
    if args.action == "train":
        train(*args.paths)
    else:
        draw(*args.paths)
