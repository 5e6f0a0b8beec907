"""One run as pure functions: `init`, `step` and a task's two ends. No method is named here."""

import enum

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxcl import memory
from jaxcl.augmentation import Augmentation, augment
from jaxcl.evaluation import Scoring
from jaxcl.memory import Memory
from jaxcl.methods.base import Census, Forward, Method, Terms, Update
from jaxcl.models.network import Network
from jaxcl.optimizer import Optimizer, sgd
from jaxcl.packing import Packing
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
    packing: Packing = static(default=Packing())

    @property
    def counts_tasks(self) -> bool:
        optimizer = self.optimizer
        varies = optimizer.later_learning_rate is not None or optimizer.reset == "once"
        return not self.online and (varies or self.method.uses("start_task", "admit"))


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
    state = State(
        student=student,
        optimizer=sgd(run.optimizer).init(student.params),
        snapshot=None,
        ema=student if run.evaluate_ema else None,
        memory=memory.init(stored_row(run.packing, example), run.memory_size)
        if run.replay_rows
        else None,
        parts={part.name: part.init(student) for part in method.parts},
        seen=jnp.zeros(run.network.classes, bool),
        known=jnp.zeros(run.network.classes, bool),
        step=zero,
        task=zero if run.counts_tasks else None,
    )
    # Donation needs each leaf to have a buffer of its own.
    return jax.tree.map(jnp.copy, method.teacher.init(state))


def stored_row(packing: Packing, example: Array) -> Tree:
    """What the memory keeps of one example."""
    x = jax.tree.map(lambda a: a[0], packing.pack(example[None]))
    return {"x": x, "y": jnp.zeros((), jnp.int32)}


def start_task(run: Run, state: State, counts: Array) -> State:
    """Before a task's first step. `counts[classes]` are the rows that it will train on."""
    assert state.task is not None
    stored = jnp.zeros_like(counts)
    if state.memory is not None:
        used = jnp.arange(run.memory_size) < state.memory.size
        stored = stored.at[state.memory.rows["y"]].add(used)
    student, own, task = state.student, dict(state.parts), Census(state.task, counts, stored)
    for part in run.method.parts:
        student, own[part.name] = part.start_task(student, task, own[part.name])
    return state.replace(student=student, parts=own)


def step(run: Run, state: State, batch: Batch, last_pass: Array) -> tuple[State, Array]:
    """One update on `batch` and a draw from the memory. Returns the new state and the loss.

    `last_pass` is whether this is the last update on this mini-batch. No task is named.
    """
    chex.assert_shape(batch.x, (len(batch.y), *run.network.shape))
    method = run.method
    rows, replayed = _with_replay(run, state, batch)
    state = state.replace(seen=state.seen.at[rows.y].max(rows.valid))
    key = key_for(run.seed, Purpose.AUGMENT, state.step)
    rows = rows.replace(x=augment(run.augmentation, key, rows.x))
    loss, gradient, statistics = _differentiate(run, state, rows, replayed)

    params = state.student.params
    updates, optimizer = sgd(run.optimizer, state.task).update(gradient, state.optimizer, params)
    student = Weights(optax.apply_updates(params, updates), statistics)
    ema = None if state.ema is None else method.ema.update(state.ema, student, state.step)
    update = Update(params, student.params, gradient, rows.valid.sum())
    own = {part.name: part.after_step(update, state.parts[part.name]) for part in method.parts}
    state = state.replace(
        student=student, optimizer=optimizer, ema=ema, parts=own, step=state.step + 1
    )

    state = method.teacher.after_step(state, last_pass, run.online)
    if run.online:
        # A diverged run stores blanks. The point is the dependency, which orders this write after
        # the draw: without one, XLA keeps them apart by copying the whole memory at every step.
        x, y = (jnp.where(jnp.isfinite(loss), a, 0) for a in (batch.x, batch.y))
        state = _remember(run, state, Batch(x, y, batch.valid), last_pass)
    return state, loss


