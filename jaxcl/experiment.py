"""One setting of a config, joined with its data: the stream, the network and the runs."""

import dataclasses
import functools
import warnings
from collections.abc import Iterator
from typing import Self

import jax
import numpy as np
from rich.filesize import decimal

from jaxcl import engine
from jaxcl.augmentation import Augmentation
from jaxcl.config.schema import Config, Memory, method_named
from jaxcl.engine import Run
from jaxcl.errors import InputError
from jaxcl.evaluation import Scoring
from jaxcl.latents import Latents
from jaxcl.methods.base import Method
from jaxcl.models.backbones import Backbone
from jaxcl.models.network import ARCHITECTURES, NEED_IMAGES, Network
from jaxcl.models.pretrained import Pretrained
from jaxcl.packing import Packing
from jaxcl.pytree import size_in_bytes
from jaxcl.state import State, Weights
from jaxcl.streams.stream import Stream
from jaxcl.timetable import Timetable
from jaxcl.trace import Record, RunId


@dataclasses.dataclass(frozen=True)
class Experiment:
    config: Config
    stream: Stream
    network: Network
    pretrained: Pretrained | None = None
    latents: Latents | None = None  # If given, they are the inputs of `stream` and `network`.

    @classmethod
    def of(
        cls,
        config: Config,
        stream: Stream,
        pretrained: Pretrained | None = None,
        latents: Latents | None = None,
    ) -> Self:
        """Raises `InputError` if the config does not suit the data."""
        dataset, model, compute = stream.dataset, config.model, config.compute
        _check(config, stream)
        architecture, shape, scale = ARCHITECTURES[model.name], dataset.shape, dataset.normalisation
        if pretrained and model.latent_layer is not None:
            architecture = pretrained.backbone.above(model.latent_layer)
        elif pretrained:
            architecture, scale = pretrained.backbone, (pretrained.mean, pretrained.std)
        network = Network(
            architecture,
            shape,
            dataset.classes,
            model.width,
            *scale,
            compute.dtype,
            compute.matmul_precision,
        )
        for name in config.methods:
            for doubt in _doubts(method_named(config.recipes, name), config.memory, stream):
                warnings.warn(f"{name} {doubt}", stacklevel=1)
        return cls(config, stream, network, pretrained, latents)

    @property
    def example(self) -> np.ndarray:
        """Shaped like one input."""
        return np.zeros(self.stream.dataset.shape, self.stream.dataset.train.x.dtype)

    @property
    def initial_weights(self) -> Weights | None:
        """Those that are not drawn at random."""
        backbone = self.network.architecture
        return (
            self.pretrained.weights(backbone)
            if self.pretrained and isinstance(backbone, Backbone)
            else None
        )

    def run(self, method: str, seed: int) -> Run:
        config, recipe = self.config, method_named(self.config.recipes, method)
        capacity = config.memory.size
        # Room beyond the size of the data only holds padding, but a method's own rule may count it.
        if not recipe.uses("admit"):
            capacity = min(capacity, int(self.stream.task_size.sum()))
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
            augmentation=config.augmentation,
            scoring=self._scoring(seed),
            packing=self._packing,
        )

    def timetable(self, method: str, seed: int) -> Timetable:
        return Timetable(self.run(method, seed), self.stream.for_seed(seed))

    @property
    def _packing(self) -> Packing:
        dtype = self.config.memory.dtype
        return (
            Packing() if dtype == "float32" else Packing(dtype, self.network.mean, self.network.std)
        )

    @functools.cached_property
    def _stored_row_bytes(self) -> int:
        return size_in_bytes(
            jax.eval_shape(functools.partial(engine.stored_row, self._packing), self.example)
        )

    def _scoring(self, seed: int) -> Scoring:
        if not self.config.evaluation.task_incremental:
            return Scoring(self.stream.cells.domains)
        has = self.stream.for_seed(seed).task_cells
        return Scoring(1, np.where(has.any(0), has.argmax(0), -1).astype(np.int32))

    def state_shapes(self, run: Run) -> State:
        return jax.eval_shape(engine.init, run, self.network.weight_shapes, self.example)

    def empty_record(self, run: RunId) -> Record:
        models = ("student", "ema") if self.config.evaluation.ema else ("student",)
        no_counts = np.zeros((0, len(models), self.stream.cells.count), np.int32)
        timetable = self.timetable(run.method, run.seed)
        stream, capacity = timetable.stream, self.run(run.method, run.seed).memory_size
        return Record(
            **run._asdict(),
            models=models,
            task_end=timetable.task_end,
            task_classes=stream.task_cells,
            probe_size=stream.probe_size,
            test_size=stream.test_size,
            domains=stream.cells.domains,
            memory_bytes=capacity * self._stored_row_bytes,
            loss=np.zeros(0, np.float32),
            step=np.zeros(0, np.int64),
            probe_correct=no_counts,
            test_correct=no_counts,
        )

    def probe_rows(self, timetable: Timetable) -> np.ndarray:
        """[steps] How many rows of the probe are evaluated after each step."""
        stream, ends = timetable.stream, timetable.task_end
        every, step = self.config.evaluation.every, np.arange(1, ends[-1] + 1)
        due = np.isin(step, ends) | (step % every == 0 if every else False)
        rows = (stream.started @ stream.probe_size)[np.searchsorted(ends, step)]
        return np.where(due, rows, 0).astype(np.int32)

    @property
    def tested(self) -> np.ndarray:
        """[tasks] Whether the test set is evaluated at a task's end."""
        every, task = self.config.evaluation.test_every, np.arange(1, self.stream.tasks + 1)
        return (task == len(task)) | (task % every == 0 if every else False)

    def work(self, method: str) -> tuple[np.ndarray, np.ndarray]:
        """[steps] Rough costs of training and of evaluating one run, in forward passes of a row."""
        run, timetable = self.run(method, 0), self.timetable(method, 0)
        stream = timetable.stream
        rows = stream.batch_size + run.replay_rows * (not run.method.uses("batches"))
        passes = 3 + 2 * run.method.uses("gradients") + run.method.distils
        evaluated = self.probe_rows(timetable).astype(float)
        evaluated[timetable.task_end - 1] += stream.started @ stream.test_size * self.tested
        return np.full(len(evaluated), float(rows * passes)), evaluated * (1 + run.evaluate_ema)

    def overview(self) -> list[str]:
        """What the config came to on this data."""
        config, stream, frozen = self.config, self.stream, ""
        if self.latents:
            frozen = (
                f" above layer {config.model.latent_layer}, whose latents of "
                f"{' × '.join(map(str, self.network.shape))} take "
                f"{decimal(stream.dataset.input_bytes)} in the cache"
            )
        return [
            f"Data: {config.data.source}, {stream.dataset.in_words()}",
            f"Stream: {stream.tasks} tasks, scenario {config.stream.scenario}",
            f"Network: {config.model.name}, {self.network.parameters:,} parameters{frozen}",
        ]


