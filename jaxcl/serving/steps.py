"""The engine's functions as programs for one learner, which the host calls one at a time."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl import engine
from jaxcl.constants import Purpose, Run, key_for
from jaxcl.evaluation import count_correct
from jaxcl.kernels import tuned
from jaxcl.kernels.compiler import Program
from jaxcl.pytree import Tree, all_finite
from jaxcl.state import State, Weights

step = Program(tuned(engine.step), donate_argnums=1)
start_task = jax.jit(engine.start_task, donate_argnums=1)
end_task = Program(tuned(engine.end_task), donate_argnums=1)


@functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
def init(run: Run, example: Array, given: Weights) -> State:
    """`given` has the top-level subtrees that are not drawn at random."""
    return first_state(run, example, given)


def first_state(run: Run, example: Array, given: Weights) -> State:
    drawn = run.network.init(key_for(run.seed, Purpose.WEIGHTS))
    state = engine.init(run, drawn.overlaid(given), example)
    return state.replace(task=jnp.zeros((), jnp.int32))  # Any call may be the one with a boundary.


@jax.jit
def copy(state: State) -> State:
    return jax.tree.map(jnp.copy, state)


@functools.partial(Program, static_argnums=2)
def outcome(run: Run, state: State, within_task: bool) -> tuple[Weights, Array, Array]:
    """The weights to serve, the classes that they may predict, and whether all is finite."""
    weights = tuned(engine.served if within_task else engine.evaluated)(run, state)[-1]
    finite = all_finite((weights, state.replace(memory=None)))
    return weights, engine.active_classes(run, state), finite


@Program
@tuned
def hits(run: Run, weights: Weights, active: Array, data: Tree, index: Array, rows: Array) -> Array:
    return count_correct(run.network, run.scoring, weights, active, data, index, rows)
