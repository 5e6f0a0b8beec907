"""Calling the hooks of a step on all the parts that have them, each with what is its own."""

import jax.numpy as jnp
import optax
from jax import Array

from jaxcl.core import optimizer
from jaxcl.core.state import PARTS, Batch, Output, State
from jaxcl.engine import hook_checks
from jaxcl.engine.rng import Purpose, key_for, key_of
from jaxcl.engine.spec import Run
from jaxcl.methods.arguments import Context, Forward, Terms, Update
from jaxcl.methods.base import Part
from jaxcl.methods.traits import needs_of, parts_with
from jaxcl.utils.pytree import SECOND, Tree


def context(run: Run, state: State, purpose: Purpose, position: Array | None = None) -> Context:
    return Context(
        run.network,
        run.quantization,
        state.student,
        state.memory,
        run.active_classes(state),
        optimizer.learning_rate(run.optimizer, state.task, position),
        key_for(run.seed, purpose, state.step),
        run.method.teacher.weights(state),
        state.step,
        state.task,
        task_step=None if position is None else position[0],
        task_steps=None if position is None else position[1],
        _frozen=run.frozen,
    )


def without_inputs(context: Context, rows: Batch) -> tuple[Context, Batch]:
    """For a part that needs none. Where data stays on the host, they are only row numbers."""
    memory = context.memory and context.memory.replace(rows=context.memory.rows | {"x": None})
    return context.replace(memory=memory), rows.replace(x=None)


def forward(
    context: Context,
    known: Array,
    rows: Batch,
    teacher: Output | None,
    notes: Tree,
    params: Tree,
    output: Output,
) -> Forward:
    """With the notes of all parts, from which `_for_part` selects."""
    assert rows.replayed is not None
    student = context.student.replace(params=params)
    return Forward(
        params=params,
        logits=output.logits,
        features=output.features,
        exposed=output.exposed,
        teacher_logits=teacher.logits if teacher else None,
        teacher_features=teacher.features if teacher else None,
        x=rows.x,
        y=rows.y,
        valid=rows.valid,
        replayed=rows.replayed,
        weight=rows.weight,
        seen=context.seen,
        known=known,
        note=notes,
        step=context.step,
        context=context.replace(student=student, _renorm=rows.renorm),
    )


def state_keys(run: Run, part: Part) -> dict[str, str]:
    """The part's entries in `State.parts`, by the model that each is about."""
    models = run.models if needs_of(part).state_per_model else ("student",)
    return dict(zip(models, (part.name, part.name + SECOND), strict=False))


def transform_batch(run: Run, state: State, context: Context, rows: Batch) -> Batch:
    for part in parts_with(run.method, "transform_batch"):
        its_context = context.replace(key=key_of(part, context.key))
        changed = part.transform_batch(its_context, rows, state.parts[part.name])
        rows = hook_checks.batch(part, changed, rows)
    return rows


def loss(run: Run, state: State, forward: Forward) -> Array:
    """[plasticity, stability]"""
    terms = [
        hook_checks.loss(part, part.loss(_for_part(part, forward), state.parts[part.name]))
        for part in parts_with(run.method, "loss")
    ]
    return jnp.array(terms or [[0.0, 0.0]]).sum(0)


def gradients(run: Run, state: State, terms: Terms) -> Tree:
    for part in parts_with(run.method, "gradients"):
        terms = hook_checks.gradients(part, part.gradients(terms, state.parts[part.name]), terms)
    return optax.tree.add(terms.plasticity, terms.stability)


def log(run: Run, state: State, forward: Forward) -> dict[str, Array]:
    scalars: dict[str, Array] = {}
    for part in parts_with(run.method, "log"):
        scalars |= hook_checks.log(part, part.log(_for_part(part, forward), state.parts[part.name]))
    return scalars


def transform_gradient(
    run: Run, state: State, gradient: Tree, forward: Forward
) -> tuple[Tree, State]:
    own = dict(state.parts)
    for part in parts_with(run.method, "transform_gradient"):
        result = part.transform_gradient(gradient, _for_part(part, forward), own[part.name])
        gradient, own[part.name] = hook_checks.gradient_and_state(part, result, gradient)
    return gradient, state.replace(parts=own)


def after_step(run: Run, state: State, update: Update) -> State:
    """`state` still has the weights from before the update."""
    own, forward = dict(state.parts), update.forward
    for part in parts_with(run.method, "after_step"):
        for model, key in state_keys(run, part).items():
            features = forward.features if model == "student" else _ema_features(state, forward)
            its_update = update.replace(forward=_for_part(part, forward), features=features)
            own[key] = part.after_step(its_update, own[key])
    return state.replace(parts=own)


def _ema_features(state: State, forward: Forward) -> Array | None:
    assert state.ema is not None and forward.features is not None
    if forward.context.teacher is state.ema and forward.teacher_features is not None:
        # The step has computed them, except on the first mini-batch.
        return jnp.where(forward.known.any(), forward.teacher_features, forward.features)
    return forward.context.predict(state.ema, forward.x).features


def _for_part(part: Part, forward: Forward) -> Forward:
    """Select this part's parameters, notes and key."""
    key = key_of(part, forward.context.key)
    return forward.replace(
        own_params=forward.params.get(PARTS, {}).get(part.name),
        note=(forward.note or {}).get(part.name),
        key=key,
        context=forward.context.replace(key=key),
    )
