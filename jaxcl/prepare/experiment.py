"""One method at one setting, joined with its data, and the record of each of its runs."""

import dataclasses
import functools
import warnings
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, Self

import jax
import numpy as np

from jaxcl import engine
from jaxcl.config.schema import Config, Memory, method_named
from jaxcl.core.augmentation import Augmentation
from jaxcl.core.optimizer import for_batch
from jaxcl.core.replay_buffer import Quantization
from jaxcl.core.state import Batch, State
from jaxcl.data import sources
from jaxcl.engine import replay
from jaxcl.engine.batch_plan import BatchPlan, passes
from jaxcl.engine.spec import Run
from jaxcl.errors import InputError
from jaxcl.evaluation import flops, schedule
from jaxcl.evaluation.accuracy import Scoring
from jaxcl.kernels.normalisation import portable
from jaxcl.methods import switches
from jaxcl.methods.base import needs_of
from jaxcl.methods.method import Traits, parts_with
from jaxcl.methods.teachers import MeanTeacher
from jaxcl.models.network import Network
from jaxcl.models.settings import is_cached
from jaxcl.prepare import preflight
from jaxcl.prepare.model import PreparedModel
from jaxcl.prepare.model_checks import find_doubt
from jaxcl.storage.trace import LOGIT_EDGES, Record, RunId
from jaxcl.streams.stream import TaskStream
from jaxcl.utils import branching
from jaxcl.utils.pytree import size_in_bytes

_FEW_STEPS = 10  # A shipped experiment's batches may be far too large for a user's data.


