"""The compiled programs. Each serves a group of runs, whose leaves are stacked on a first axis.

Task lengths and the number of rows to evaluate are traced, so each program compiles once however
many tasks there are. Data is always an argument: a captured array would become a constant.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcl import engine
from jaxcl.engine import Purpose, Run
from jaxcl.evaluation import count_correct
from jaxcl.kernels import tuned
from jaxcl.models.network import Network
from jaxcl.pytree import Node, Tree
from jaxcl.state import Batch, State, Weights

Examples = tuple[Array, Array]  # x and y
Table = Any  # Built in NumPy, and traced within a program.


class Schedule(Node):
    """What the runs of a chunk have in common. Only the first `steps` lines are used."""

    steps: int
    valid: Table  # [lines, batch]
    last_pass: Table  # [lines]
    probe_rows: Table  # [lines] How much of the probe to evaluate after the step; 0 for none.


class Log(Node):
    loss: Array  # [lines]
    correct: Array  # [lines, models, classes]
    finite: Array  # Whether the student's weights are, after the last step.


def stack(runs: Sequence[Run]) -> Run:
    return jax.device_put(jax.tree.map(lambda *leaves: np.array(leaves), *runs))


def init(runs: Run, example: ArrayLike) -> State:
    return _init_states(runs, _init_weights(runs.network, runs.seed), example)


def state_shapes(runs: Run, example: ArrayLike) -> State:
    weights = jax.eval_shape(functools.partial(_draw_weights, runs.network), runs.seed)
    return jax.eval_shape(_init_states, runs, weights, example)


def _draw_weights(network: Network, seeds: Array) -> Weights:
    return lax.map(lambda seed: network.init(engine.key_for(seed, Purpose.WEIGHTS)), seeds)


# A program of its own, which all methods share. It runs once, and optimising its many random draws
# would take several times longer than they do.
_init_weights = jax.jit(
    _draw_weights, static_argnums=0, compiler_options={"xla_backend_optimization_level": 0}
)
_init_states = jax.jit(jax.vmap(engine.init, in_axes=(0, 0, None)))


@functools.partial(jax.jit, donate_argnames="states")
def chunk(
    runs: Run, states: State, data: Examples, index: Array, probe: Array, schedule: Schedule
) -> tuple[State, Log]:
    """Train on the rows `index[runs, lines, batch]`, and evaluate `probe` after each step."""
    valid, last_pass, probe_rows = schedule.valid, schedule.last_pass, schedule.probe_rows

    def one_run(state: State, run: Run, index: Array, probe: Array) -> tuple[State, Log]:
        def one_step(i: Array, carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
            state, losses, correct = carry
            state, loss = engine.step(run, state, _gather(data, index[i], valid[i]), last_pass[i])
            seen = engine.active_classes(run, state)
            counts = [
                count_correct(run.network, weights, seen, data, probe, probe_rows[i])
                for weights in engine.evaluated(run, state)
            ]
            return state, losses.at[i].set(loss), correct.at[i].set(jnp.stack(counts))

        shape = len(index), len(engine.evaluated(run, state)), run.network.classes
        start = state, jnp.zeros(len(index), jnp.float32), jnp.zeros(shape, jnp.int32)
        state, losses, correct = lax.fori_loop(0, schedule.steps, one_step, start)
        finite = jnp.stack([jnp.isfinite(a).all() for a in jax.tree.leaves(state.student)]).all()
        return state, Log(losses, correct, finite)

    return _over_runs(runs.network, one_run, states, runs, index, probe)


@functools.partial(jax.jit, donate_argnames="states")
def end_task(runs: Run, states: State, data: Examples, index: Array, valid: Array) -> State:
    """The boundary after the task whose training rows are `index[runs, rows]`."""

    def one_run(state: State, run: Run, index: Array) -> tuple[State, None]:
        return engine.end_task(run, state, _gather(data, index, valid)), None

    return _over_runs(runs.network, one_run, states, runs, index)[0]


def test(runs: Run, states: State, data: Examples, index: ArrayLike, rows: int) -> np.ndarray:
    """[runs, models, classes] hits among the first `rows` test examples."""
    seen = engine.active_classes(runs, states)
    models = engine.evaluated(runs, states)
    return np.stack([_test(runs.network, w, seen, data, index, rows) for w in models], axis=1)


@functools.partial(jax.jit, static_argnames="network")
def _test(
    network: Network, weights: Weights, seen: Array, data: Examples, index: Array, rows: Array
) -> Array:
    def one_run(_: None, weights: Weights, seen: Array) -> tuple[None, Array]:
        return None, count_correct(network, weights, seen, data, index, rows)

    return _over_runs(network, one_run, None, weights, seen)[1]


def _gather(data: Examples, index: Array, valid: Array) -> Batch:
    return Batch(data[0][index], data[1][index], valid)


def _over_runs(
    network: Network, function: Callable[..., tuple[Tree, Tree]], states: Tree, *args: Tree
) -> tuple[Tree, Tree]:
    """Map `function(state, *args) -> (state, output)` over the run axis.

    Dense layers gain from vmap. Convolutions would become grouped ones, at twice the cost per run,
    so there the runs take turns.
    """
    if not network.convolutional:
        return jax.vmap(function)(states, *args)

    def one_run(states: Tree, item: tuple[Array, Tree]) -> tuple[Tree, Tree]:
        i, args = item
        state, output = function(jax.tree.map(lambda a: a[i], states), *args)
        return jax.tree.map(lambda a, new: a.at[i].set(new), states, state), output

    def all_runs(states: Tree, args: Tree) -> tuple[Tree, Tree]:
        return lax.scan(one_run, states, (jnp.arange(len(jax.tree.leaves(args)[0])), args))

    return tuned(all_runs)(states, args)
