"""The device memory that a wave needs, from compiling the very programs that it will call."""

import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.stages import Lowered

from jaxcl.evaluation.accuracy import count_correct
from jaxcl.parallel import compiled, shortcuts
from jaxcl.parallel.compiled import RowNumbers, Schedule
from jaxcl.parallel.feeding import BatchIndices, DeviceData, SplitName
from jaxcl.parallel.static_calls import StaticCalls
from jaxcl.prepare.experiment import ResolvedRun
from jaxcl.utils import branching
from jaxcl.utils.pytree import Tree, size_in_bytes


def peak_bytes(run: ResolvedRun, device_data: DeviceData) -> int:
    """Estimate the bytes that a wave of such runs takes on each device. It allocates nothing."""
    wave = _AbstractWave(run, device_data)
    with ThreadPoolExecutor(1) as compiler:  # It works on one program while the next is traced.
        programs = [compiler.submit(program.compile) for program in wave.lower()]
    scratch = 0
    for report in filter(None, [program.result().memory_analysis() for program in programs]):
        outputs = report.output_size_in_bytes - report.alias_size_in_bytes
        scratch = max(scratch, report.temp_size_in_bytes + outputs)
    sharded = size_in_bytes(wave.resident) // len(device_data.layout.devices)
    return sharded + size_in_bytes(run.spec.network.frozen_shapes) + scratch


class _AbstractWave:
    """A wave's calls, with shapes for arguments. Lowering them lists what stays `resident`."""

    def __init__(self, run: ResolvedRun, device_data: DeviceData):
        self._experiment = run.experiment
        self._feed = device_data
        self._layout = device_data.layout
        self._shortcuts = shortcuts.choose(run.experiment, self._layout.vectorised)
        self._indices = BatchIndices(run.experiment, 0, self._shortcuts.tabulate_teacher)
        frozen = self._shared(run.spec.network.frozen_shapes)
        self._specs = self._stacked(run.spec).replace(frozen=frozen)
        self._states = self._stacked(run.experiment.state_shapes)
        self.resident: dict[str, Tree] = {"states": self._states}

    def lower(self) -> Iterator[Lowered]:
        yield from self._training()
        yield self._testing()
        if not self._specs.online:
            yield from self._boundary()

    def _training(self) -> Iterator[Lowered]:
        wave = self._layout, self._specs, self._states
        if self._shortcuts.tabulate_teacher:
            whole = self._indices.tabulated(0)
            yield compiled.teach.lower(*wave, *self._place("teacher", "train", self._piece(whole)))
            outputs = self._specs.network.output_shapes
            one_row = jax.tree.map(lambda a: np.zeros(a.shape[1], a.dtype), outputs)
            self.resident["outputs"] = self._stacked(one_row, whole.index.size)
        steps = np.zeros(self._feed.lines(self._experiment.stream.batch_size), np.int32)
        batches = self._indices.batches(steps)
        data, self.resident["rows"] = self._place("window", "train", batches)
        self._place("next window", "train", batches)
        split = self._feed.cells.probe_split
        probe_data, probe = self._place("probe", split, self._indices.probe())
        schedule = self._shared(Schedule(np.int32(0), steps > 0, steps))
        inputs = data, self.resident["rows"], probe_data, probe.index, schedule
        lower = functools.partial(
            compiled.chunk.lower, *wave, *inputs, self.resident.get("outputs")
        )
        calls = StaticCalls(probe.index.shape[1:], self._specs.network.spatial)
        for trips in calls.largest() if branching.stalls() else [None]:
            yield lower(skip_padding=self._shortcuts.skip_padding, trips=trips)

    def _testing(self) -> Lowered:
        specs = self._specs
        layout = self._layout
        evaluated = functools.partial(compiled.evaluated, layout)
        model = jax.eval_shape(evaluated, specs, self._states, self._stacked(np.True_))[0]
        weights = specs.with_frozen(self._abstract(model, ()))
        inputs = self._place("test", "test", self._piece(self._indices.test()))
        by_run = specs.scoring, weights, self._states.seen
        count = self._shared(np.int32(0))
        return compiled.test.lower(layout, count_correct, specs.network, by_run, *inputs, count)

    def _boundary(self) -> Iterator[Lowered]:
        states = self._states
        if self._feed.streamed:
            data = self._table(len(self._feed.cells.train), np.int32(0))
        else:
            data = self.resident["train"]
        if self._feed.streamed and states.memory is not None and not self._specs.stores_each_step:
            self.resident["numbers"] = data
            slots = np.zeros(self._specs.memory_size, np.int32)
            inputs = self._place("admitted", "train", RowNumbers(slots, slots > 0, np.True_))
            yield compiled.fill.lower(self._layout, self._specs, states.memory.rows["x"], *inputs)
            states = compiled.with_stored_inputs(states, self._stacked(slots))
        task = self._stacked(self._indices.task_rows(0))
        yield compiled.end_task.lower(self._layout, self._specs, states, data, task)

    def _piece(self, rows: RowNumbers) -> RowNumbers:
        """Cut one run's `rows[blocks, block]` as `DeviceData.pieces` does."""
        blocks, block = rows.index.shape
        lines = self._feed.lines(block, blocks)
        return jax.tree.map(lambda a: a[:lines] if a.ndim else a, rows)

    def _place(self, use: str, split: SplitName, rows: RowNumbers) -> tuple[Tree, RowNumbers]:
        """Mimic `DeviceData.place`. Streamed data has a table for each use, and else by split."""
        length = self._feed.table_rows(split, rows.index.shape)
        table = self._table(length, self._experiment.example.ravel())
        self.resident[use if self._feed.streamed else split] = table
        return table, self._stacked(rows)

    def _table(self, length: int, x: Tree) -> Tree:
        return self._abstract((x, np.int32(0)), (len(self._layout.devices) * length,))

    def _stacked(self, one: Tree, *axes: int) -> Tree:
        return self._abstract(one, (self._layout.width, *axes))

    def _shared(self, tree: Tree) -> Tree:
        return self._abstract(tree, (), by_run=False)

    def _abstract(self, tree: Tree, axes: tuple[int, ...], by_run: bool = True) -> Tree:
        def leaf(value: Tree) -> jax.ShapeDtypeStruct:
            shape = *axes, *np.shape(value)
            sharding = self._layout.sharding(by_run)
            return jax.ShapeDtypeStruct(shape, jax.dtypes.result_type(value), sharding=sharding)

        return jax.tree.map(leaf, tree)
