"""The compiled programs. Each serves a wave of runs, whose leaves are stacked on a first axis.

Task lengths and the number of rows to evaluate are traced, so each program compiles once however
many tasks there are. Data is always an argument: a captured array would become a constant.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcl import engine
from jaxcl.core.state import Batch, Output, State, Weights
from jaxcl.engine import Info
from jaxcl.engine.spec import Run
from jaxcl.engine.training_step import teacher_output
from jaxcl.evaluation.accuracy import count_correct
from jaxcl.kernels import Program, debugging
from jaxcl.models.network import Network
from jaxcl.parallel.sharding import Layout
from jaxcl.utils.pytree import Node, Tree, all_finite

Examples = tuple[Array, Array]  # Flat inputs and their cells, in a table for each device.
AnyArray = Any  # NumPy on the host, and traced within a program.


class RowNumbers(Node):
    """The examples that each run is to be given."""

    index: AnyArray  # [runs, ...]
    valid: AnyArray  # [runs, ...] False where `index` is padding.
    live: AnyArray  # [runs] False for a run that takes no part.
    slot: AnyArray = None  # [runs, ...] As in `Batch`.
    position: AnyArray = None  # [runs, lines, 2] As `engine.step` takes it.
    table_row: AnyArray = None  # [runs, ...] Where each lies in the table of the teacher's outputs.

    def at(self, lines: AnyArray) -> Self:
        """Take these lines of tables that are `[runs, lines, ...]`."""
        return jax.tree.map(lambda a: a[:, lines] if a.ndim > 1 else a, self)


class Schedule(Node):
    """What the runs of a chunk have in common. Only the first `steps` lines are used."""

    steps: AnyArray
    last_pass: AnyArray  # [lines]
    probe_rows: AnyArray  # [lines] How much of the probe to evaluate after the step; 0 for none.
    first: AnyArray = np.int32(0)  # The line at which a call with `Trips` starts.


class Trips(NamedTuple):
    """Static trip counts, in place of those that a `Schedule` implies."""

    lines: int
    trains: bool  # Or else it only evaluates.
    probe_blocks: int


class Log(Node):
    loss: AnyArray  # [lines]
    correct: AnyArray  # [lines, models, ...] As `count_correct` gives them.
    finite: AnyArray  # Whether the student's weights are, after the last step.
    scalars: dict[str, AnyArray]  # [lines]


def init(layout: Layout, runs: Run, example: AnyArray, pretrained: Weights | None = None) -> State:
    """Make the runs' first states. `pretrained` has the weights that are not drawn at random."""
    weights = _init_weights(layout, runs.network, runs.seed, pretrained or Weights({}, {}))
    return _init_states(layout, runs, weights, example)


# A program of its own, which all methods share. It runs once a wave, and optimising its many random
# draws would take several times longer than they do.
@functools.partial(
    jax.jit, static_argnums=(0, 1), compiler_options={"xla_backend_optimization_level": 0}
)
def _init_weights(layout: Layout, network: Network, seeds: Array, given: Weights) -> Weights:
    def one_device(seeds: Array, given: Weights) -> Weights:
        return lax.map(lambda seed: engine.first_weights(network, seed, given), seeds)

    return layout.shard(one_device)(seeds, given)


@functools.partial(jax.jit, static_argnums=0)
def _init_states(layout: Layout, runs: Run, weights: Weights, example: Array) -> State:
    one_device = jax.vmap(lambda pair, x: engine.init(pair[0], pair[1], x), in_axes=(0, None))
    return layout.shard(one_device)((runs, weights), example)


