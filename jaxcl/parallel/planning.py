"""Which runs share a program, and how many of them train at once."""

import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
from rich.filesize import decimal

from jaxcl.data.inputs import row_bytes
from jaxcl.errors import InputError
from jaxcl.kernels import debugging
from jaxcl.parallel.feeding import DeviceData
from jaxcl.parallel.memory_estimate import peak_bytes
from jaxcl.parallel.sharding import Layout
from jaxcl.prepare.experiment import Experiment, ResolvedRun
from jaxcl.storage.trace import Record
from jaxcl.utils import machine
from jaxcl.utils.pytree import size_in_bytes
from jaxcl.utils.text import in_words

# Runs of one method that differ only in their leaves: the seed and the float settings.
Group = Sequence[ResolvedRun]

_MOST_PER_DEVICE = 128  # The host builds tables for each run, before each chunk.
# Such a table fills a device alone, and under vmap a loop would copy it on every turn.
_LARGE_TABLE_BYTES = 2**26
_USABLE = 0.8  # Of a device's memory. The analysis knows nothing of fragmentation or the runtime.

# On a CPU a larger wave is no faster a run, and only spreads the cost of a checkpoint. vmap pays
# for small dense networks alone, and only if there are enough runs to repay its longer compilation.
_CPU_WAVE_BYTES = 32 * 2**20
_CPU_VMAP_BYTES = 2**20
_CPU_BLOCK = 8

_CPU_DATA_BYTES = 10**9  # There the device's copy of the data would only double the host's.
_PIECE_BYTES = 2**27


def groups(runs: Iterable[ResolvedRun]) -> list[Group]:
    @functools.cache
    def structure(experiment: Experiment) -> Hashable:
        config = experiment.config
        inputs = config.data, config.stream, config.model, config.compute  # A group shares them.
        return experiment.method, jax.tree.structure(experiment.spec), inputs, config.evaluation

    alike: dict[Hashable, list[ResolvedRun]] = {}
    for run in runs:
        alike.setdefault(structure(run.experiment), []).append(run)
    return list(alike.values())


def label(group: Group) -> str:
    """Name the method, and what sets the whole group apart from the config."""
    first, *others = [run.id.changes for run in group]
    shared = {p: v for p, v in first.items() if all(other.get(p, ...) == v for other in others)}
    return f"{group[0].experiment.method} {in_words(shared)}".strip()


def waves(records: Iterable[Record], width: int) -> list[list[Record]]:
    """Gather runs that stand at one step, `width` at a time. Those furthest along come first."""
    by_step: dict[int, list[Record]] = {}
    for record in records:
        by_step.setdefault(len(record.loss), []).append(record)
    lists = [by_step[step] for step in sorted(by_step, reverse=True)]
    return [alike[i : i + width] for alike in lists for i in range(0, len(alike), width)]


def device_bytes(gigabytes: float | None) -> float:
    """Find what a wave may take of each device, or of a CPU's devices together."""
    if gigabytes is not None:
        return gigabytes * 1e9
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return _USABLE * (limit or machine.memory_bytes())


def check_fit(experiment: Experiment, budget: float) -> None:
    """Refuse what cannot fit, as far as that is known without compiling."""
    streamed = _piece_bytes(experiment, budget) is not None
    least = _probe_bytes(experiment) if streamed else experiment.stream.dataset.input_bytes
    least += size_in_bytes((experiment.state_shapes, experiment.network.frozen_shapes))
    if least > budget:
        raise _too_large(experiment, least, budget)


