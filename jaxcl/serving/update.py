"""Train a learner on one batch or task, by calling the engine's programs one step at a time."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl import engine
from jaxcl.config.schema import Config
from jaxcl.core.state import HEAD, Batch, State, Weights
from jaxcl.engine import batch_plan
from jaxcl.engine.spec import Run
from jaxcl.evaluation import schedule
from jaxcl.kernels import Program, tuned
from jaxcl.methods.arguments import Task
from jaxcl.methods.parts.streaming_heads import AngleHead, by_angle
from jaxcl.prepare import preflight
from jaxcl.serving import exact_head
from jaxcl.serving.exact_head import Fit
from jaxcl.serving.inputs import Labelled
from jaxcl.serving.ledger import Ledger
from jaxcl.serving.predictor import Trained
from jaxcl.serving.probe import LearnerProbe, Tally
from jaxcl.serving.standalone import Standalone, first_state
from jaxcl.streams.stream import Batches, in_blocks
from jaxcl.utils.pytree import all_finite

init = jax.jit(first_state, compiler_options={"xla_backend_optimization_level": 0})
start_task = jax.jit(engine.start_task, donate_argnums=1)
step = Program(tuned(engine.step), donate_argnums=1)
end_task = Program(tuned(engine.end_task), donate_argnums=1)
_copy = jax.jit(lambda state: jax.tree.map(jnp.copy, state))


@functools.partial(Program, static_argnums=2)
def served_weights(run: Run, state: State, within_task: bool) -> tuple[Weights, Array, Array]:
    """Return the weights to serve, the [classes] they may predict, and whether all is finite."""
    weights = tuned(functools.partial(engine.evaluated, task_ended=not within_task))(run, state)[-1]
    finite = all_finite((weights, state.replace(memory=None)))
    return weights, run.active_classes(state), finite


class ModelVersion(NamedTuple):
    """All that a learner had learnt at the end of one call."""

    state: State | Fit
    trained: Trained
    class_names: tuple[str, ...]
    tally: Tally = Tally()  # Empty unless rows are held out.
    ledger: Ledger = ()  # Empty unless they are, or can be forgotten exactly.


class Updates(NamedTuple):
    """The updates that one call made. `Learner.observe` describes the fields."""

    loss: np.ndarray
    scalars: Mapping[str, np.ndarray]
    accuracy: np.ndarray
    class_accuracy: np.ndarray


def version_of(setup: Standalone, state: State | Fit, names: Sequence[str]) -> ModelVersion:
    """Pair a state with the model that it serves."""
    if not isinstance(state, Fit):
        state = jax.device_put(state)
        weights, active, _ = served_weights(setup.run, state, False)
        return ModelVersion(state, setup.trained(weights, active), tuple(names))
    state = exact_head.with_classes(state, len(names))
    kernel = np.zeros((len(state.inverse), setup.blueprint.classes), np.float32)
    bias = np.full(setup.blueprint.classes, -1e20, np.float32)
    kernel[:, : len(names)], bias[: len(names)] = by_angle(state.counts, state.means, state.solved)
    head: Any = AngleHead(kernel, bias, state.projection, state.lift)  # type: ignore[arg-type]
    weights = Weights(
        setup.unused_layers | {HEAD: head}, setup.blueprint.network.weight_shapes.statistics
    )
    return ModelVersion(state, setup.trained(weights, bias > -1e19), tuple(names))


def with_state(setup: Standalone, version: ModelVersion, state: State | Fit) -> ModelVersion:
    new = version_of(setup, state, version.class_names)
    return new._replace(tally=version.tally, ledger=version.ledger)


def fit_head(
    setup: Standalone,
    before: ModelVersion,
    rows: Labelled,
    probe: LearnerProbe,
    half_life: float | None,
) -> tuple[ModelVersion, Updates]:
    """Add the rows to the head, as one update."""
    assert isinstance(before.state, Fit) and setup.head
    names = before.class_names
    fit = exact_head.with_classes(before.state, len(names))
    weights = np.ones(len(rows.y)) if rows.weights is None else rows.weights.astype(float)
    batch = setup.head_features(rows.x), rows.units(names), weights
    if half_life:
        fit = exact_head.faded_and_added(fit, *batch, 1 / half_life, setup.head.ridge)
    else:
        fit = exact_head.added(fit, *batch)
    after = with_state(setup, before, fit._replace(step=np.array(fit.step + 1)))
    trained = after.trained
    scores = probe.accuracy(names, trained.weights, trained.active, trained.active)[None]
    return after, Updates(np.zeros(1, np.float32), {}, scores[:, 0], scores[:, 1:])


def learn(
    setup: Standalone, run: Run, before: ModelVersion, rows: Labelled, probe: LearnerProbe
) -> tuple[ModelVersion, Updates]:
    """Train a copy of `before`, which has the names of all the classes of `rows`."""
    assert isinstance(before.state, State)
    names = before.class_names
    x = rows.x
    y = rows.units(names)
    task, trained_rows, batches = _plan(run, setup.config, before.state, y)
    number = np.arange(len(batches.index))
    last_pass = batch_plan.last_pass(run, task.epochs, number)
    positions = batch_plan.positions(run, number, len(number))
    due = _due(run, setup.config, task, int(before.state.step), number + 1)

    state = _copy(before.state)  # Each program uses up the state that it is given.
    if not run.online and run.traits.starts_tasks:
        counts = np.bincount(y[trained_rows], minlength=run.network.classes).astype(np.int32)
        state = start_task(run, state, counts)
    infos = []
    scores = np.full((len(number), 1 + len(names)), np.nan)
    for i, index in enumerate(batches.index):
        slot = None if batches.slot is None else batches.slot[i]
        position = None if positions is None else positions[i]
        weight: Any = None if rows.weights is None else rows.weights[index]
        batch = Batch(x[index], y[index], batches.valid[i], slot, weight=weight)
        state, info = step(run, state, batch, last_pass[i], position)
        infos.append(info)
        if len(probe) and due[i] and i + 1 < len(number):  # The last is scored after the boundary.
            weights, active, _ = served_weights(run, state, True)
            scores[i] = probe.accuracy(names, weights, active, state.seen)
    if not run.online:
        # Padded to a power of two, so that tasks of many sizes share a program.
        (index,) = in_blocks(np.arange(len(y)), 1 << (len(y) - 1).bit_length())
        valid: Any = np.arange(len(index)) < len(y)
        state = end_task(run, state, Batch(x[index], y[index], valid))

    weights, active, finite = served_weights(run, state, run.online)
    log = jax.tree.map(lambda *each: np.array(each), *infos)
    if not (finite and np.isfinite(log.loss).all()):
        raise FloatingPointError(
            "An update was not finite, so the batch was dropped and the learner is as it was. "
            "Look for outliers in the batch, or lower optimizer.learning_rate."
        )
    scores[-1] = probe.accuracy(names, weights, active, state.seen)
    after = before._replace(state=state, trained=setup.trained(weights, active))
    return after, Updates(log.loss, log.scalars, scores[:, 0], scores[:, 1:])


def _plan(
    run: Run, config: Config, state: State, y: np.ndarray
) -> tuple[Task, np.ndarray, Batches]:
    """Choose the rows to train on and cut them into steps, as a stream's `BatchPlan` would."""
    stream = dataclasses.replace(config.stream, online=run.online)
    number = int(np.asarray(state.task))
    epochs = stream.epochs
    if number == 0 and not run.online:
        epochs = stream.first_task_epochs or epochs
    steps = math.ceil(len(y) / stream.batch_size) * epochs * run.method.repeats
    preflight.check_steps(config.methods[0], steps, steps * stream.batch_size)
    stored = y[:0] if run.online else batch_plan.stored_labels(state)
    task = Task(number, config.seeds[0], epochs, stream.batch_size, y, stored, stream)
    rows = batch_plan.trained_rows(run, task, np.arange(len(y)))
    return task, rows, batch_plan.task_batches(run, task, rows, shuffle=not run.online)


def _due(run: Run, config: Config, task: Task, done: int, steps: np.ndarray) -> np.ndarray:
    """Mark which of a call's [steps], counted from 1 after `done` others, are evaluated."""
    evaluation = config.evaluation
    # An online learner is told of no switch, so any step may be the one after.
    dense_steps = None if run.online else evaluation.dense_steps
    passes = batch_plan.passes(run, task.epochs) if evaluation.last_pass_only else 1
    return schedule.due(evaluation.every, dense_steps, done + steps, steps, passes)
