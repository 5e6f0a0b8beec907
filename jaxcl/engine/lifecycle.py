"""All of a run but its steps: its first state, a task's two ends, and the weights to evaluate."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxcl.core import optimizer
from jaxcl.core.state import HEAD, PARTS, Batch, State, Weights, overlaid
from jaxcl.engine import hooks, replay
from jaxcl.engine.spec import KeyPurpose, Run, in_its_scope, key_for, key_of
from jaxcl.errors import InputError
from jaxcl.methods.arguments import Context, Setup, WithStudent
from jaxcl.methods.base import Part, needs_of
from jaxcl.models.network import Network
from jaxcl.utils.pytree import Tree


def first_weights(network: Network, seed: Array | int, given: Weights) -> Weights:
    """Draw at random the weights that are not `given`."""
    return overlaid(network.init(key_for(seed, KeyPurpose.WEIGHTS)), given)


@in_its_scope
def init(run: Run, student: Weights, example: Array) -> State:
    """Build the state before the first step. `example` is one input, as it is stored."""
    classes = run.network.classes
    zero = jnp.zeros((), jnp.int32)

    def setup(part: Part, turn: int) -> Setup:
        features = run.network.output_shapes.features
        key = jax.random.split(key_of(part, key_for(run.seed, KeyPurpose.SETUP, None)))[turn]
        return Setup(student, classes, None if features is None else features.shape[1], key)

    trained = {part.name: part.params(setup(part, 0)) for part in run.traits.parts_with["params"]}
    if trained:
        student = student.replace(params=student.params | {PARTS: trained})
    own: dict[str, Tree] = {part.name: None for part in run.method.parts}
    for part in run.traits.parts_with["init"]:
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
    return jax.tree.map(lambda a: jnp.array(a, jnp.result_type(a)), run.method.teacher.init(state))


@in_its_scope
def start_task(run: Run, state: State, counts: Array) -> State:
    """Prepare for a task that will train on `counts[classes]` rows."""
    for part in run.traits.parts_with["start_task"]:
        context = hooks.with_key_of(part, hooks.context(run, state, KeyPurpose.HOOKS))
        state = _at_boundary(run, state, part, "start_task", context, counts)
    return state


@in_its_scope
def end_task(run: Run, state: State, rows: Batch) -> State:
    """Cross a boundary, given the training rows of the task that ends. Online there is none."""
    # Parts that run the network on the task see the student as the others have left it.
    for part in sorted(run.traits.parts_with["end_task"], key=lambda part: needs_of(part).inputs):
        given = hooks.context(run, state, KeyPurpose.HOOKS), rows
        if not needs_of(part).inputs:
            given = hooks.without_inputs(*given)
        state = _at_boundary(run, state, part, "end_task", *given)
    state = run.method.teacher.end_task(state)
    if not run.stores_each_step:
        state = replay.store(run, state, rows)
    cleared = optimizer.build(run.optimizer).init(state.student.params)
    if run.optimizer.reset == "once":
        cleared = optax.tree.where(state.task == 0, cleared, state.optimizer)
    return state.replace(
        optimizer=cleared if run.optimizer.reset else state.optimizer,
        task=None if state.task is None else state.task + 1,
    )


@in_its_scope
def evaluated(
    run: Run, state: State, task_ended: bool, models: Sequence[str] = ()
) -> list[Weights]:
    """Return the weights to score and to serve, for each of `models` or else of `run.models`."""
    task_ended = task_ended and run.traits.needs_boundaries  # No other method is told of them.
    wanted = "Weights with the shapes of those that it is given"

    def one_model(model: str) -> Weights:
        weights = stored = getattr(state, model)
        for part in run.traits.parts_with["eval_weights"]:
            context = hooks.context(run, state, KeyPurpose.HOOKS)
            context = context.replace(model=model, task_ended=task_ended)
            own = state.parts[hooks.state_keys(run, part).get(model, part.name)]
            weights = part.eval_weights(context, weights, own)
            with hooks.must_return(part, "eval_weights", wanted, weights):
                layers = {name: layer for name, layer in weights.params.items() if name != HEAD}
                hooks.assert_shapes(weights.replace(params=layers), stored)
        return weights

    return [one_model(model) for model in models or run.models]


def _at_boundary(
    run: Run, state: State, part: Part, hook: str, context: Context, task: Tree
) -> State:
    for model, key in hooks.state_keys(run, part).items():
        its_context = context.replace(student=getattr(state, model), model=model)
        own = getattr(part, hook)(its_context, task, state.parts[key])
        if isinstance(own, WithStudent):
            hooks.check_student(part, hook, own.student, state.student)
            if own.reset is not None:
                raise InputError(
                    f"{type(part).__name__}.{hook} gave a reset, which only after_step may. "
                    "Between tasks, optimizer.reset clears the optimiser's state."
                )
            state = state.replace(**{model: own.student})
            own = own.own
        state = state.replace(parts=state.parts | {key: own})
    return state