def _doubts(method: Method, memory: Memory, stream: Stream) -> Iterator[str]:
    if not method.replay:
        return
    for part in method.parts:
        yield from part.doubts(stream, memory.size)
    if method.uses("admit") and memory.policy != Memory().policy:
        yield "has a memory rule of its own, and does not use memory.policy."
    if method.uses("batches") and memory.batch_size:
        yield "takes stream.batch_size for the total, and does not use memory.batch_size."


def _check(config: Config, stream: Stream) -> None:
    shape, has_images = stream.dataset.shape, stream.dataset.has_images
    if not has_images and config.augmentation != Augmentation():
        raise InputError(f"augmentation needs images, and the data has {shape[0]} features a row.")
    if not has_images and ARCHITECTURES[config.model.name] in NEED_IMAGES:
        raise InputError(
            f"model.name={config.model.name} needs images, and the data has {shape[0]} features a "
            "row. Set model.name=mlp."
        )
    if has_images and config.augmentation.crop_padding >= min(shape[:2]):
        raise InputError(
            f"augmentation.crop_padding is {config.augmentation.crop_padding}, which could shift "
            f"an image of {shape[0]} × {shape[1]} out of sight."
        )
    if config.memory.dtype != "float32" and stream.dataset.train.x.dtype == np.uint8:
        raise InputError(
            f"memory.dtype={config.memory.dtype} is for latents and other floats. The inputs are "
            "bytes, which the memory keeps as they are."
        )
    shared = (
        config.stream.by_domain or config.stream.visits > 1 or stream.task_cells.sum(0).max() > 1
    )
    if config.evaluation.task_incremental and shared:
        raise InputError(
            "evaluation.task_incremental needs each class to be in one task, and in this stream "
            "classes return."
        )
    if config.evaluation.task_incremental and (stream.task_cells.sum(1) == 1).any():
        warnings.warn(
            "With evaluation.task_incremental, a task of one class is always right.", stacklevel=1
        )
