"""One setting of a config, joined with its data: the stream, the network and the runs."""

import dataclasses
from typing import Self

import jax
import numpy as np

from jaxcl import engine
from jaxcl.config.schema import Config, method_named
from jaxcl.data.dataset import Dataset
from jaxcl.data.stream import Stream
from jaxcl.engine import Run
from jaxcl.models.network import ARCHITECTURES, Network
from jaxcl.state import State
from jaxcl.trace import Record, RunId


@dataclasses.dataclass(frozen=True)
class Experiment:
    config: Config
    stream: Stream
    network: Network

    @classmethod
    def of(cls, config: Config, dataset: Dataset) -> Self:
        """Raises `InputError` if the config does not suit the data."""
        order, model, compute = config.stream, config.model, config.compute
        # Here and for the memory, room beyond the size of the data would only hold padding.
        batch_size = min(order.batch_size, len(dataset.train.y))
        shuffled = order.class_order == "shuffled"
        stream = Stream(dataset, order.tasks, order.epochs, batch_size, order.online, shuffled)
        network = Network(
            ARCHITECTURES[model.name],
            dataset.shape,
            dataset.classes,
            model.width,
            *dataset.normalisation,
            compute.dtype,
            compute.matmul_precision,
        )
        return cls(config, stream, network)

    @property
    def example(self) -> np.ndarray:
        return self.stream.dataset.train.x[0]

    def run(self, method: str, seed: int) -> Run:
        config, recipe = self.config, method_named(self.config.recipes, method)
        capacity = min(config.memory.size, int(self.stream.task_size.sum()))
        replay_rows = min(config.memory.batch_size or config.stream.batch_size, capacity)
        return Run(
            seed=seed,
            method=recipe,
            optimizer=config.optimizer,
            network=self.network,
            memory_size=capacity if recipe.replay else 0,
            replay_rows=replay_rows if recipe.replay else 0,
            class_balanced=config.memory.policy == "class_balanced",
            online=config.stream.online,
            mask_unseen=config.model.mask_unseen,
            evaluate_ema=config.evaluation.ema,
        )

    def state_shapes(self, run: Run) -> State:
        return jax.eval_shape(engine.init, run, self.network.weight_shapes, self.example)

    def empty_record(self, run: RunId) -> Record:
        models = ("student", "ema") if self.config.evaluation.ema else ("student",)
        no_counts = np.zeros((0, len(models), self.network.classes), np.int32)
        stream = self.stream.for_seed(run.seed)
        return Record(
            **run._asdict(),
            models=models,
            task_end=stream.task_end,
            task_classes=stream.task_classes,
            probe_size=stream.probe_per_class,
            test_size=stream.test_per_class,
            loss=np.zeros(0, np.float32),
            step=np.zeros(0, np.int64),
            probe_correct=no_counts,
            test_correct=no_counts,
        )

    def probe_rows(self, stream: Stream) -> np.ndarray:
        """[steps] How many rows of the probe are evaluated after each step of a seed's stream."""
        every, step = self.config.evaluation.every, np.arange(1, stream.task_end[-1] + 1)
        due = np.isin(step, stream.task_end) | (step % every == 0 if every else False)
        rows = stream.rows_so_far(stream.probe_per_class)[np.searchsorted(stream.task_end, step)]
        return np.where(due, rows, 0).astype(np.int32)

    def work(self, method: str) -> tuple[np.ndarray, np.ndarray]:
        """[steps] Rough costs of training and of evaluating one run, in forward passes of a row."""
        run, stream = self.run(method, 0), self.stream
        rows = stream.batch_size + run.replay_rows
        passes = 3 + 2 * run.method.uses("gradients") + run.method.distils
        evaluated = self.probe_rows(stream).astype(float)
        evaluated[stream.task_end - 1] += stream.rows_so_far(stream.test_per_class)
        return np.full(len(evaluated), float(rows * passes)), evaluated * (1 + run.evaluate_ema)

    def overview(self) -> list[str]:
        """What the config came to on this data."""
        config, dataset = self.config, self.stream.dataset
        return [
            f"Data: {config.data.source}, {dataset.classes} classes, {len(dataset.train.y):,} "
            f"training and {len(dataset.test.y):,} test images",
            f"Network: {config.model.name}, {self.network.parameters:,} parameters",
        ]
