"""A config joined with its data: the stream, the network, the runs and their identity."""

import dataclasses
import hashlib
import json
import os
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxcl.config.checks import checked
from jaxcl.config.fields import as_dict
from jaxcl.config.schema import Config, method_named
from jaxcl.data import sources
from jaxcl.data.stream import Stream
from jaxcl.engine import Run
from jaxcl.methods.recipes import BUILT_IN
from jaxcl.models.network import ARCHITECTURES, Network
from jaxcl.trace import Record
from jaxcl.workdir import differences, identity


@dataclasses.dataclass(frozen=True)
class Experiment:
    config: Config
    stream: Stream
    network: Network

    @classmethod
    def prepare(cls, config: Config, data_dir: str | os.PathLike[str] | None = None) -> Self:
        """Check the config and read its data. Raises `InputError` if either is wrong."""
        config = checked(config)
        data, order, model = config.data, config.stream, config.model
        dataset = sources.load(data.source, data_dir, data.classes, data.train_per_class)
        # Here and for the memory, room beyond the size of the data would only hold padding.
        batch_size = min(order.batch_size, len(dataset.train.y))
        stream = Stream(dataset, order.tasks, order.epochs, batch_size, order.online)
        architecture, (mean, std) = ARCHITECTURES[model.name], dataset.normalisation
        network = Network(architecture, dataset.shape, dataset.classes, model.width, mean, std)
        return cls(config, stream, network)

    def run(self, method: str, seed: int) -> Run:
        config, recipe = self.config, method_named(self.config.recipes, method)
        capacity = min(config.memory.size, int(self.stream.task_size.sum()))
        replay_rows = min(config.memory.batch_size or config.stream.batch_size, capacity)
        return Run(
            seed=seed,
            method=recipe,
            optimizer=config.optimizer,
            network=self.network,
            memory_size=capacity,
            replay_rows=replay_rows if recipe.replay else 0,
            class_balanced=config.memory.policy == "class_balanced",
            online=config.stream.online,
            mask_unseen=config.model.mask_unseen,
            evaluate_ema=config.evaluation.ema,
        )

    def empty_record(self, method: str, seed: int) -> Record:
        models = ("student", "ema") if self.config.evaluation.ema else ("student",)
        no_counts = np.zeros((0, len(models), self.network.classes), np.int32)
        return Record(
            method=method,
            seed=seed,
            models=models,
            task_end=self.stream.task_end,
            task_classes=self.stream.task_classes,
            probe_size=self.stream.probe_per_class,
            test_size=self.stream.test_per_class,
            loss=np.zeros(0, np.float32),
            step=np.zeros(0, np.int64),
            probe_correct=no_counts,
            test_correct=no_counts,
        )

    def probe_rows(self) -> np.ndarray:
        """[steps] How many rows of the probe are evaluated after each step."""
        stream, every = self.stream, self.config.evaluation.every
        step = np.arange(1, stream.task_end[-1] + 1)
        due = np.isin(step, stream.task_end) | (step % every == 0 if every else False)
        rows = stream.rows_so_far(stream.probe_per_class)[np.searchsorted(stream.task_end, step)]
        return np.where(due, rows, 0).astype(np.int32)

    def work(self, method: str) -> tuple[np.ndarray, np.ndarray]:
        """[steps] Rough costs of training and of evaluating one run, in forward passes of a row."""
        run, stream = self.run(method, 0), self.stream
        rows = stream.batch_size + run.replay_rows
        passes = 3 + 2 * run.method.uses("gradients") + run.method.distils
        evaluated = self.probe_rows().astype(float)
        evaluated[stream.task_end - 1] += stream.rows_so_far(stream.test_per_class)
        return np.full(len(evaluated), float(rows * passes)), evaluated * (1 + run.evaluate_ema)

    def description(self) -> dict[str, Any]:
        """What `config.json` holds: the config with its methods spelt out, and the data's hash."""
        config = self.config
        recipes = {name: method_named(config.recipes, name) for name in config.methods}
        resolved = as_dict(dataclasses.replace(config, recipes=recipes))
        return {**resolved, "data_fingerprint": self.stream.dataset.fingerprint}

    def default_workdir(self) -> Path:
        """Named by what differs from the defaults, so that a field added later renames nothing.

        Methods of the user's own do not count: adding one should not repeat the baselines.
        """
        config = self.config
        redefined = {name: config.recipes[name] for name in config.recipes if name in BUILT_IN}
        changes = [
            *differences(identity(as_dict(Config())), identity(self.description())),
            *differences(as_dict({n: BUILT_IN[n]() for n in redefined}), as_dict(redefined)),
        ]
        text = json.dumps({path: value for path, _, value in changes}, sort_keys=True)
        name = config.data.source + "-online" * config.stream.online
        return Path("runs", f"{name}-{hashlib.sha256(text.encode()).hexdigest()[:8]}")

    def overview(self) -> str:
        """What the config came to on this data."""
        config, dataset = self.config, self.stream.dataset
        return (
            f"Data: {config.data.source}, {dataset.classes} classes, {len(dataset.train.y):,} "
            f"training and {len(dataset.test.y):,} test images\n"
            f"Network: {config.model.name}, {self.network.parameters:,} parameters"
        )
