"""Assign runs to hosts and devices, so that few devices stand idle."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcl.kernels import debugging
from jaxcl.parallel import planning
from jaxcl.parallel.feeding import DeviceData
from jaxcl.parallel.planning import Group
from jaxcl.parallel.wave import Wave
from jaxcl.prepare.experiment import ResolvedRun
from jaxcl.storage.trace import Record, RunId

MOST_VECTORISED = 32  # Of convolutional runs.
_LEAST_GAIN = 1.1  # Single runs have savings of their own, and end sooner.
_TIMED_STEPS = 4
_TIMED_CHUNKS = 4  # The first of them compiles.


class Share(NamedTuple):
    """Some or all of a group's runs. Shares on different devices train at the same time."""

    runs: Group
    devices: range  # Indices among this host's devices.
    vectorised: int | None  # Runs on each device. With None, the planner's rule decides.

    def records(self, remaining: Mapping[RunId, Record]) -> list[Record]:
        return [remaining[run.id] for run in self.runs if run.id in remaining]

    def fit(self, budget: float) -> tuple[DeviceData, int]:
        devices = [jax.local_devices()[i] for i in self.devices]
        return planning.fit(self.runs, budget, devices, self.vectorised)


def runs_of_host(runs: Sequence[ResolvedRun], host: int, hosts: int) -> list[ResolvedRun]:
    """Choose one host's runs.

    The hosts take equal parts of a large group, since groups differ in cost. What would not fill
    every device stays together, so that few hosts compile it.
    """
    if hosts == 1:
        return list(runs)
    devices = jax.device_count() // jax.process_count()  # The same on every host.
    assigned: list[ResolvedRun] = []
    leftovers = []
    for group in planning.groups(runs):
        each = len(group) // (hosts * devices) * devices
        assigned += group[host * each : (host + 1) * each]
        leftovers.append(group[hosts * each :])
    rest = [run for first in range(hosts) for some in leftovers[first::hosts] for run in some]
    first, end = (math.ceil(len(rest) * i / hosts) for i in (host, host + 1))
    return assigned + rest[first:end]


def shares(
    runs: Sequence[ResolvedRun],
    remaining: Mapping[RunId, Record],
    vectorised: Callable[[Group], int | None],
) -> list[Share]:
    """Divide all this host's runs into shares, and list those with work left in starting order.

    `vectorised` is given the runs of a group that a device would have, if all had equally many.
    """
    devices = 1 if debugging() else jax.local_device_count()
    on_cpu = jax.default_backend() == "cpu"
    # Rounding depends on the layout. A CPU resumes exactly, so there the plan must not depend on
    # what is done. Only a CPU skips the padding that this leaves, and only a CPU is exact anyway.
    runs = [run for run in runs if on_cpu or run.id in remaining]
    groups = planning.groups(runs)
    even = math.ceil(len(runs) / devices)
    chosen = [vectorised(group[:even]) for group in groups]
    sizes = []
    for group, asked in zip(groups, chosen, strict=True):
        # A CPU's runs gain nothing from sharing a device, and an accelerator's do.
        most = math.ceil(len(group) / devices) if on_cpu else even
        sizes.append(asked or min(planning.most_runs(group[0].experiment), most))
    blocks = [math.ceil(len(group) / size) for group, size in zip(groups, sizes, strict=True)]
    # Each piece compiles, so groups are cut only if that saves a wave.
    pieces, _ = min((_pack(blocks, devices, cut) for cut in (False, True)), key=lambda p: p[1])
    planned = [
        Share(groups[i][span.start * sizes[i] : span.stop * sizes[i]], place, chosen[i])
        for i, span, place in pieces
    ]
    return [share for share in planned if share.records(remaining)]


def _pack(blocks: Sequence[int], devices: int, cut: bool) -> tuple[list[Any], int]:
    """Lay groups of so many blocks on the devices one after another, and count the waves.

    A block is the runs that one device has in one wave. Each piece that is returned has the number
    of a group, some of its blocks, and their devices.
    """
    pieces = []
    waves = 0
    free = 0  # The latest wave leaves so many of the last devices idle.
    for group, total in enumerate(blocks):
        done = 0
        while done < total:
            count = total - done
            if cut and free:
                count = min(count, free)
            elif cut and count > devices:
                count -= count % devices
            if count > free:
                waves += math.ceil(count / devices)
                free = devices
            place = range(devices)[devices - free :][:count]
            pieces.append((group, range(done, done + count), place))
            done += count
            free -= len(place)
    return pieces, waves


def vectorising_may_pay(group: Group) -> bool:
    """Tell whether convolutional runs might gain from sharing a device.

    `vmap` makes their convolutions grouped ones, whose speed depends on the device and the shapes.
    On a CPU, those have no kernels and are several times as slow.
    """
    accelerated = jax.default_backend() != "cpu" and not debugging()
    return accelerated and len(group) > 1 and group[0].experiment.network.spatial


def vectorising_pays(group: Group, budget: float) -> bool:
    """Time a few steps of one run, and of all on one device. That takes two compilations."""
    alone = _time_step(group[:1], budget)
    try:
        return alone > _LEAST_GAIN * _time_step(group, budget)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return False


def _time_step(group: Group, budget: float) -> float:
    """Time a step per run, with as many of the runs on one device as fit. Nothing is saved."""
    device_data, _ = planning.fit(group, budget, jax.local_devices()[:1], len(group))
    runs = group[: device_data.layout.width]
    start = functools.partial(Wave, device_data, runs, [run.empty_record() for run in runs])
    # As in a later task, since the first would spare a single run its replay and its teacher.
    states = start().states()
    states = states.replace(known=np.ones_like(states.known))
    if states.memory is not None:
        full = np.full_like(states.memory.size, states.memory.group.shape[1])
        states = states.replace(memory=states.memory.replace(size=full))
    wave = start([jax.tree.map(operator.itemgetter(i), states) for i in range(len(runs))])
    least = math.inf
    for _ in range(_TIMED_CHUNKS):
        if wave.live:
            step = wave.step
            began = perf_counter()
            wave.advance(_TIMED_STEPS)
            least = min(least, (perf_counter() - began) / (wave.step - step))
    return least / len(runs)
