"""Avalanche's own online Split-MNIST: its stream, initial weights, memory and evaluation."""

import sys
from pathlib import Path

import numpy as np
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.models import SimpleMLP
from avalanche.training import Naive
from avalanche.training.determinism.rng_manager import RNGManager
from avalanche.training.plugins import EvaluationPlugin, ReplayPlugin
from avalanche.training.storage_policy import ClassBalancedBuffer

from tools.race.plan import answer
from tools.race.with_avalanche import dataset


def main(file: Path, seed: int) -> None:
    torch.set_num_threads(1)
    RNGManager.set_random_seeds(seed)
    arrays = np.load(file)
    splits = {}
    for split in "train", "test":
        x = (torch.from_numpy(arrays[f"x_{split}"]) / 255 - 0.1307) / 0.3081
        y = torch.from_numpy(arrays[f"y_{split}"]).long()
        splits[split] = [dataset(x[y // 2 == task], y[y // 2 == task]) for task in range(5)]
    benchmark = benchmark_from_datasets(**splits)
    model = SimpleMLP(10, 784, 400, 2, 0)
    strategy = Naive(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        criterion=torch.nn.CrossEntropyLoss(),
        train_mb_size=10,
        eval_mb_size=500,
        plugins=[ReplayPlugin(1000, storage_policy=ClassBalancedBuffer(1000))],
        evaluator=EvaluationPlugin(accuracy_metrics(experience=True), loggers=[]),
    )
    strategy.train(split_online_stream(benchmark.train_stream, 10, seed=seed))
    accuracies = list(strategy.eval(benchmark.test_stream).values())
    assert len(accuracies) == 5, accuracies
    answer(acc=sum(accuracies) / 5, steps=strategy.clock.train_iterations)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