@functools.partial(
    Program, static_argnames=("layout", "skip_padding", "trips"), donate_argnames="states"
)
def chunk(
    layout: Layout,
    runs: Run,
    states: State,
    data: Examples,
    rows: RowNumbers,
    probe_data: Examples,
    probe: Array,
    schedule: Schedule,
    teacher_table: Output | None = None,
    skip_padding: bool = False,
    trips: Trips | None = None,
) -> tuple[State, Log]:
    """Train on `rows[runs, lines, batch]`, and evaluate `probe` after each step.

    A run that is not live may train on with its block, and its state then means nothing.
    `teacher_table[runs, rows]` has a fixed teacher's outputs, which then are not computed. For
    `skip_padding`, see `engine.step`. With `trips`, the log has only the lines of this call.
    """
    trains = trips is None or trips.trains
    blocks = trips and trips.probe_blocks

    def one_run(
        data: Examples,
        probe_data: Examples,
        schedule: Schedule,
        needed: Array,
        state: State,
        run: Run,
        rows: RowNumbers,
        probe: Array,
        teacher_table: Output | None,
    ) -> tuple[State, Log]:
        def update(i: Array | int, state: State) -> tuple[State, Info]:
            batch = _gather(run, data, rows.index[i], rows.valid[i])
            if rows.slot is not None:
                batch = batch.replace(slot=rows.slot[i])

            def look_up(slots: Array) -> Output:
                slots = jnp.arange(run.stored_rows)[slots]  # As the memory reads any out of range.
                places = jnp.concatenate([rows.table_row[i], slots])
                return jax.tree.map(lambda a: a[places], teacher_table)

            teacher = None if teacher_table is None else look_up
            when = schedule.last_pass[i], None if rows.position is None else rows.position[i]
            return engine.step(run, state, batch, *when, skip_padding, teacher)

        def one_step(i: Array, carry: tuple[State, Info, Array]) -> tuple[State, Info, Array]:
            line = schedule.first + i
            state, info = update(line, carry[0]) if trains else (carry[0], Info(jnp.zeros(()), {}))
            hits = _probed(run, state, probe_data, probe, schedule.probe_rows[line], blocks)
            info, hits = jax.tree.map(lambda a, new: a.at[i].set(new), carry[1:], (info, hits))
            return state, info, hits

        def logged(state: State) -> dict[str, Array]:
            return update(0, state)[1].scalars

        names: dict[str, Array] = {}
        if trains and (run.log_gradients or run.traits.logs):  # Their names take a step's trace.
            names = logged(state) if debugging() else jax.eval_shape(logged, state)
        lines = trips.lines if trips else len(rows.index)
        zeros = jnp.zeros(lines, jnp.float32)
        none = run.scoring.zeros(run.network.classes, lines, len(run.models))
        start = state, Info(zeros, dict.fromkeys(names, zeros)), none
        turns = lines if trips else needed * schedule.steps
        state, info, correct = lax.fori_loop(0, turns, one_step, start)
        # What is evaluated may come from a part's state, and not show in the loss.
        finite = all_finite((state.student, state.parts if run.traits.changes_evaluated else None))
        return state, Log(info.loss, correct, finite, info.scalars)

    by_run = runs, rows, probe, teacher_table
    return layout.map(one_run, (data, probe_data), (schedule,), states, rows.live, *by_run)


@functools.partial(Program, static_argnums=0)
def teach(layout: Layout, runs: Run, states: State, data: Examples, rows: RowNumbers) -> Output:
    """Pass the teacher over `rows[runs, blocks, block]`. Blocks of padding get zeros."""

    def one_run(
        data: Examples, needed: Array, _: None, run: Run, state: State, rows: RowNumbers
    ) -> tuple[None, Output]:
        def one_block(block: tuple[Array, Array, Array]) -> Output | None:
            index, valid, slot = block
            x = _gather(run, data, index, valid).x
            if state.memory is not None:
                packed = jax.tree.map(lambda a: a[slot], state.memory.rows["x"])
                stored = run.quantization.unpack(packed)
                x = jnp.where(jnp.expand_dims(slot >= 0, range(1, x.ndim)), stored, x)
            known = state.known & needed & valid.any()
            return teacher_output(run, state.replace(known=known), x)

        return None, lax.map(one_block, (rows.index, rows.valid, rows.slot))

    return layout.map(one_run, (data,), (), None, rows.live, runs, states, rows)[1]


@functools.partial(jax.jit, static_argnums=0, donate_argnames="states")
def start_task(layout: Layout, runs: Run, states: State, counts: Array, live: Array) -> State:
    """Start the live runs' next task, which trains on `counts[runs, classes]` rows."""

    def one_run(_: Array, state: State, run: Run, counts: Array, live: Array) -> tuple[State, None]:
        started = engine.start_task(run, state, counts)
        new = started.student, started.parts
        old = state.student, state.parts
        student, parts = jax.tree.map(functools.partial(jnp.where, live), new, old)
        return state.replace(student=student, parts=parts), None

    return layout.map(one_run, (), (), states, live, runs, counts, live)[0]


