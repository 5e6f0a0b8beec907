"""One run as pure functions: `init`, `step` and `end_task`. No method is known here by name."""

import enum

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxcl import memory
from jaxcl.augmentation import Augmentation, augment
from jaxcl.evaluation import Scoring
from jaxcl.methods.base import Forward, Method, Terms
from jaxcl.models.network import Network
from jaxcl.optimizer import Optimizer, sgd
from jaxcl.pytree import Node, Tree, static
from jaxcl.state import Batch, State, Weights


class Run(Node):
    """What stays fixed while a learner trains. Runs that differ only in leaves share a program."""

    seed: Array | int
    method: Method
    optimizer: Optimizer
    network: Network = static()
    memory_size: int = static()
    replay_rows: int = static()  # At most `memory_size`. With 0 there is no memory.
    class_balanced: bool = static(default=True)
    online: bool = static(default=False)
    mask_unseen: bool = static(default=True)
    evaluate_ema: bool = static(default=False)
    augmentation: Augmentation = static(default=Augmentation())
    scoring: Scoring = Scoring()


class Purpose(enum.IntEnum):
    WEIGHTS = 0
    DRAW = 1
    OFFER = 2
    AUGMENT = 3


def key_for(seed: Array | int, purpose: Purpose, step: Array | int = 0) -> Array:
    """No key is carried along, so resuming is exact and methods agree on their random choices."""
    words = jnp.array([purpose, seed], jnp.uint32)
    return jax.random.fold_in(jax.random.wrap_key_data(words, impl="threefry2x32"), step)


def init(run: Run, student: Weights, example: Array) -> State:
    """The state before the first step. `example` is one input, as it is stored."""
    method, zero = run.method, jnp.zeros((), jnp.int32)
    row = {"x": example, "y": zero}
    state = State(
        student=student,
        optimizer=sgd(run.optimizer).init(student.params),
        snapshot=None,
        ema=student if run.evaluate_ema else None,
        memory=memory.init(row, run.memory_size) if run.replay_rows else None,
        parts={part.name: part.init(student) for part in method.parts},
        seen=jnp.zeros(run.network.classes, bool),
        known=jnp.zeros(run.network.classes, bool),
        step=zero,
    )
    # Donation needs each leaf to have a buffer of its own.
    return jax.tree.map(jnp.copy, method.teacher.init(state))


def step(run: Run, state: State, batch: Batch, last_pass: Array) -> tuple[State, Array]:
    """One update on `batch` and a draw from the memory. Returns the new state and the loss.

    `last_pass` is whether this is the last update on this mini-batch. No task is named.
    """
    chex.assert_shape(batch.x, (len(batch.y), *run.network.shape))
    method = run.method
    state = state.replace(seen=state.seen.at[batch.y].max(batch.valid))
    rows = _with_replay(run, state, batch)
    key = key_for(run.seed, Purpose.AUGMENT, state.step)
    rows = rows.replace(x=augment(run.augmentation, key, rows.x))
    replayed = jnp.arange(len(rows.y)) >= len(batch.y)
    loss, gradient, statistics = _differentiate(run, state, rows, replayed)

    params = state.student.params
    updates, optimizer = sgd(run.optimizer).update(gradient, state.optimizer, params)
    student = Weights(optax.apply_updates(params, updates), statistics)
    ema = None if state.ema is None else method.ema.update(state.ema, student, state.step)
    state = state.replace(student=student, optimizer=optimizer, ema=ema, step=state.step + 1)

    state = method.teacher.after_step(state, last_pass, run.online)
    if run.online:
        # A diverged run stores blanks. The point is the dependency, which orders this write after
        # the draw: without one, XLA keeps them apart by copying the whole memory at every step.
        x, y = (jnp.where(jnp.isfinite(loss), a, 0) for a in (batch.x, batch.y))
        state = _remember(run, state, Batch(x, y, batch.valid), last_pass)
    return state, loss


def end_task(run: Run, state: State, rows: Batch) -> State:
    """A boundary, with the training rows of the task that ends. An online stream has none."""
    own = {p.name: p.end_task(state, rows, state.parts[p.name]) for p in run.method.parts}
    state = _remember(run, run.method.teacher.end_task(state.replace(parts=own)), rows)
    if run.optimizer.reset:
        state = state.replace(optimizer=sgd(run.optimizer).init(state.student.params))
    return state


def active_classes(run: Run, state: State) -> Array:
    """The units of the head that take part in training and prediction."""
    return state.seen if run.mask_unseen else state.seen | True


def evaluated(run: Run, state: State) -> list[Weights]:
    """The student and, if asked for, its moving average."""
    if run.evaluate_ema and state.ema is not None:
        return [state.student, state.ema]
    return [state.student]


def _with_replay(run: Run, state: State, batch: Batch) -> Batch:
    if state.memory is None:
        return batch
    key = key_for(run.seed, Purpose.DRAW, state.step)
    rows, valid = memory.draw(state.memory, key, run.replay_rows)
    return jax.tree.map(lambda *a: jnp.concatenate(a), batch, Batch(rows["x"], rows["y"], valid))


def _remember(run: Run, state: State, batch: Batch, due: Array | bool = True) -> State:
    if state.memory is None:
        return state
    key = key_for(run.seed, Purpose.OFFER, state.step)
    rows = {"x": batch.x, "y": batch.y}
    group = batch.y if run.class_balanced else jnp.zeros_like(batch.y)
    return state.replace(memory=memory.offer(state.memory, key, rows, group, batch.valid, due))


def _teacher_logits(run: Run, state: State, x: Array) -> Array | None:
    teacher = run.method.teacher.weights(state)
    if teacher is None:
        return None
    return lax.cond(
        state.known.any(),
        lambda: run.network.predict(teacher, x),
        lambda: jnp.zeros((len(x), run.network.classes), jnp.float32),
    )


def _differentiate(
    run: Run, state: State, rows: Batch, replayed: Array
) -> tuple[Array, Tree, Tree]:
    """The loss, its gradient as the method wants it applied, and the new statistics."""
    parts, seen = run.method.parts, active_classes(run, state)
    targets = _teacher_logits(run, state, rows.x)

    def losses(params: Tree) -> tuple[Array, Tree]:
        weights = state.student.replace(params=params)
        logits, statistics = run.network.train(weights, rows.x, rows.valid)
        forward = Forward(params, logits, targets, rows.y, rows.valid, replayed, seen, state.known)
        terms = [part.loss(forward, state.parts[part.name]) for part in parts]
        return jnp.array([[t.plasticity, t.stability] for t in terms]).sum(0), statistics

    loss, pull_back, statistics = jax.vjp(losses, state.student.params, has_aux=True)
    if not run.method.uses("gradients"):
        return loss.sum(), pull_back(jnp.ones_like(loss))[0], statistics
    gradients = Terms(*(pull_back(unit)[0] for unit in jnp.eye(2, dtype=loss.dtype)))
    for part in parts:
        gradients = part.gradients(gradients, state.parts[part.name])
    return loss.sum(), optax.tree.add(gradients.plasticity, gradients.stability), statistics
