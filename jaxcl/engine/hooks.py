"""Calling a step's hooks on the parts that have them, and checking what they return."""

import contextlib
from collections.abc import Iterator
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxcl.core import optimizer
from jaxcl.core.state import PARTS, Batch, State, Weights
from jaxcl.engine.spec import KeyPurpose, Run, key_for, key_of
from jaxcl.errors import InputError
from jaxcl.methods.arguments import Context, Forward, Terms, Update, WithStudent
from jaxcl.methods.base import Part, needs_of
from jaxcl.utils.pytree import SECOND, Tree


def context(run: Run, state: State, purpose: KeyPurpose, position: Array | None = None) -> Context:
    return Context(
        network=run.network,
        _quantization=run.quantization,
        student=state.student,
        memory=state.memory,
        seen=run.active_classes(state),
        learning_rate=optimizer.learning_rate(run.optimizer, state.task, position),
        key=key_for(run.seed, purpose, state.step),
        teacher=run.method.teacher.weights(state),
        step=state.step,
        task=state.task,
        task_step=None if position is None else position[0],
        task_steps=None if position is None else position[1],
        _frozen=run.frozen,
    )


def without_inputs(context: Context, rows: Batch) -> tuple[Context, Batch]:
    """Hide the inputs from a part that needs none. With data on the host, they are row numbers."""
    memory = context.memory and context.memory.replace(rows=context.memory.rows | {"x": None})
    return context.replace(memory=memory), rows.replace(x=None)


def state_keys(run: Run, part: Part) -> dict[str, str]:
    """Name the part's entries in `State.parts`, by the model that each is about."""
    models = run.models if needs_of(part).state_per_model else ("student",)
    return dict(zip(models, (part.name, part.name + SECOND), strict=False))


def transform_batch(run: Run, state: State, context: Context, rows: Batch) -> Batch:
    for part in run.traits.parts_with["transform_batch"]:
        new = part.transform_batch(with_key_of(part, context), rows, state.parts[part.name])
        with must_return(part, "transform_batch", "batch.replace(...), with the same shapes", new):
            weight = new.y if new.weight is None else new.weight
            assert_shapes([new.x, new.y, new.valid, new.replayed, weight], [rows.x, *[rows.y] * 4])
        rows = new
    return rows


def one_pass_views(run: Run, state: State, context: Context, x: Array) -> dict[str, Array]:
    """Collect the views of `x[rows, ...]` that join the step's pass, by the name of their part."""
    views = {}
    for part in run.traits.parts_with["one_pass_view"]:
        view = part.one_pass_view(with_key_of(part, context), x, state.parts[part.name])
        if view is None:
            continue
        with must_return(part, "one_pass_view", f"None or inputs of shape {x.shape}", view):
            assert_shapes(view, x)
        if run.network.output_shapes.features is None:
            raise InputError(f"{part.name} needs a network that returns (logits, features).")
        views[part.name] = view
    return views


def loss(run: Run, state: State, forward: Forward) -> Array:
    """Sum the parts' losses into [plasticity, stability]."""
    losses = []
    for part in run.traits.parts_with["loss"]:
        terms = part.loss(_for_part(part, forward), state.parts[part.name])
        with must_return(part, "loss", "Terms(plasticity, stability), each one number", terms):
            assert_shapes(terms, Terms())
        losses.append([terms.plasticity, terms.stability])
    return jnp.array(losses or [[0.0, 0.0]]).sum(0)


def gradients(run: Run, state: State, terms: Terms) -> Tree:
    for part in run.traits.parts_with["gradients"]:
        new = part.gradients(terms, state.parts[part.name])
        with must_return(part, "gradients", "Terms of two trees like those that it is given", new):
            chex.assert_trees_all_equal_structs(new, terms)
        terms = new
    return optax.tree.add(terms.plasticity, terms.stability)


def log(run: Run, state: State, forward: Forward) -> dict[str, Array]:
    scalars: dict[str, Array] = {}
    for part in run.traits.parts_with["log"]:
        logged = part.log(_for_part(part, forward), state.parts[part.name])
        with must_return(part, "log", "a dict in which each value is one number", logged):
            assert_shapes(list(logged.values()), [0] * len(logged))
        scalars |= {f"{part.name}.{key}": jnp.float32(value) for key, value in logged.items()}
    return scalars