@functools.partial(Program, static_argnums=0, donate_argnames="states")
def end_task(layout: Layout, runs: Run, states: State, data: Examples, rows: RowNumbers) -> State:
    """End the live runs' task, whose training rows are `rows[runs, rows]`."""

    def one_run(data: Examples, _: Array, state: State, run: Run, rows: RowNumbers) -> Tree:
        def cross(state: State) -> State:
            return engine.end_task(run, state, _gather(run, data, rows.index, rows.valid))

        return lax.cond(rows.live, cross, lambda state: state, state), None

    return layout.map(one_run, (data,), (), states, rows.live, runs, rows)[0]


def with_stored_inputs(states: State, x: AnyArray) -> State:
    """Put `x[runs, capacity, ...]` in place of the inputs in the memory of `states`.

    Where the data stays on the host, `end_task` is given row numbers for inputs, in the memory as
    in the task. The numbers that come back say which inputs `fill` is to write.
    """
    assert states.memory is not None
    return states.replace(memory=states.memory.replace(rows=states.memory.rows | {"x": x}))


@functools.partial(jax.jit, static_argnums=0, donate_argnames="stored")
def fill(layout: Layout, runs: Run, stored: Tree, data: Examples, rows: RowNumbers) -> Tree:
    """Put the inputs that `rows[runs, capacity]` names into their slots of the memory."""

    def one_run(data: Examples, _: Array, stored: Tree, rows: RowNumbers) -> tuple[Tree, None]:
        def write(new: Array, old: Array) -> Array:
            return jnp.where(jnp.expand_dims(rows.valid, range(1, old.ndim)), new, old)

        x = _gather(runs, data, rows.index, rows.valid).x
        return jax.tree.map(write, runs.quantization.pack(x), stored), None

    return layout.map(one_run, (data,), (), stored, rows.live, rows)[0]


@functools.partial(Program, static_argnums=(0, 1, 2))
def test(
    layout: Layout,
    counter: Callable[..., Array],
    network: Network,
    by_run: tuple[Tree, ...],
    data: Examples,
    rows: RowNumbers,
    count: Array,
) -> Array:
    """Count over the first `count` examples of `rows[runs, blocks, block]`, into `[runs, ...]`.

    `counter` is `count_correct` or `count_logits`, and `by_run` has its weights and the like.
    """

    def one_run(data: Examples, count: Array, needed: Array, _: None, *by_run: Tree) -> Tree:
        *arguments, index = by_run
        return None, counter(network, *arguments, data, index, needed * count)

    return layout.map(one_run, (data,), (count,), None, rows.live, *by_run, rows.index)[1]


def evaluated(layout: Layout, runs: Run, states: State, live: Array) -> list[Weights]:
    """Get the models to score at a task's end. Only a part's own take a program."""
    if runs.traits.changes_evaluated:
        return _supplied(layout, runs, states, live)
    return engine.evaluated(runs, states, task_ended=True)


@functools.partial(jax.jit, static_argnums=0)
def _supplied(layout: Layout, runs: Run, states: State, live: Array) -> list[Weights]:
    def one_run(needed: Array, _: None, run: Run, state: State) -> tuple[None, list[Weights]]:
        return None, engine.evaluated(run, state, task_ended=True)

    return layout.map(one_run, (), (), None, live, runs, states)[1]


def _probed(
    run: Run, state: State, data: Examples, probe: Array, due: Array, blocks: int | None
) -> Array:
    """Count `[models, cells]` hits among the probe's first `due` rows, which lie in `blocks`."""

    def count() -> Array:
        seen = run.active_classes(state)
        models = map(run.with_frozen, engine.evaluated(run, state, task_ended=False))
        test = functools.partial(count_correct, run.network, run.scoring)
        return jnp.stack([test(weights, seen, data, probe, due, blocks) for weights in models])

    none = functools.partial(run.scoring.zeros, run.network.classes, len(run.models))
    if blocks is not None:
        return count() if blocks else none()
    return lax.cond(due > 0, count, none) if run.traits.changes_evaluated else count()


def _gather(run: Run, data: Examples, index: Array, valid: Array) -> Batch:
    x = data[0][index]
    if x.ndim > 1:  # Or else it has the rows' numbers, as `with_stored_inputs` explains.
        x = x.reshape(len(index), *run.network.shape)
    return Batch(x, data[1][index] % run.network.classes, valid)
