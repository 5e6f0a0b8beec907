"""Which runs share a program, and how many of them train at once."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
from rich.filesize import decimal

from jaxcl.core.state import State
from jaxcl.data.inputs import row_bytes
from jaxcl.engine.spec import Run
from jaxcl.errors import InputError
from jaxcl.kernels import debugging
from jaxcl.parallel.device_data import DeviceData
from jaxcl.parallel.memory_estimate import peak_bytes
from jaxcl.parallel.sharding import Layout
from jaxcl.prepare.experiment import Experiment
from jaxcl.prepare.sweep import Sweep
from jaxcl.storage.trace import Record, RunId
from jaxcl.utils import compilation_cache, machine
from jaxcl.utils.pytree import size_in_bytes
from jaxcl.utils.text import in_words

_MOST_PER_DEVICE = 128  # The host builds tables for each run, before each chunk.
_USABLE = 0.8  # Of a device's memory. The analysis knows nothing of fragmentation or the runtime.

# On a CPU a larger wave is no faster a run, and only spreads the cost of a checkpoint. vmap pays
# for small dense networks alone, and only if there are enough runs to repay its longer compilation.
_CPU_WAVE_BYTES = 32 * 2**20
_CPU_VMAP_BYTES = 2**20
_CPU_BLOCK = 8

_CPU_DATA_BYTES = 10**9  # There the device's copy of the data would only double the host's.
_PIECE_BYTES = 2**27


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
    def data_bytes(self) -> int:
        return self.experiment.stream.dataset.input_bytes

    @functools.cached_property
    def label(self) -> str:
        """The method, and what sets the group apart from the config."""
        others = [run.changes for run in self.runs]
        shared = {p: v for p, v in others[0].items() if all(o.get(p, ...) == v for o in others)}
        return f"{self.method} {in_words(shared)}".strip()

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
        return run.method, tree, config.data, config.stream, config.model, config.evaluation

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
    return [alike[i : i + width] for alike in lists for i in range(0, len(alike), width)]


def device_bytes(gigabytes: float | None) -> float:
    """What a wave may take of each device, or of a CPU's devices together."""
    if gigabytes is not None:
        return gigabytes * 1e9
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return _USABLE * (limit or machine.memory_bytes())


def check_fit(group: Group, budget: float) -> None:
    """Refuse what cannot fit, as far as that is known without compiling."""
    data = group.data_bytes if _piece_bytes(group, budget) is None else _probe_bytes(group)
    if (
        least := size_in_bytes((group.state_shapes, group.experiment.network.frozen_shapes)) + data
    ) > budget:
        raise _too_large(group, least, budget)


def most_runs(group: Group) -> int:
    """In a wave, on each device, unless its memory or the user says otherwise."""
    if group.experiment.network.spatial:  # See `vectorising`.
        return 1
    if jax.default_backend() != "cpu":
        return _MOST_PER_DEVICE
    return max(1, min(_MOST_PER_DEVICE, _CPU_WAVE_BYTES // size_in_bytes(group.state_shapes)))


def fit(
    group: Group,
    remaining: int,
    budget: float,
    devices: Sequence[Any] = (),
    vectorised: int | None = None,
) -> tuple[DeviceData, int]:
    """How the group's waves are laid out and fed, and the bytes of the budget that they need.

    They take some of `devices`, or of all, with up to `vectorised` runs on each if that is given.
    """
    compilation_cache.make_room()
    devices, piece = devices or jax.local_devices(), _piece_bytes(group, budget)
    if devices[0].platform != "cpu":
        count, runs, sharing = len(devices), remaining, False
    else:
        # Rounding depends on the layout. To resume exactly, it must not depend on how far the sweep
        # has come. Only a CPU skips padding, though, and only a CPU is exact anyway.
        runs, sharing = len(group.runs), True
        copies = _data_room(group, budget) // (group.data_bytes if piece is None else 3 * piece)
        count = max(1, min(len(devices), runs, int(copies)))
    while True:
        shares = count if sharing else 1
        device_data, needed = _fitted(
            group, runs, devices[:count], piece, budget / shares, vectorised
        )
        if needed * shares <= budget:
            return device_data, needed * shares
        if shares == 1:
            raise _too_large(group, needed, budget)
        count //= 2


def _fitted(
    group: Group,
    runs: int,
    devices: Sequence[Any],
    piece: int | None,
    budget: float,
    vectorised: int | None,
) -> tuple[DeviceData, int]:
    """The widest waves within each device's budget, or else the narrowest, and what one takes.

    The first try is sized from shapes. It is compiled, and shrunk if the analysis says so.
    """
    state = size_in_bytes(group.state_shapes)
    most = block = vectorised or most_runs(group)
    least_block = 1
    if devices[0].platform == "cpu" and not vectorised:
        block, least_block = _CPU_BLOCK if state <= _CPU_VMAP_BYTES else 1, _CPU_BLOCK
    if piece is not None:  # Each run then has its own copy of its probe.
        most = min(most, int(_data_room(group, budget) // _probe_bytes(group)))
    most = max(1, min(most, int(budget // state)))
    while True:
        layout = _balanced(runs, devices, most, block, least_block)
        device_data = DeviceData(group.experiment.stream.cells, layout, piece)
        if (needed := _peak_bytes(group, device_data)) <= budget or layout.per_device == 1:
            return device_data, needed
        most = max(1, min(layout.per_device * 7 // 8, int(layout.per_device * budget / needed)))


def _probe_bytes(group: Group) -> int:
    stream = group.experiment.stream
    return int(stream.probe_size.sum()) * row_bytes(stream.dataset.train.x)


def _data_room(group: Group, budget: float) -> float:
    room = (budget - size_in_bytes(group.state_shapes)) / 2
    return min(room, _CPU_DATA_BYTES) if jax.default_backend() == "cpu" else room


def _piece_bytes(group: Group, budget: float) -> int | None:
    """How much of the data a device gets at a time, or None if it is to hold all of it."""
    whole_tasks = group.run(group.runs[0]).traits.reads_whole_tasks
    if whole_tasks or group.data_bytes <= _data_room(group, budget):
        return None
    return int(min(_PIECE_BYTES, budget / 16))


def _balanced(runs: int, devices: Sequence[Any], most: int, block: int, least_block: int) -> Layout:
    """Equal waves of at most `most` runs a device, so that one program serves them all."""
    devices = devices[:runs]
    share = math.ceil(runs / len(devices))
    per_device = math.ceil(share / math.ceil(share / most))
    blocks = math.ceil(per_device / (block if per_device >= least_block else 1))
    block = math.ceil(per_device / blocks)
    return Layout(tuple(devices), min(blocks, most // block), block)


def _peak_bytes(group: Group, device_data: DeviceData) -> int:
    if debugging():  # The analysis would show the user's code tracers.
        return 0
    try:
        run = group.run(group.runs[0])
        return peak_bytes(group.experiment, device_data, group.method, run, group.state_shapes)
    except jax.errors.JaxRuntimeError as error:
        # A TPU's compiler refuses a program that is too large, and gives no report.
        if "RESOURCE_EXHAUSTED" not in str(error) or device_data.layout.per_device == 1:
            raise
        return int(2 * device_bytes(None))


def _too_large(group: Group, needed: float, budget: float) -> InputError:
    return InputError(
        f"One run of {group.method} needs at least {decimal(int(needed))} of device memory, and "
        f"{decimal(int(budget))} may be used. Lower stream.batch_size, memory.size, model.width, "
        "evaluation.probe_per_class or a size of the method's own, or raise --device-memory."
    )
