"""All of a run but its steps: its first state, a task's two ends, and the weights to evaluate."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxcl.core import optimizer
from jaxcl.core.state import PARTS, Batch, State, Weights, overlaid
from jaxcl.engine import hook_checks, hooks, replay
from jaxcl.engine.rng import Purpose, key_for, key_of
from jaxcl.engine.spec import Run, in_its_code_version
from jaxcl.methods.arguments import Context, Setup, WithStudent
from jaxcl.methods.base import Part
from jaxcl.methods.traits import needs_of, parts_with
from jaxcl.models.network import Network
from jaxcl.utils.pytree import Tree


def first_weights(network: Network, seed: Array | int, given: Weights) -> Weights:
    """`given` has those that are not drawn at random."""
    return overlaid(network.init(key_for(seed, Purpose.WEIGHTS)), given)


@in_its_code_version
def init(run: Run, student: Weights, example: Array) -> State:
    """The state before the first step. `example` is one input, as it is stored."""
    method, classes, zero = run.method, run.network.classes, jnp.zeros((), jnp.int32)

    def setup(part: Part, turn: int) -> Setup:
        features = run.network.output_shapes.features
        key = jax.random.split(key_of(part, key_for(run.seed, Purpose.SETUP, None)))[turn]
        return Setup(student, classes, None if features is None else features.shape[1], key)

    if trained := {p.name: p.params(setup(p, 0)) for p in parts_with(method, "params")}:
        student = student.replace(params=student.params | {PARTS: trained})
    own: dict[str, Tree] = {part.name: None for part in method.parts}
    for part in parts_with(method, "init"):
        own |= dict.fromkeys(hooks.state_keys(run, part).values(), part.init(setup(part, 1)))
    state = State(
        student=student,
        optimizer=optimizer.build(run.optimizer).init(student.params),
        snapshot=None,
        ema=student if "ema" in run.models else None,
        memory=replay.empty_memory(run, example),
        parts=own,
        seen=jnp.zeros(classes, bool),
        known=jnp.zeros(classes, bool),
        step=zero,
        task=zero if run.counts_tasks else None,
    )
    # Donation needs each leaf to have a buffer of its own. A Python number would be weakly typed.
    return jax.tree.map(lambda a: jnp.array(a, jnp.result_type(a)), method.teacher.init(state))


@in_its_code_version
def start_task(run: Run, state: State, counts: Array) -> State:
    """Before a task's first step. `counts[classes]` are the rows that it will train on."""
    for part in parts_with(run.method, "start_task"):
        context = hooks.context(run, state, Purpose.HOOKS)
        context = context.replace(key=key_of(part, context.key))
        state = _at_boundary(run, state, part, part.start_task, context, counts)
    return state


@in_its_code_version
def end_task(run: Run, state: State, rows: Batch) -> State:
    """A boundary, with the training rows of the task that ends. An online stream has none."""
    # Those that run the network on the task see the student as the others have left it.
    for part in sorted(parts_with(run.method, "end_task"), key=lambda p: needs_of(p).inputs):
        given = hooks.context(run, state, Purpose.HOOKS), rows
        given = given if needs_of(part).inputs else hooks.without_inputs(*given)
        state = _at_boundary(run, state, part, part.end_task, *given)
    state = run.method.teacher.end_task(state)
    state = state if run.stores_each_step else replay.store(run, state, rows)
    cleared = optimizer.build(run.optimizer).init(state.student.params)
    if run.optimizer.reset == "once":
        cleared = optax.tree.where(state.task == 0, cleared, state.optimizer)
    return state.replace(
        optimizer=cleared if run.optimizer.reset else state.optimizer,
        task=None if state.task is None else state.task + 1,
    )


@in_its_code_version
def evaluated(
    run: Run, state: State, task_ended: bool, models: Sequence[str] = ()
) -> list[Weights]:
    """The weights to score and to serve, for each of `models` or else of `run.models`."""
    task_ended = task_ended and run.traits.needs_boundaries  # No other method is told of them.

    def one_model(model: str) -> Weights:
        weights = getattr(state, model)
        for part in parts_with(run.method, "eval_weights"):
            context = hooks.context(run, state, Purpose.HOOKS)
            own = state.parts[hooks.state_keys(run, part).get(model, part.name)]
            result = part.eval_weights(
                context.replace(model=model, task_ended=task_ended), weights, own
            )
            weights = hook_checks.weights(part, "eval_weights", result, weights)
        return weights

    return list(map(one_model, models or run.models))


def _at_boundary(
    run: Run, state: State, part: Part, hook: Callable[..., Tree], context: Context, task: Tree
) -> State:
    for model, key in hooks.state_keys(run, part).items():
        own = hook(
            context.replace(student=getattr(state, model), model=model), task, state.parts[key]
        )
        if isinstance(own, WithStudent):
            weights = hook_checks.weights(part, "WithStudent", own.student, state.student)
            own, state = own.own, state.replace(**{model: weights})
        state = state.replace(parts=state.parts | {key: own})
    return state
