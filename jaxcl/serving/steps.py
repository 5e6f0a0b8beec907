"""The engine's functions as programs for one learner, which the host calls one at a time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl import engine
from jaxcl.core.state import State, Weights
from jaxcl.engine.spec import Purpose, Run, key_for
from jaxcl.evaluation.accuracy import count_correct
from jaxcl.kernels import tuned
from jaxcl.kernels.compiler import Program
from jaxcl.utils import limits
from jaxcl.utils.pytree import Tree, all_finite, size_in_bytes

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


def check_size(run: Run, example: np.ndarray, batch_size: int) -> None:
    """Refuse what cannot fit, as far as that is known without compiling."""
    state = jax.eval_shape(engine.init, run, run.network.weight_shapes, example)
    row = 4 * example.size + size_in_bytes(run.network.output_shapes)
    size = 2 * size_in_bytes(state) + 2 * (batch_size + run.replay_rows) * row
    limits.check_memory(
        "The learner, its copy and a mini-batch",
        size,
        "Lower memory.size, stream.batch_size, model.width or classes.",
        (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"),
    )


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
