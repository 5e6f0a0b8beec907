"""Which runs share a program, and how many of them train at once."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
import psutil
from rich.filesize import decimal

from jaxcl import programs
from jaxcl.cursor import Cursor
from jaxcl.engine import Run
from jaxcl.errors import InputError
from jaxcl.experiment import Experiment
from jaxcl.pytree import Tree, size_in_bytes
from jaxcl.run_axis import Layout
from jaxcl.state import State
from jaxcl.sweep import Sweep
from jaxcl.trace import Record, RunId

_MOST_PER_DEVICE = 128  # The host builds tables for each run, before each chunk.
_USABLE = 0.8  # Of a device's memory. The analysis knows nothing of fragmentation or the runtime.

# On a CPU a larger wave is no faster a run, and only spreads the cost of a checkpoint. vmap pays
# for small dense networks alone, and only if there are enough runs to repay its longer compilation.
_CPU_WAVE_BYTES = 32 * 2**20
_CPU_VMAP_BYTES = 2**20
_CPU_BLOCK = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """Runs of one method that differ only in their leaves: the seed and the float settings."""

    sweep: Sweep
    runs: Sequence[RunId]

    @property
    def method(self) -> str:
        return self.runs[0].method

    @property
    def experiment(self) -> Experiment:
        return self.sweep.experiment(self.runs[0])

    @property
    def shared_changes(self) -> dict[str, Any]:
        """What sets the group apart from the config."""
        others = [run.changes for run in self.runs]
        return {p: v for p, v in others[0].items() if all(o.get(p, ...) == v for o in others)}

    @functools.cached_property
    def state_shapes(self) -> State:
        return self.experiment.state_shapes(self.run(self.runs[0]))

    def run(self, run: RunId) -> Run:
        return self.sweep.experiment(run).run(run.method, run.seed)


def groups(sweep: Sweep, runs: Iterable[RunId]) -> list[Group]:
    @functools.cache
    def structure(run: RunId) -> Hashable:
        experiment = sweep.experiment(run)
        config, tree = experiment.config, jax.tree.structure(experiment.run(run.method, 0))
        return run.method, tree, config.data, config.stream, config.evaluation

    alike: dict[Hashable, list[RunId]] = {}
    for run in runs:
        alike.setdefault(structure(run._replace(seed=0)), []).append(run)
    return [Group(sweep, members) for members in alike.values()]


def waves(records: Iterable[Record], width: int) -> list[list[Record]]:
    """Runs that stand at the same step, `width` at a time. Those furthest along come first."""
    by_step: dict[int, list[Record]] = {}
    for record in records:
        by_step.setdefault(len(record.loss), []).append(record)
    lists = [by_step[step] for step in sorted(by_step, reverse=True)]
    return [own[i : i + width] for own in lists for i in range(0, len(own), width)]


def device_bytes(gigabytes: float | None) -> float:
    """What a wave may take of each device."""
    if gigabytes is not None:
        return gigabytes * 1e9
    devices = jax.local_devices()
    limit = (devices[0].memory_stats() or {}).get("bytes_limit")
    return _USABLE * (limit or psutil.virtual_memory().total / len(devices))


def check_fit(group: Group, budget: float) -> None:
    """Refuse what cannot fit, as far as that is known without compiling."""
    dataset = group.experiment.stream.dataset
    if (least := size_in_bytes((group.state_shapes, dataset.train, dataset.test))) > budget:
        raise _too_large(group, least, budget)


def fit(group: Group, remaining: int, budget: float) -> tuple[Layout, int]:
    """The layout of the group's waves, and the bytes that it needs on each device.

    The first try is sized from shapes. It is compiled, and shrunk if the analysis says so.
    """
    experiment, devices = group.experiment, jax.local_devices()
    state, on_cpu = size_in_bytes(group.state_shapes), devices[0].platform == "cpu"
    if experiment.network.convolutional:
        # vmap would make its convolutions grouped ones, at twice the cost per run.
        most, block = 1, 1
    elif on_cpu:
        most, block = _CPU_WAVE_BYTES // state, _CPU_BLOCK if state <= _CPU_VMAP_BYTES else 1
    else:
        most, block = _MOST_PER_DEVICE, _MOST_PER_DEVICE
    most = max(1, min(most, _MOST_PER_DEVICE, int(budget // state)))
    # Rounding depends on the layout. To resume exactly, it must not depend on how far the sweep
    # has come. Only a CPU skips padding, though, and only a CPU is exact anyway.
    runs = len(group.runs) if on_cpu else remaining
    while True:
        layout = _balanced(runs, devices, most, block, least_block=_CPU_BLOCK if on_cpu else 1)
        if (needed := _peak_bytes(group, layout)) <= budget:
            return layout, needed
        if layout.per_device == 1:
            raise _too_large(group, needed, budget)
        most = max(1, min(layout.per_device * 7 // 8, int(layout.per_device * budget / needed)))


def _balanced(runs: int, devices: Sequence[Any], most: int, block: int, least_block: int) -> Layout:
    """Equal waves of at most `most` runs a device, so that one program serves them all."""
    devices = devices[:runs]
    share = math.ceil(runs / len(devices))
    per_device = math.ceil(share / math.ceil(share / most))
    blocks = math.ceil(per_device / (block if per_device >= least_block else 1))
    block = math.ceil(per_device / blocks)
    return Layout(tuple(devices), min(blocks, most // block), block)


def _peak_bytes(group: Group, layout: Layout) -> int:
    """Compiles the very programs that the waves will call, and allocates nothing."""

    def stacked(one: Tree) -> Tree:
        return _abstract(one, (layout.width,), layout.sharding())

    def shared(tree: Tree) -> Tree:
        return _abstract(tree, (), layout.sharding(by_run=False))

    run, state = group.run(group.runs[0]), group.state_shapes
    cursor, dataset = Cursor(group.experiment, 0, 0), group.experiment.stream.dataset
    (rows, schedule), (test_rows, count) = cursor.chunk(0, 1), cursor.test()
    common = layout, stacked(run), stacked(state), shared(tuple(dataset.train))
    testing = stacked(state.student), stacked(state.seen), shared(tuple(dataset.test))
    lowered = [
        programs.chunk.lower(*common, stacked(rows), stacked(cursor.probe()), shared(schedule)),
        programs.test.lower(layout, run.network, *testing, stacked(test_rows), shared(count)),
    ]
    if not run.online:
        lowered.append(programs.end_task.lower(*common, stacked(cursor.task_rows())))
    resident = layout.per_device * size_in_bytes((state, rows))
    resident += size_in_bytes((dataset.train, dataset.test))
    try:
        reports = [program.compile().memory_analysis() for program in lowered]
    except jax.errors.JaxRuntimeError as error:
        # A TPU's compiler refuses a program that is too large, and gives no report.
        if "RESOURCE_EXHAUSTED" not in str(error) or layout.per_device == 1:
            raise
        return int(2 * device_bytes(None))
    return resident + max(
        r.temp_size_in_bytes + r.output_size_in_bytes - r.alias_size_in_bytes if r else 0
        for r in reports
    )


def _abstract(tree: Tree, rows: tuple[int, ...], sharding: jax.sharding.Sharding) -> Tree:
    def leaf(value: Tree) -> jax.ShapeDtypeStruct:
        shape = *rows, *np.shape(value)
        return jax.ShapeDtypeStruct(shape, jax.dtypes.result_type(value), sharding=sharding)

    return jax.tree.map(leaf, tree)


def _too_large(group: Group, needed: float, budget: float) -> InputError:
    return InputError(
        f"One run of {group.method} needs at least {decimal(int(needed))} of device memory, and "
        f"{decimal(int(budget))} may be used. Lower stream.batch_size, memory.size or model.width, "
        "or raise --device-memory."
    )
