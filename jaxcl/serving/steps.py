"""The engine's functions as programs for one learner, which the host calls one at a time."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl import engine
from jaxcl.core.state import State, Weights
from jaxcl.engine.spec import Run
from jaxcl.evaluation.accuracy import count_correct, masked
from jaxcl.kernels import tuned
from jaxcl.kernels.compiler import Program
from jaxcl.models.network import Network
from jaxcl.serving.standalone import first_state
from jaxcl.utils.pytree import Tree, all_finite

step = Program(tuned(engine.step), donate_argnums=1)
start_task = jax.jit(engine.start_task, donate_argnums=1)
end_task = Program(tuned(engine.end_task), donate_argnums=1)
init = jax.jit(first_state, compiler_options={"xla_backend_optimization_level": 0})


@jax.jit
def copy(state: State) -> State:
    return jax.tree.map(jnp.copy, state)


@functools.partial(Program, static_argnums=2)
def outcome(run: Run, state: State, within_task: bool) -> tuple[Weights, Array, Array]:
    """The weights to serve, the classes that they may predict, and whether all is finite."""
    weights = tuned(functools.partial(engine.evaluated, task_ended=not within_task))(run, state)[-1]
    finite = all_finite((weights, state.replace(memory=None)))
    return weights, run.active_classes(state), finite


@functools.partial(Program, static_argnums=0)
def logits(network: Network, weights: Weights, active: Array, x: Array) -> Array:
    """Of inputs as the trained layers take them."""
    return masked(tuned(network.predict)(weights, x), active)


@Program
@tuned
def hits(run: Run, weights: Weights, active: Array, data: Tree, index: Array, rows: Array) -> Array:
    return count_correct(
        run.network, run.scoring, run.with_frozen(weights), active, data, index, rows
    )