def most_runs(experiment: Experiment) -> int:
    """Count the runs that a device has in a wave, unless its memory or the user says otherwise."""
    if experiment.network.spatial:  # See `scheduling.vectorising_pays`.
        return 1
    if jax.default_backend() != "cpu":
        is_large = size_in_bytes(experiment.state_shapes.parts) > _LARGE_TABLE_BYTES
        return 1 if is_large else _MOST_PER_DEVICE
    return max(1, min(_MOST_PER_DEVICE, _CPU_WAVE_BYTES // size_in_bytes(experiment.state_shapes)))


def fit(
    group: Group, budget: float, devices: Sequence[Any] = (), vectorised: int | None = None
) -> tuple[DeviceData, int]:
    """Choose how a group's waves are laid out and fed, and count the bytes that they need.

    They take some of `devices`, or of all, with up to `vectorised` runs on each if that is given.
    """
    machine.make_room_for_programs()
    experiment = group[0].experiment
    devices = devices or jax.local_devices()
    piece = _piece_bytes(experiment, budget)
    on_cpu = devices[0].platform == "cpu"
    if on_cpu:  # Its devices share one memory, and each takes its own copy of the data.
        copy = experiment.stream.dataset.input_bytes if piece is None else 3 * piece
        devices = devices[: max(1, min(len(group), int(_data_room(experiment, budget) // copy)))]
    while True:
        sharing = len(devices) if on_cpu else 1
        device_data, needed = _widest(group, devices, piece, budget / sharing, vectorised)
        if needed * sharing <= budget:
            return device_data, needed * sharing
        if sharing == 1:
            raise _too_large(experiment, needed, budget)
        devices = devices[: sharing // 2]


def _widest(
    group: Group, devices: Sequence[Any], piece: int | None, budget: float, vectorised: int | None
) -> tuple[DeviceData, int]:
    """Find the widest waves within each device's budget, or else the narrowest, and their bytes.

    The first try is sized from shapes. It is compiled, and shrunk if the analysis says so.
    """
    experiment = group[0].experiment
    state = size_in_bytes(experiment.state_shapes)
    most = block = vectorised or most_runs(experiment)
    least_block = 1
    if devices[0].platform == "cpu" and not vectorised:
        block = _CPU_BLOCK if state <= _CPU_VMAP_BYTES else 1
        least_block = _CPU_BLOCK
    if piece is not None:  # Each run then has its own copy of its probe.
        most = min(most, int(_data_room(experiment, budget) // _probe_bytes(experiment)))
    most = max(1, min(most, int(budget // state)))
    while True:
        layout = _balanced(len(group), devices, most, block, least_block)
        device_data = DeviceData(experiment.stream.cells, layout, piece)
        needed = _peak_bytes(group[0], device_data)
        if needed <= budget or layout.per_device == 1:
            return device_data, needed
        most = max(1, min(layout.per_device * 7 // 8, int(layout.per_device * budget / needed)))


def _probe_bytes(experiment: Experiment) -> int:
    return int(experiment.stream.probe_size.sum()) * row_bytes(experiment.stream.dataset.train.x)


def _data_room(experiment: Experiment, budget: float) -> float:
    room = (budget - size_in_bytes(experiment.state_shapes)) / 2
    return min(room, _CPU_DATA_BYTES) if jax.default_backend() == "cpu" else room


def _piece_bytes(experiment: Experiment, budget: float) -> int | None:
    """Size the pieces of data that a device gets, or return None if it is to hold all of it."""
    fits = experiment.stream.dataset.input_bytes <= _data_room(experiment, budget)
    if fits or experiment.spec.traits.reads_whole_tasks:
        return None
    return int(min(_PIECE_BYTES, budget / 16))


def _balanced(runs: int, devices: Sequence[Any], most: int, block: int, least_block: int) -> Layout:
    """Lay out equal waves of at most `most` runs a device, so that one program serves them all."""
    devices = devices[:runs]
    share = math.ceil(runs / len(devices))
    per_device = math.ceil(share / math.ceil(share / most))
    blocks = math.ceil(per_device / (block if per_device >= least_block else 1))
    block = math.ceil(per_device / blocks)
    return Layout(tuple(devices), min(blocks, most // block), block)


def _peak_bytes(run: ResolvedRun, device_data: DeviceData) -> int:
    if debugging():  # The analysis would show the user's code tracers.
        return 0
    try:
        return peak_bytes(run, device_data)
    except jax.errors.JaxRuntimeError as error:
        # A TPU's compiler refuses a program that is too large, and gives no report.
        if "RESOURCE_EXHAUSTED" not in str(error) or device_data.layout.per_device == 1:
            raise
        return int(2 * device_bytes(None))


def _too_large(experiment: Experiment, needed: float, budget: float) -> InputError:
    return InputError(
        f"One run of {experiment.method} needs at least {decimal(int(needed))} of device memory, "
        f"and {decimal(int(budget))} may be used. Lower stream.batch_size, memory.size, "
        "model.width, evaluation.probe_per_class or a size of the method's own, or raise "
        "--device-memory."
    )