@dataclasses.dataclass(frozen=True, eq=False)
class Experiment:
    """What the seeds of one method and setting have in common. It is worked out once."""

    config: Config  # It has one method, whose overrides are applied.
    setting: str  # As in `RunId`.
    stream: TaskStream
    model: PreparedModel
    spec: Run  # `ResolvedRun` adds the seed and the scoring.
    code: Mapping[str, str]  # As `trace_user_code` hashes it.
    notes: tuple[str, ...]  # What it warned of.

    @classmethod
    def build(cls, config: Config, setting: str, model: PreparedModel, version: Hashable) -> Self:
        """Build the experiment, or raise `InputError` if the config does not suit the data.

        Experiments with one `version` share the traces of the user's code.
        """
        (name,) = config.methods
        stream = model.stream
        example = np.zeros(stream.dataset.shape, stream.dataset.train.x.dtype)
        check_inputs(config, example.shape, example.dtype.name)
        revisits = config.stream.by_domain or config.stream.visits > 1
        if config.evaluation.task_incremental and (revisits or stream.task_cells.sum(0).max() > 1):
            raise InputError(
                "evaluation.task_incremental needs each class to be in one task, and in this "
                "stream classes return."
            )
        spec = build_run(config, name, 0, model.network, int(stream.task_size.sum()))
        code = preflight.trace_user_code(config, spec, example, stream.largest_task, version)
        if "model.network" in code:
            code["model.network"] += model.encoder_code
        notes = [f"{name} {warning}" for warning in _warnings(spec, config.memory, stream)]
        if config.evaluation.task_incremental and (stream.task_cells.sum(1) == 1).any():
            notes.append("With evaluation.task_incremental, a task of one class is always right.")
        steps = int(np.diff(stream.task_end, prepend=0).max()) * spec.method.repeats
        if sources.is_own(config.data) and spec.traits.parts_with["loss"] and steps < _FEW_STEPS:
            notes.append(
                f"No task has {_FEW_STEPS} steps, so a network may learn too little to show a "
                "gap. Lower stream.batch_size, or raise stream.epochs."
            )
        for note in notes:
            warnings.warn(note, stacklevel=1)
        spec = preflight.with_code_versions(spec, code)
        return cls(config, setting, stream, model, spec, code, tuple(notes))

    @property
    def method(self) -> str:
        return self.config.methods[0]

    @property
    def network(self) -> Network:
        return self.spec.network

    @property
    def example(self) -> np.ndarray:
        """Return zeros in the shape of one input."""
        return np.zeros(self.stream.dataset.shape, self.stream.dataset.train.x.dtype)

    @property
    def doubt(self) -> str | None:
        """Say why no new run may start, with the remedy."""
        data = self.config.data
        from_files = isinstance(data.source, str) and data.source not in sources.NAMES
        sized = bool(data.image_size) or not from_files
        return find_doubt(self.config, self.model.pretrained, self.model.inputs, sized)

    @functools.cached_property
    def state_shapes(self) -> State:
        return jax.eval_shape(engine.init, self.spec, self.network.weight_shapes, self.example)

    @functools.cached_property
    def memory_bytes(self) -> int:
        memory = jax.eval_shape(replay.empty_memory, self.spec, self.example)
        return size_in_bytes(memory and memory.rows)

    @functools.cached_property
    def tested(self) -> np.ndarray:
        """Mark the `[tasks]` at whose end the test set is evaluated."""
        task = np.arange(1, self.stream.tasks + 1)
        every = self.config.evaluation.test_every or len(task)
        return (task == len(task)) | (task % every == 0)

    def batch_plan(self, seed: int = 0) -> BatchPlan:
        """Plan one seed's steps. No plan is kept, as each may hold a number for every example."""
        return BatchPlan(self.spec.replace(seed=seed), self.stream.for_seed(seed))

    def probe_rows(self, plan: BatchPlan) -> np.ndarray:
        """Count the rows of the probe that are evaluated after each of the `[steps]`."""
        evaluation = self.config.evaluation
        step = np.arange(1, plan.task_end[-1] + 1)
        task = np.searchsorted(plan.task_end, step)
        in_task = step - np.append(0, plan.task_end)[task]
        as_one = passes(self.spec, self.stream.settings.epochs) if evaluation.last_pass_only else 1
        due = schedule.due(evaluation.every, evaluation.dense_steps, step, in_task, as_one)
        rows = (plan.stream.started @ plan.stream.probe_size)[task]
        return np.where(due | (step == plan.task_end[task]), rows, 0).astype(np.int32)

    def train_flops(self, task_end: np.ndarray) -> float:
        """Count the products in a run's updates, whichever shortcuts and kernels compute them."""
        alone, full = self._step_flops
        first = 0 if self.spec.online else task_end[0]
        return float(first * alone + (task_end[-1] - first) * full)

    @functools.cached_property
    def _step_flops(self) -> tuple[float, float]:
        """Count a step of the first task, which may lack teacher and replay, and a later one."""
        spec = self.spec.replace(frozen=self.model.given.frozen, log_gradients=False)
        plan = self.batch_plan().batches(0)
        rows = plan.index.shape[1]
        x = jax.ShapeDtypeStruct((rows, *self.example.shape), self.example.dtype)
        slot = None if plan.slot is None else plan.slot[0]
        batch = Batch(x, np.zeros(rows, np.int32), plan.valid[0], slot)  # type: ignore[arg-type]
        skips = bool(spec.replay_rows) and not (
            spec.stores_each_step or spec.traits.composes_batches
        )
        position: Any = None if spec.online else np.array([0, 1], np.int32)
        step = functools.partial(engine.step, position=position, skip_padding=skips)
        with portable(), branching.kept():
            program = jax.make_jaxpr(step)(spec, self.state_shapes, batch, np.True_).jaxpr
        first = {"teaches": isinstance(spec.method.teacher, MeanTeacher), "replays": False}
        return flops.count(program, first), flops.count(program, dict.fromkeys(first, True))


