"""The device memory that a wave needs, from compiling the very programs that it will call."""

import dataclasses
import functools

import jax
import numpy as np

from jaxcl import programs
from jaxcl.constants import Run
from jaxcl.cursor import Cursor
from jaxcl.experiment import Experiment
from jaxcl.feed import LONGEST_CHUNK, Feed, Which
from jaxcl.programs import Rows, Schedule
from jaxcl.pytree import Tree, size_in_bytes
from jaxcl.run_axis import Layout
from jaxcl.state import State


def peak_bytes(experiment: Experiment, feed: Feed, method: str, run: Run, state: State) -> int:
    """On each device, for runs like `run` with states shaped like `state`. Allocates nothing."""
    layout, shapes, cursor = feed.layout, _Shapes(feed.layout), Cursor(experiment, method, 0)
    steps = np.zeros(feed.lines(experiment.stream.batch_size, LONGEST_CHUNK), np.int32)
    rows, probe, (tested, _) = cursor.batches(steps), cursor.probe(), cursor.test(0)
    blocks, block = tested.index.shape
    tested = tested.replace(index=tested.index[: feed.lines(block, blocks)])

    def table(which: Which, index: np.ndarray) -> Tree:
        return shapes.table(feed.table_rows(which, index.shape), experiment.example)

    window, held = table("train", rows.index), table(feed.cells.probe_split, probe)
    test = table("test", tested.index)
    runs, states = shapes.stacked(run), shapes.stacked(state)
    schedule = shapes.shared(Schedule(np.int32(0), steps > 0, steps))
    training = window, shapes.stacked(rows), held, shapes.stacked(probe), schedule
    live = shapes.stacked(np.True_)
    model = jax.eval_shape(functools.partial(programs.evaluated, layout), runs, states, live)[0]
    testing = (
        _abstract(model, (), layout.sharding()),
        states.seen,
        test,
        shapes.stacked(tested),
        schedule.steps,
    )
    lowered = [
        programs.chunk.lower(layout, runs, states, *training),
        programs.test.lower(layout, run.network, runs.scoring, *testing),
    ]
    tables = [window, window, held, test] if feed.streamed else [window, test]
    if not run.online:
        offered = shapes.table(len(feed.cells.train), np.int32(0)) if feed.streamed else window
        if feed.streamed and states.memory is not None and not run.stores_each_step:
            slots = np.zeros(run.memory_size, np.int32)
            filling = table("train", slots), shapes.stacked(Rows(slots, slots > 0, np.True_))
            tables += [offered, filling[0]]
            lowered.append(
                programs.fill.lower(layout, run.packing, states.memory.rows["x"], *filling)
            )
            states = programs.holding(states, shapes.stacked(slots))
        task = shapes.stacked(cursor.task_rows(0))
        lowered.append(programs.end_task.lower(layout, runs, states, offered, task))
    reports = [program.compile().memory_analysis() for program in lowered]
    scratch = max(
        r.temp_size_in_bytes + r.output_size_in_bytes - r.alias_size_in_bytes if r else 0
        for r in reports
    )
    resident = layout.per_device * size_in_bytes((state, rows))
    return resident + size_in_bytes(tables) // len(layout.devices) + scratch


@dataclasses.dataclass(frozen=True)
class _Shapes:
    """What `Layout.stack`, `replicate` and `deal` would give, without the arrays."""

    layout: Layout

    def stacked(self, one: Tree) -> Tree:
        return _abstract(one, (self.layout.width,), self.layout.sharding())

    def shared(self, tree: Tree) -> Tree:
        return _abstract(tree, (), self.layout.sharding(by_run=False))

    def table(self, rows: int, x: Tree) -> Tree:
        length = len(self.layout.devices) * rows
        return _abstract((x, np.int32(0)), (length,), self.layout.sharding())


def _abstract(tree: Tree, rows: tuple[int, ...], sharding: jax.sharding.Sharding) -> Tree:
    def leaf(value: Tree) -> jax.ShapeDtypeStruct:
        shape = *rows, *np.shape(value)
        return jax.ShapeDtypeStruct(shape, jax.dtypes.result_type(value), sharding=sharding)

    return jax.tree.map(leaf, tree)
