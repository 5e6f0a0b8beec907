"""The device memory that a wave needs, from compiling the very programs that it will call."""

import dataclasses
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.stages import Lowered

from jaxcl.core.state import State
from jaxcl.engine.spec import Run
from jaxcl.parallel import compiled, shortcuts, teacher_tables
from jaxcl.parallel.batch_indices import BatchIndices
from jaxcl.parallel.compiled import Rows, Schedule
from jaxcl.parallel.device_data import LONGEST_CHUNK, DeviceData, Which
from jaxcl.parallel.sharding import Layout
from jaxcl.prepare.experiment import Experiment
from jaxcl.utils.pytree import Tree, size_in_bytes


def peak_bytes(
    experiment: Experiment, device_data: DeviceData, method: str, run: Run, state: State
) -> int:
    """On each device, for runs like `run` with states shaped like `state`. Allocates nothing."""
    plan = _Plan(experiment, device_data, method, run, state)
    with ThreadPoolExecutor(1) as compiler:  # It works on one program while the next is traced.
        compiled = [compiler.submit(program.compile) for program in plan.lowered()]
    reports = [each.result().memory_analysis() for each in compiled]
    scratch = max(
        r.temp_size_in_bytes + r.output_size_in_bytes - r.alias_size_in_bytes if r else 0
        for r in reports
    )
    resident = device_data.layout.per_device * size_in_bytes((state, plan.rows))
    resident += size_in_bytes(run.network.frozen_shapes)
    return resident + size_in_bytes(plan.tables) // len(device_data.layout.devices) + scratch


class _Plan:
    """A wave's calls, with shapes for arguments. Lowering them lists the `tables` they need."""

    def __init__(
        self, experiment: Experiment, device_data: DeviceData, method: str, run: Run, state: State
    ):
        self._device_data, self._run, self._example = device_data, run, experiment.example.ravel()
        self._shapes = shapes = _Shapes(device_data.layout)
        self._shortcuts = shortcuts.choose(run, experiment.stream, device_data.layout)
        self._indices = BatchIndices(experiment, method, 0, self._shortcuts.tabulate_teacher)
        self._runs, self._states = shapes.stacked(run), shapes.stacked(state)
        self._runs = self._runs.replace(frozen=shapes.shared(run.network.frozen_shapes))
        self._steps = np.zeros(
            device_data.lines(experiment.stream.batch_size, LONGEST_CHUNK), np.int32
        )
        self.rows = self._indices.batches(self._steps)
        self._window = self._table("train", self.rows.index)
        self.tables = [self._window] * (2 if device_data.streamed else 1)

    def lowered(self) -> Iterator[Lowered]:
        yield from self._training()
        yield self._testing()
        if not self._run.online:
            yield from self._boundary()

    def _training(self) -> Iterator[Lowered]:
        device_data, shapes, steps, outputs_kept = (
            self._device_data,
            self._shapes,
            self._steps,
            None,
        )
        wave = device_data.layout, self._runs, self._states
        if self._shortcuts.tabulate_teacher:
            piece = teacher_tables.pieces(device_data, whole := self._indices.tabulated(0))[0]
            data, outputs = self._table("train", piece.index), self._run.network.output_shapes
            yield compiled.teach.lower(*wave, data, shapes.stacked(piece))
            one_row = jax.tree.map(lambda a: np.zeros(a.shape[1], a.dtype), outputs)
            outputs_kept = _abstract(
                one_row, (device_data.layout.width, whole.index.size), device_data.layout.sharding()
            )
            self.tables += [outputs_kept, data] if device_data.streamed else [outputs_kept]
        held = self._table(device_data.cells.probe_split, probe := self._indices.probe())
        self.tables += [held] if device_data.streamed else []
        schedule = shapes.shared(Schedule(np.int32(0), steps > 0, steps))
        training = self._window, shapes.stacked(self.rows), held, shapes.stacked(probe), schedule
        yield compiled.chunk.lower(
            *wave, *training, outputs_kept, skip_padding=self._shortcuts.skip_padding
        )

    def _testing(self) -> Lowered:
        layout, shapes, (rows, _) = self._device_data.layout, self._shapes, self._indices.test(0)
        blocks, block = rows.index.shape
        rows = rows.replace(index=rows.index[: self._device_data.lines(block, blocks)])
        self.tables.append(test := self._table("test", rows.index))
        evaluated = functools.partial(compiled.evaluated, layout)
        model = jax.eval_shape(evaluated, self._runs, self._states, shapes.stacked(np.True_))[0]
        by_run = (
            self._runs.scoring,
            self._runs.with_frozen(_abstract(model, (), layout.sharding())),
            self._states.seen,
        )
        testing = test, shapes.stacked(rows), shapes.shared(np.int32(0))
        return compiled.test.lower(layout, self._run.network, *by_run, *testing)

    def _boundary(self) -> Iterator[Lowered]:
        device_data, shapes, run, states = self._device_data, self._shapes, self._run, self._states
        offered = (
            shapes.table(len(device_data.cells.train), np.int32(0))
            if device_data.streamed
            else self._window
        )
        if device_data.streamed and states.memory is not None and not run.stores_each_step:
            slots = np.zeros(run.memory_size, np.int32)
            filling = self._table("train", slots), shapes.stacked(Rows(slots, slots > 0, np.True_))
            self.tables += [offered, filling[0]]
            yield compiled.fill.lower(
                device_data.layout, self._runs, states.memory.rows["x"], *filling
            )
            states = compiled.with_stored_inputs(states, shapes.stacked(slots))
        task = shapes.stacked(self._indices.task_rows(0))
        yield compiled.end_task.lower(device_data.layout, self._runs, states, offered, task)

    def _table(self, which: Which, index: np.ndarray) -> Tree:
        return self._shapes.table(self._device_data.table_rows(which, index.shape), self._example)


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
