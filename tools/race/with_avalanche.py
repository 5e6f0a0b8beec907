"""Avalanche's entry: its replay plugin and periodic evaluation, with one metric and no logger."""

import contextlib
import itertools
import sys
import time
from pathlib import Path
from typing import Any

import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import classification_dataset
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin, ReplayPlugin
from avalanche.training.storage_policy import ClassBalancedBuffer
from avalanche.training.templates.base_sgd import PeriodicEval
from torch import Tensor

from tools.race import pytorch
from tools.race.plan import Plan, answer


class Finished(Exception):
    pass


class EveryStep(PeriodicEval):
    def after_training_exp(self, strategy: Any, **_: Any) -> None:
        """Spares Avalanche its second evaluation of a task's last step."""


class Stopwatch(SupervisedPlugin):
    """Also counts the rows that are evaluated."""

    def __init__(self, plan: Plan):
        super().__init__()
        self.plan = plan
        self.began = 0.0
        self.evaluated = 0

    def before_training_iteration(self, strategy: Any, **_: Any) -> None:
        if strategy.clock.train_iterations == self.plan.timed.start:
            self.began = time.perf_counter()
        if strategy.clock.train_iterations == self.plan.timed.stop:
            raise Finished

    def after_eval_iteration(self, strategy: Any, **_: Any) -> None:
        self.evaluated += len(strategy.mb_y)


def dataset(x: Tensor, y: Tensor) -> Any:
    # Its class-balanced memory gives rows a task label, and the public constructor does not.
    make = classification_dataset._make_taskaware_tensor_classification_dataset
    return make(x, y, targets=y.tolist(), task_labels=0)


def main(folder: Path, threads: int, block: int) -> None:
    torch.set_num_threads(threads)
    plan = Plan.read(folder)
    data = pytorch.tensors(folder, plan)
    tasks = [data["index"][start:end] for start, end in itertools.pairwise([0, *plan.task_end])]
    tasks = [rows[rows >= 0].unique() for rows in tasks]
    probes = [slice(*ends) for ends in itertools.pairwise(sorted({0, *plan.probe_rows}))]
    benchmark = benchmark_from_datasets(
        train=[dataset(data["x"][rows], data["y"][rows]) for rows in tasks],
        probe=[dataset(data["probe_x"][rows], data["probe_y"][rows]) for rows in probes],
    )
    _, model = pytorch.network(plan, data["x"].shape[1:])
    pytorch.warm_up(plan, data, model, block)
    replay = ReplayPlugin(plan.memory, storage_policy=ClassBalancedBuffer(plan.memory))
    stopwatch = Stopwatch(plan)
    every_step = all(plan.probe_rows)  # Or else at task ends.
    evaluating = (EveryStep if every_step else PeriodicEval)(
        int(every_step), "iteration", do_initial=False
    )
    metric = accuracy_metrics(experience=True)
    strategy = Naive(
        model=model,
        optimizer=pytorch.optimiser(plan, model),
        criterion=torch.nn.CrossEntropyLoss(),
        train_mb_size=plan.replayed,
        train_epochs=plan.epochs,
        eval_mb_size=block,
        device=pytorch.DEVICE,
        plugins=[replay, stopwatch, evaluating],
        evaluator=EvaluationPlugin(metric, loggers=[], collect_all=False),
    )
    with contextlib.suppress(Finished):
        for task, experience in enumerate(benchmark.train_stream):
            probed = [benchmark.probe_stream[: task + 1]]
            strategy.train(
                experience, eval_streams=probed, pin_memory=False, reset_optimizer_state=True
            )
    seconds = time.perf_counter() - stopwatch.began
    assert stopwatch.evaluated == sum(plan.probe_rows), (stopwatch.evaluated, sum(plan.probe_rows))
    accuracies = list(strategy.evaluator.get_last_metrics().values())
    answer(
        seconds=seconds,
        accuracy=sum(accuracies) / len(accuracies),
        device_bytes=pytorch.device_bytes(),
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
