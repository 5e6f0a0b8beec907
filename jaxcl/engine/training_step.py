"""One update: draw from the memory, augment, differentiate, step, and store."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxcl.core import optimizer
from jaxcl.core.state import Batch, Output, State, Weights
from jaxcl.engine import hooks, replay
from jaxcl.engine.rng import Purpose, key_for, key_of
from jaxcl.engine.spec import Run, in_its_code_version
from jaxcl.evaluation.diagnostics import gradient_balance
from jaxcl.kernels.normalisation import first_order
from jaxcl.methods.arguments import Forward, Terms, Update
from jaxcl.methods.parts.scr import Contrast
from jaxcl.utils.pytree import Node, Tree


class Info(Node):
    """What a step reports.

    Attributes:
        loss: The training loss, before the update.
        scalars: What the parts log, and the gradients' diagnostics.
    """

    loss: Array
    scalars: dict[str, Array]


@in_its_code_version
def step(
    run: Run,
    state: State,
    batch: Batch,
    last_pass: Array,
    position: Array | None = None,
    skip_padding: bool = False,
    look_up: Callable[[Array], Output] | None = None,
) -> tuple[State, Info]:
    """One update on `batch` and a draw from the memory.

    `last_pass` is whether this is the last update on this mini-batch. `position` is the updates
    made in this task and all that it will have. `skip_padding` adds a shorter pass for steps that
    replay nothing. `look_up(slots)` is the teacher's output for the batch and those slots.
    """
    rows, slots = replay.with_replay(run, state, batch, position)
    state = replay.having_seen(state, rows)
    context = hooks.context(run, state, Purpose.NOISE, position)
    x = run.augmentation.apply(key_for(run.seed, Purpose.AUGMENT, state.step), rows.x)
    rows = hooks.transform_batch(run, state, context, rows.replace(x=x))
    teacher = look_up(slots) if look_up else teacher_output(run, state, rows.x)

    notes = replay.stored_notes(state, slots, len(batch.y))
    forward_of = functools.partial(hooks.forward, context, state.known, rows, teacher, notes)
    differentiate = functools.partial(_differentiate, run, state, rows, forward_of)
    whole, new_only = (functools.partial(differentiate, len(each.y)) for each in (rows, batch))
    replays = rows.valid[len(batch.y) :].any()
    info, gradient, output, statistics = (
        lax.cond(replays, whole, new_only) if skip_padding else whole()
    )
    params = state.student.params
    forward = forward_of(params, output)
    info = info.replace(scalars=info.scalars | hooks.log(run, state, forward))

    gradient, state = hooks.transform_gradient(run, state, gradient, forward)
    rule = optimizer.build(run.optimizer, context.learning_rate)
    updates, moments = rule.update(gradient, state.optimizer, params)
    student = Weights(optax.apply_updates(params, updates), statistics)
    state = hooks.after_step(run, state, Update(forward, student.params, gradient))
    ema = None if state.ema is None else run.method.ema.update(state.ema, student, state.step)
    state = state.replace(student=student, optimizer=moments, ema=ema, step=state.step + 1)
    state = run.method.teacher.after_step(state, last_pass, run.online)

    if run.stores_each_step:
        state = replay.store_after_step(run, state, batch, output, info.loss, last_pass)
    return state, info


def teacher_output(run: Run, state: State, x: Array) -> Output | None:
    """Zeros until the teacher knows a class."""
    if (teacher := run.method.teacher.weights(state)) is None:
        return None
    shapes = run.network.output_shapes
    return lax.cond(
        state.known.any(),
        lambda: run.network.infer(run.with_frozen(teacher), x),
        lambda: jax.tree.map(lambda a: jnp.zeros((len(x), *a.shape[1:]), a.dtype), shapes),
    )


def _differentiate(
    run: Run, state: State, rows: Batch, forward_of: Callable[[Tree, Output], Forward], passed: int
) -> tuple[Info, Tree, Output, Tree]:
    """The loss, its gradient, the network's output, and its new statistics.

    The network sees the first `passed` rows. The others must be padding.
    """
    views = _second_views(run, state, rows.x)
    x = jnp.concatenate([view[:passed] for view in (rows.x, *views.values())])
    valid = jnp.tile(rows.valid[:passed], 1 + len(views))
    key = key_for(run.seed, Purpose.DROPOUT, state.step)

    def losses(params: Tree) -> tuple[Array, Tree]:
        weights = run.with_frozen(state.student.replace(params=params))
        with first_order():
            output, statistics = run.network.train(weights, x, valid, rows.renorm, key)
        output = _by_view(output, list(views)) if views else output
        if spared := len(rows.y) - passed:  # Not zeros, which a loss may divide by.
            output = jax.tree.map(lambda a: jnp.pad(a, [(0, spared), (0, 0)], "edge"), output)
        return hooks.loss(run, state, forward_of(params, output)), (output, statistics)

    loss, pull_back, (output, statistics) = jax.vjp(losses, state.student.params, has_aux=True)

    def backward(plasticity: float, stability: float) -> Tree:
        return pull_back(jnp.array([plasticity, stability]))[0]

    if run.traits.splits_gradient:
        terms = Terms(backward(1.0, 0.0), backward(0.0, 1.0))
        gradient = hooks.gradients(run, state, terms)
    else:
        gradient = backward(1.0, 1.0)
        if run.log_gradients:  # By subtraction, so that the update is that of a run without.
            stability = backward(0.0, 1.0)
            terms = Terms(optax.tree.sub(gradient, stability), stability)
    scalars = gradient_balance(terms.plasticity, terms.stability) if run.log_gradients else {}
    return Info(loss.sum(), scalars), gradient, output, statistics


def _second_views(run: Run, state: State, x: Array) -> dict[str, Array]:
    """Make the views that join the step's own pass, by the name of their part."""
    key = key_for(run.seed, Purpose.NOISE, state.step)
    parts = [part for part in run.method.parts if isinstance(part, Contrast) and part.one_pass]
    return {part.name: part.augmented(key_of(part, key), x) for part in parts}


def _by_view(output: Output, names: list[str]) -> Output:
    """Cut a pass down to its first view, and expose the features of the others by name."""
    assert output.features is not None
    first_features, *others = jnp.split(output.features, 1 + len(names))
    first: Output = jax.tree.map(lambda a: a[: len(first_features)], output)
    return first.replace(exposed=(first.exposed or {}) | dict(zip(names, others, strict=True)))
