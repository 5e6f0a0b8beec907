"""The memory's side of a run: what a step replays, and what is stored."""

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxcl.core import replay_buffer
from jaxcl.core.replay_buffer import ReplayBuffer
from jaxcl.core.state import Batch, Output, State
from jaxcl.engine import hooks
from jaxcl.engine.spec import KeyPurpose, Run, in_its_scope, key_for
from jaxcl.methods.arguments import Admission, Context
from jaxcl.methods.base import Part, needs_of
from jaxcl.utils.pytree import Tree


@in_its_scope
def empty_memory(run: Run, example: Array) -> ReplayBuffer | None:
    """Build the run's memory, if it has one. `example` is one input, as it is stored."""
    if not run.replay_rows:
        return None
    zeros = jnp.zeros(1, jnp.int32)
    output = optax.tree.zeros_like(run.network.output_shapes)
    rows = _as_stored(run, Batch(example[None], zeros, zeros), zeros, output)
    return replay_buffer.init(jax.tree.map(lambda a: a[0], rows), run.memory_size)


def having_seen(state: State, rows: Batch) -> State:
    return state.replace(seen=state.seen.at[rows.y].max(rows.valid))


def with_replay(run: Run, state: State, batch: Batch, position: Tree = None) -> tuple[Batch, Array]:
    """Return a step's new and replayed rows, and the slots that were drawn for it."""
    chex.assert_shape(batch.x, (len(batch.y), *run.network.shape))
    new = batch.replace(slot=None)
    no_slots = jnp.zeros(0, jnp.int32)
    if state.memory is None:
        return new.replace(replayed=jnp.zeros_like(new.valid)), no_slots
    context = hooks.context(run, having_seen(state, new), KeyPurpose.DRAW, position)
    if batch.slot is not None:  # The host has planned which rows are replayed.
        old = context.stored(batch.slot, new.valid)
        replayed = batch.slot >= 0
        x = jnp.where(jnp.expand_dims(replayed, range(1, new.x.ndim)), old.x, new.x)
        return Batch(x, jnp.where(replayed, old.y, new.y), new.valid, replayed=replayed), no_slots
    slots, valid = _chosen(run, state, context, new)
    old = context.stored(slots, valid).replace(task=None)
    if new.weight is not None:
        old = old.replace(weight=jnp.ones(len(slots)))
    rows = jax.tree.map(lambda *a: jnp.concatenate(a), new, old)
    return rows.replace(replayed=jnp.arange(len(rows.y)) >= len(new.y)), slots


def _chosen(run: Run, state: State, context: Context, new: Batch) -> tuple[Array, Array]:
    count = run.replay_rows
    (part,) = run.traits.parts_with["choose"] or [Part()]  # Whose own hook draws at random.
    chosen = part.choose(context, new, count, state.parts.get(part.name))
    wanted = f"the slots and their mask, each of shape ({count},)"
    with hooks.must_return(part, "choose", wanted, chosen):
        slots, valid = chosen
        chex.assert_shape([slots, valid], (count,))
    return slots, valid


def stored_notes(state: State, slots: Array, new_rows: int) -> Tree:
    """Read the parts' notes for all the rows of a step. The new ones have zeros."""

    def of_all_rows(stored: Array) -> Array:
        return jnp.pad(stored[slots], [(new_rows, 0)] + [(0, 0)] * (stored.ndim - 1))

    if state.memory is None or not len(slots):
        return None
    return jax.tree.map(of_all_rows, state.memory.rows.get("notes"))


def store_after_step(
    run: Run, state: State, batch: Batch, output: Output, loss: Array, due: Array
) -> State:
    """Offer a step's new rows to the memory, if `due`. They are the first ones of `output`."""
    # A diverged run stores blanks. The point is the dependency, which orders this write after the
    # draw: without one, XLA keeps them apart by copying the whole memory at every step.
    x = jnp.where(jnp.isfinite(loss), batch.x, 0)
    y = jnp.where(jnp.isfinite(loss), batch.y, 0)
    output = jax.tree.map(lambda a: a[: len(y)], output)
    return store(run, state, Batch(x, y, batch.valid), output, due)


@in_its_scope
def store(
    run: Run, state: State, batch: Batch, output: Output | None = None, due: Array | bool = True
) -> State:
    """Offer `batch` to the memory, if `due`."""
    if state.memory is None:
        return state
    rows = _as_stored(run, batch, state.task, output)
    key = key_for(run.seed, KeyPurpose.OFFER, state.step)
    priority = jax.random.bits(key, batch.valid.shape, jnp.uint32)
    for part in run.traits.parts_with["admit"]:
        rank, slots = _admission(run, state, part, batch)
        if slots is not None:
            memory = replay_buffer.overwrite(state.memory, slots, rows, batch.valid & due)
            return state.replace(memory=memory)
        priority = replay_buffer.priority_of(rank)
    group = batch.y if run.class_balanced else 0 * batch.y
    groups = run.network.classes if run.class_balanced else 1
    memory = replay_buffer.offer(
        state.memory, priority, rows, group, groups, batch.valid, due, run.per_class
    )
    return state.replace(memory=memory)


def _admission(run: Run, state: State, part: Part, batch: Batch) -> Tree:
    context = hooks.context(run, state, KeyPurpose.OFFER)
    own = state.parts.get(part.name)
    if not run.stores_each_step:  # So that methods with steps of their own store the same rows.
        context = context.replace(key=key_for(run.seed, KeyPurpose.OFFER, state.task))
    if not needs_of(part).inputs:  # The host plans with such a rule, before there are any weights.
        context, batch = hooks.without_inputs(context, batch)
        context = context.replace(student=None, teacher=None, seen=None)
        own = None
    admission = part.admit(context, batch, own)
    wanted = f"Admission(rank=) or (slots=), of shape {batch.y.shape}"
    with hooks.must_return(part, "admit", wanted, admission):
        like = Admission(rank=batch.y) if admission.slots is None else Admission(slots=batch.y)
        hooks.assert_shapes(admission, like)
    return admission


def _as_stored(run: Run, batch: Batch, task: Tree, output: Output | None) -> Tree:
    rows = {"x": run.quantization.pack(batch.x), "y": batch.y}
    if run.traits.stores_tasks:
        rows["task"] = jnp.full_like(batch.y, task)
    if output and run.traits.parts_with["note"]:
        rows["notes"] = {part.name: part.note(output) for part in run.traits.parts_with["note"]}
    return rows