def end_task(run: Run, state: State, rows: Batch) -> State:
    """A boundary, with the training rows of the task that ends. An online stream has none."""
    student, own = state.student, dict(state.parts)
    for part in run.method.parts:
        student, own[part.name] = part.consolidate(student, own[part.name])
    state = state.replace(student=student, parts=own)
    own = {p.name: p.end_task(state, rows, state.parts[p.name]) for p in run.method.parts}
    state = _remember(run, run.method.teacher.end_task(state.replace(parts=own)), rows)
    cleared = sgd(run.optimizer).init(student.params)
    if run.optimizer.reset == "once":
        cleared = optax.tree.where(state.task == 0, cleared, state.optimizer)
    return state.replace(
        optimizer=cleared if run.optimizer.reset else state.optimizer,
        task=None if state.task is None else state.task + 1,
    )


def remember(
    run: Run, stored: Memory, batch: Batch, step: Array, task: Tree, due: Array | bool = True
) -> Memory:
    """The memory after it has been offered `batch`."""
    rows = {"x": run.packing.pack(batch.x), "y": batch.y}
    for part in run.method.using("admit"):
        # By task and not by step, so that methods with steps of their own store the same rows.
        return part.admit(stored, key_for(run.seed, Purpose.OFFER, task), rows, batch.valid, task)
    group = batch.y if run.class_balanced else jnp.zeros_like(batch.y)
    key = key_for(run.seed, Purpose.OFFER, step)
    return memory.offer(stored, key, rows, group, batch.valid, due)


def active_classes(run: Run, state: State) -> Array:
    """The units of the head that take part in training and prediction."""
    return state.seen if run.mask_unseen else state.seen | True


def evaluated(run: Run, state: State) -> list[Weights]:
    """The student and, if asked for, its moving average."""
    if run.evaluate_ema and state.ema is not None:
        return [state.student, state.ema]
    return [state.student]


def served(run: Run, state: State) -> list[Weights]:
    """The same within a task, where a part may stand in for some of the student."""
    student = state.student
    for part in run.method.parts:
        student = part.served(student, state.parts[part.name])
    return evaluated(run, state.replace(student=student))


def _with_replay(run: Run, state: State, batch: Batch) -> tuple[Batch, Array]:
    """All the rows of a step, and which of them are replayed."""
    new = Batch(batch.x, batch.y, batch.valid)
    if state.memory is None:
        return new, jnp.zeros_like(new.valid)
    if batch.slot is not None:
        rows, replayed = jax.tree.map(lambda a: a[batch.slot], state.memory.rows), batch.slot >= 0
        whole = jnp.expand_dims(replayed, range(1, new.x.ndim))
        x = jnp.where(whole, run.packing.unpack(rows["x"]), new.x)
        return Batch(x, jnp.where(replayed, rows["y"], new.y), new.valid), replayed
    key = key_for(run.seed, Purpose.DRAW, state.step)
    rows, valid = memory.draw(state.memory, key, run.replay_rows)
    old = Batch(run.packing.unpack(rows["x"]), rows["y"], valid)
    joined = jax.tree.map(lambda *a: jnp.concatenate(a), new, old)
    return joined, jnp.arange(len(joined.y)) >= len(new.y)


def _remember(run: Run, state: State, batch: Batch, due: Array | bool = True) -> State:
    if state.memory is None:
        return state
    return state.replace(memory=remember(run, state.memory, batch, state.step, state.task, due))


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
    renorm = next((p.renorm(state.parts[p.name]) for p in run.method.using("renorm")), None)
    factors = [part.weigh(rows.y, state.parts[part.name]) for part in run.method.using("weigh")]
    weight = jnp.stack(factors).prod(0) if factors else None

    def losses(params: Tree) -> tuple[Array, Tree]:
        weights = state.student.replace(params=params)
        logits, statistics = run.network.train(weights, rows.x, rows.valid, renorm)
        forward = Forward(
            params, logits, targets, rows.y, rows.valid, replayed, seen, state.known, weight
        )
        terms = [part.loss(forward, state.parts[part.name]) for part in parts]
        return jnp.array([[t.plasticity, t.stability] for t in terms]).sum(0), statistics

    loss, pull_back, statistics = jax.vjp(losses, state.student.params, has_aux=True)
    if not run.method.uses("gradients"):
        return loss.sum(), pull_back(jnp.ones_like(loss))[0], statistics
    gradients = Terms(*(pull_back(unit)[0] for unit in jnp.eye(2, dtype=loss.dtype)))
    for part in parts:
        gradients = part.gradients(gradients, state.parts[part.name])
    return loss.sum(), optax.tree.add(gradients.plasticity, gradients.stability), statistics