def transform_gradient(
    run: Run, state: State, gradient: Tree, forward: Forward
) -> tuple[Tree, State]:
    own = dict(state.parts)
    for part in run.traits.parts_with["transform_gradient"]:
        new = part.transform_gradient(gradient, _for_part(part, forward), own[part.name])
        with must_return(part, "transform_gradient", "a gradient of the same shapes, and own", new):
            gradient, own[part.name] = new
            assert_shapes(gradient, forward.params)
    return gradient, state.replace(parts=own)


def after_step(run: Run, state: State, forward: Forward, gradient: Tree) -> State:
    """Let each part update its state, and the student. The moving average has not yet moved."""
    for part in run.traits.parts_with["after_step"]:
        for model, key in state_keys(run, part).items():
            features = forward.features if model == "student" else _ema_features(state, forward)
            update = Update(_for_part(part, forward), state.student, gradient, features)
            own = part.after_step(update, state.parts[key])
            if isinstance(own, WithStudent):
                state = _with_student(run, state, part, own, forward.context.student)
                own = own.own
            state = state.replace(parts=state.parts | {key: own})
    return state


def _with_student(run: Run, state: State, part: Part, new: WithStudent, before: Weights) -> State:
    """Take over what `after_step` returned. `before` is the student as the step found it."""
    if needs_of(part).state_per_model:
        raise InputError(
            f"{type(part).__name__}.after_step runs once for each evaluated model, by "
            "Needs(state_per_model=True), so it cannot return WithStudent. Use a second part."
        )
    check_student(part, "after_step", new.student, state.student)
    # A student that was built from the pass's own weights must not undo the pass's statistics.
    student = new.student.replace(
        statistics=jax.tree.map(
            lambda given, old, moved: moved if given is old else given,
            new.student.statistics,
            before.statistics,
            state.student.statistics,
        )
    )
    if new.reset is None:
        return state.replace(student=student)
    wanted = "a reset like the params, with a boolean mask of each one's shape or a single bool"
    with must_return(part, "after_step", wanted, new.reset):
        chex.assert_trees_all_equal_structs(new.reset, student.params)
        chex.assert_type(jax.tree.leaves(new.reset), bool)
        like = jax.tree.map(lambda mask, a: a if jnp.ndim(mask) else 0, new.reset, student.params)
        assert_shapes(new.reset, like)
    moments = optimizer.reset_entries(run.optimizer, state.optimizer, student.params, new.reset)
    return state.replace(student=student, optimizer=moments)


def _ema_features(state: State, forward: Forward) -> Array | None:
    assert state.ema is not None and forward.features is not None
    if forward.context.teacher is state.ema and forward.teacher_features is not None:
        # The step has computed them, except on the first mini-batch.
        return jnp.where(forward.known.any(), forward.teacher_features, forward.features)
    return forward.context.predict(state.ema, forward.x).features


def with_key_of(part: Part, context: Context) -> Context:
    return context.replace(key=key_of(part, context.key))


def _for_part(part: Part, forward: Forward) -> Forward:
    """Select this part's parameters, notes and key."""
    context = with_key_of(part, forward.context)
    return forward.replace(
        own_params=forward.params.get(PARTS, {}).get(part.name),
        note=(forward.note or {}).get(part.name),
        key=context.key,
        context=context,
    )


@contextlib.contextmanager
def must_return(part: Part, hook: str, wanted: str, value: Any) -> Iterator[None]:
    """Turn a failed check of a hook's `value` into an error that names the hook."""
    try:
        yield
    except (AssertionError, AttributeError, TypeError, ValueError) as error:
        shapes = jax.tree.map(lambda a: list(a.shape) if hasattr(a, "shape") else a, value)
        gave = "an array" if hasattr(value, "shape") else repr(shapes)[:200]
        message = f"{type(part).__name__}.{hook} must return {wanted}, and gave {gave}."
        raise InputError(message) from error


def assert_shapes(value: Tree, like: Tree) -> None:
    """Assert one structure and equal shapes, where a Python number counts as a scalar."""
    chex.assert_trees_all_equal_shapes(*jax.tree.map(jax.typeof, (value, like)))


def check_student(part: Part, hook: str, value: Any, student: Weights) -> None:
    wanted = "Weights in WithStudent, from student.replace(...), with the same shapes and types"
    with must_return(part, hook, wanted, value):
        chex.assert_trees_all_equal_shapes_and_dtypes(*jax.tree.map(jax.typeof, (value, student)))
