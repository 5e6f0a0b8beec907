"""One setting of a config, joined with its data: the stream, the network and the runs."""

import dataclasses
import warnings
from collections.abc import Hashable, Iterator, Mapping
from typing import Self

import jax
import numpy as np
from rich.filesize import decimal

from jaxcl import engine
from jaxcl.config.fields import as_dict
from jaxcl.config.schema import Config, Memory
from jaxcl.core.state import State
from jaxcl.data import sources
from jaxcl.engine import replay
from jaxcl.engine.batch_plan import BatchPlan, passes
from jaxcl.engine.spec import Run
from jaxcl.errors import InputError
from jaxcl.evaluation import schedule
from jaxcl.evaluation.accuracy import Scoring
from jaxcl.methods.traits import needs_of, parts_with
from jaxcl.models.network import Network
from jaxcl.prepare import build, doubts, preflight
from jaxcl.prepare.prepared_model import PreparedModel
from jaxcl.storage.trace import LOGIT_EDGES, Record, RunId
from jaxcl.streams.stream import Stream
from jaxcl.utils.pytree import size_in_bytes


@dataclasses.dataclass(frozen=True)
class Experiment:
    config: Config
    stream: Stream
    network: Network
    model: PreparedModel
    code: Mapping[str, str]  # As `trace_user_code` hashes it.
    notes: tuple[str, ...] = ()  # What it warned of.
    _memory_bytes: dict[str, int] = dataclasses.field(default_factory=dict, compare=False)

    @classmethod
    def build(cls, config: Config, model: PreparedModel, version: Hashable = None) -> Self:
        """Raises `InputError` if the config, which has one method, does not suit the data.

        Experiments with one `version` share the traces of the user's code.
        """
        stream, dataset, network = model.stream, model.stream.dataset, model.network
        build.check_inputs(config, dataset.shape, dataset.train.x.dtype.name)
        _check_scoring(config, stream)
        (name,), example = config.methods, np.zeros(dataset.shape, dataset.train.x.dtype)
        run = build.run(config, name, 0, network, int(stream.task_size.sum()))
        code = preflight.trace_user_code(
            config, run, example, stream.largest_task, version or object()
        )
        notes = [f"{name} {warning}" for warning in _warnings(run, config.memory, stream)]
        if config.evaluation.task_incremental and (stream.task_cells.sum(1) == 1).any():
            notes.append("With evaluation.task_incremental, a task of one class is always right.")
        for note in notes:
            warnings.warn(note, stacklevel=1)
        network = preflight.with_code_versions(run, code).network
        if "model.network" in code:
            code["model.network"] += model.encoder_code
        return cls(config, stream, network, model, code, tuple(notes))

    @property
    def example(self) -> np.ndarray:
        """Shaped like one input."""
        return np.zeros(self.stream.dataset.shape, self.stream.dataset.train.x.dtype)

    @property
    def doubt(self) -> str | None:
        """Why no new run may start, with the remedy."""
        data = self.config.data
        from_files = isinstance(data.source, str) and data.source not in sources.NAMES
        sized = bool(data.image_size) or not from_files
        return doubts.find(self.config, self.model.pretrained, self.model.inputs, sized)

    def run(self, method: str, seed: int) -> Run:
        run = build.run(self.config, method, seed, self.network, int(self.stream.task_size.sum()))
        return preflight.with_code_versions(run, self.code).replace(scoring=self._scoring(seed))

    def batch_plan(self, method: str, seed: int) -> BatchPlan:
        return BatchPlan(self.run(method, seed), self.stream.for_seed(seed))

    def _scoring(self, seed: int) -> Scoring:
        if not self.config.evaluation.task_incremental:
            return Scoring(self.stream.cells.domains)
        has = self.stream.for_seed(seed).task_cells
        return Scoring(1, np.where(has.any(0), has.argmax(0), -1).astype(np.int32))

    def state_shapes(self, run: Run) -> State:
        return jax.eval_shape(engine.init, run, self.network.weight_shapes, self.example)

    def empty_record(self, run: RunId) -> Record:
        spec, plan = self.run(run.method, run.seed), self.batch_plan(run.method, run.seed)
        stream, models = plan.stream, spec.models
        no_counts = np.zeros((0, len(models), stream.cells.count), np.int32)
        bins = (len(LOGIT_EDGES) - 1) * self.config.evaluation.logits
        if run.method not in self._memory_bytes:
            memory = jax.eval_shape(replay.empty_memory, spec, self.example)
            self._memory_bytes[run.method] = size_in_bytes(memory and memory.rows)
        return Record(
            **run._asdict(),
            models=models,
            task_end=plan.task_end,
            task_classes=stream.task_cells,
            probe_size=stream.probe_size,
            test_size=stream.test_size,
            domains=stream.cells.domains,
            memory_bytes=self._memory_bytes[run.method],
            loss=np.zeros(0, np.float32),
            step=np.zeros(0, np.int64),
            probe_correct=no_counts,
            test_correct=no_counts,
            logit_counts=np.zeros((0, len(models), 2, bins), np.int32),
            next_correct=np.zeros((0, len(models) * stream.settings.by_domain), np.int32),
        )

    def probe_rows(self, plan: BatchPlan) -> np.ndarray:
        """[steps] How many rows of the probe are evaluated after each step."""
        stream, ends = plan.stream, plan.task_end
        evaluation, step = self.config.evaluation, np.arange(1, ends[-1] + 1)
        task = np.searchsorted(ends, step)
        of_task = step - np.append(0, ends)[task]
        as_one = passes(plan.run, stream.settings.epochs) if evaluation.last_pass_only else 1
        due = schedule.due(evaluation.every, evaluation.dense_steps, step, of_task, as_one)
        rows = (stream.started @ stream.probe_size)[task]
        return np.where(due | (step == ends[task]), rows, 0).astype(np.int32)

    @property
    def tested(self) -> np.ndarray:
        """[tasks] Whether the test set is evaluated at a task's end."""
        every, task = self.config.evaluation.test_every, np.arange(1, self.stream.tasks + 1)
        return (task == len(task)) | (task % every == 0 if every else False)

    def work(self, method: str) -> tuple[np.ndarray, np.ndarray]:
        """[steps] Rough costs of training and of evaluating one run, in forward passes of a row."""
        run, plan = self.run(method, 0), self.batch_plan(method, 0)
        stream, traits = plan.stream, run.traits
        rows = stream.batch_size + (0 if traits.composes_batches else run.replay_rows)
        passes = 3 + 2 * (traits.splits_gradient or run.log_gradients) + traits.distils
        evaluated = self.probe_rows(plan).astype(float)
        evaluated += (evaluated > 0) * run.memory_size * traits.memory_passes
        evaluated[plan.task_end - 1] += stream.started @ stream.test_size * self.tested
        return np.full(len(evaluated), float(rows * passes)), evaluated * len(run.models)

    def overview(self) -> list[str]:
        """What the config came to on this data."""
        config, stream, frozen = self.config, self.stream, ""
        if shapes := self.network.frozen_shapes:
            frozen = f" beside {size_in_bytes(shapes) // 4:,} frozen ones"
        if self.model.latents:
            is_head = config.model.tuning == "head"
            frozen += (
                " in a linear head, whose features of "
                if is_head
                else f" above layer {config.model.latent_layer}, whose latents of "
            )
            frozen += (
                f"{' × '.join(map(str, self.network.shape))} take "
                f"{decimal(stream.dataset.input_bytes)} in the cache"
            )
        name = as_dict(config.model.network) or config.model.name
        if config.model.tuning == "head" and not self.model.latents:
            name = "linear"
        return [
            f"Data: {config.data.source}, {stream.dataset.in_words()}",
            f"Stream: {stream.tasks} tasks, scenario {config.stream.scenario}",
            f"Network: {name}, {self.network.parameters:,} parameters{frozen}",
        ]


def _warnings(run: Run, memory: Memory, stream: Stream) -> Iterator[str]:
    size = memory.capacity(run.network.classes) if run.method.replay else 0
    for part in parts_with(run.method, "warnings_for"):
        yield from part.warnings_for(stream.task_size, stream.batch_size, size)
    plans_memory = any(not needs_of(part).inputs for part in parts_with(run.method, "admit"))
    if size and plans_memory and memory.policy != Memory().policy:
        yield "has a memory rule of its own, and does not use memory.policy."
    if size and plans_memory and memory.per_class:
        yield "has a memory rule of its own, and takes memory.per_class only for the total."
    if size and run.traits.composes_batches and memory.batch_size:
        yield "takes stream.batch_size for the total, and does not use memory.batch_size."


def _check_scoring(config: Config, stream: Stream) -> None:
    shared = (
        config.stream.by_domain or config.stream.visits > 1 or stream.task_cells.sum(0).max() > 1
    )
    if config.evaluation.task_incremental and shared:
        raise InputError(
            "evaluation.task_incremental needs each class to be in one task, and in this stream "
            "classes return."
        )