@dataclasses.dataclass(frozen=True, eq=False)
class ResolvedRun:
    """One seed of an experiment. Planning and training take all that they need from this record."""

    experiment: Experiment
    seed: int

    @property
    def id(self) -> RunId:
        return RunId(self.experiment.method, self.experiment.setting, self.seed)

    @functools.cached_property
    def spec(self) -> Run:
        stream = self.experiment.stream
        scoring = Scoring(stream.cells.domains)
        if self.experiment.config.evaluation.task_incremental:
            has = stream.for_seed(self.seed).task_cells
            scoring = Scoring(1, np.where(has.any(0), has.argmax(0), -1).astype(np.int32))
        scoring = scoring.replace(loss=self.experiment.config.evaluation.loss)
        return self.experiment.spec.replace(seed=self.seed, scoring=scoring)

    def empty_record(self) -> Record:
        plan = self.experiment.batch_plan(self.seed)
        stream = plan.stream
        models = self.experiment.spec.models
        no_counts = np.zeros((0, len(models), stream.cells.count), np.int32)
        bins = (len(LOGIT_EDGES) - 1) * self.experiment.config.evaluation.logits
        losses = stream.cells.count * self.experiment.config.evaluation.loss
        return Record(
            **self.id._asdict(),
            models=models,
            task_end=plan.task_end,
            task_classes=stream.task_cells,
            probe_size=stream.probe_size,
            test_size=stream.test_size,
            domains=stream.cells.domains,
            memory_bytes=self.experiment.memory_bytes,
            loss=np.zeros(0, np.float32),
            step=np.zeros(0, np.int64),
            probe_correct=no_counts,
            probe_loss=np.zeros((0, len(models), losses), np.float32),
            test_correct=no_counts,
            seconds=0.0,
            parameters=self.experiment.network.parameters,
            logit_counts=np.zeros((0, len(models), 2, bins), np.int32),
            next_correct=np.zeros((0, len(models) * stream.settings.by_domain), np.int32),
        )


def build_run(
    config: Config, method: str, seed: int, network: Network, rows: int | None = None
) -> Run:
    """Build the engine's `Run` from a config that `for_method` has returned.

    `rows` is how many the stream has to offer, if that is known.
    """
    recipe = method_named(config.recipes, method).replace(overrides=())
    pictures = can_shift(config, network.shape)
    augmented = config.augmentation != Augmentation()
    # An MLP gains nothing from warps and patches, and on top of crops and flips they cost accuracy.
    warps_help = network.spatial and not augmented
    recipe = switches.with_their_parts(recipe, config.optimizer, pictures, warps_help)
    traits = Traits(recipe)
    capacity = config.memory.capacity(network.classes) if recipe.replay else 0
    # Room beyond the size of the data only holds padding, but a method's own rule may count it.
    if rows is not None and not traits.admits:
        if traits.stores_each_step and not config.stream.online:  # Each epoch offers them anew.
            rows *= max(config.stream.epochs, config.stream.first_task_epochs or 0)
        capacity = min(capacity, rows)
    augmentation = config.augmentation
    if recipe.augment and pictures and not augmented:
        augmentation = Augmentation.suiting(network.shape)
    quantization = Quantization()
    if config.memory.dtype != "float32":
        quantization = Quantization(config.memory.dtype, network.mean, network.std)
    return Run(
        seed=seed,
        method=recipe,
        optimizer=for_batch(config.optimizer, config.stream.batch_size),
        network=network,
        memory_size=capacity,
        replay_rows=min(config.memory.batch_size or config.stream.batch_size, capacity),
        class_balanced=config.memory.policy == "class_balanced",
        per_class=config.memory.per_class,
        online=config.stream.online,
        mask_unseen=config.model.mask_unseen,
        evaluate_ema=config.evaluation.ema,
        log_gradients=config.evaluation.gradients,
        augmentation=augmentation,
        quantization=quantization,
    )


def can_shift(config: Config, shape: tuple[int, ...]) -> bool:
    """Tell whether the network's inputs are pictures, whose class a shift does not change."""
    scrambled = config.stream.scenario == "permuted" or is_cached(config.model)
    return len(shape) == 3 and not scrambled and config.model.input_dtype != "int32"


def check_inputs(config: Config, shape: tuple[int, ...], dtype: str) -> None:
    """Check that the augmentation and the memory suit the inputs of the trained layers."""
    config.augmentation.check(shape, dtype)
    if config.memory.dtype != "float32" and dtype != "float32":
        raise InputError(
            f"memory.dtype={config.memory.dtype} is for latents and other floats. The inputs are "
            f"{dtype}, which the memory keeps as they are. Set memory.dtype=float32."
        )


def _warnings(run: Run, memory: Memory, stream: TaskStream) -> Iterator[str]:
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
