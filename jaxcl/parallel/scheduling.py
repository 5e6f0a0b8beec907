"""Assign runs to hosts and devices, so that few devices stand idle."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax

from jaxcl.kernels import debugging
from jaxcl.parallel import planning
from jaxcl.parallel.device_data import DeviceData
from jaxcl.parallel.planning import Group
from jaxcl.storage.trace import Record, RunId


class Share(NamedTuple):
    """Some or all of a group's runs. Shares on different devices train at the same time."""

    group: Group
    records: Sequence[Record]  # Of the runs that have steps left.
    devices: range  # Indices among this host's devices.
    vectorised: int | None  # Runs on each device. With None, the planner's rule decides.

    def fit(self, budget: float) -> tuple[DeviceData, int]:
        devices = [jax.local_devices()[i] for i in self.devices]
        return planning.fit(self.group, len(self.records), budget, devices, self.vectorised)


class _Piece(NamedTuple):
    group: int
    blocks: range  # Of the group's. A block is the runs that one device has in one wave.
    devices: range


def runs_of_host(groups: Sequence[Group], host: int, hosts: int, devices: int) -> list[RunId]:
    """One host's runs, where each host has so many devices.

    The hosts take equal parts of a large group, since groups differ in cost. What would not fill
    every device stays together, so that few hosts compile it.
    """
    assigned, leftovers = list[RunId](), []
    for group in groups:
        each = len(group.runs) // (hosts * devices) * devices
        assigned += group.runs[host * each : (host + 1) * each]
        leftovers.append(group.runs[hosts * each :])
    rest = [run for first in range(hosts) for runs in leftovers[first::hosts] for run in runs]
    first, end = (math.ceil(len(rest) * i / hosts) for i in (host, host + 1))
    return assigned + rest[first:end]


def shares(
    groups: Sequence[Group],
    remaining: Mapping[RunId, Record],
    vectorised: Callable[[Group, int], int | None],
) -> list[Share]:
    """Divide `groups`, which has all this host's runs, into shares, in the order of their start.

    `vectorised(group, runs)` is told how many runs a device would have if all had equally many.
    """
    devices, on_cpu = 1 if debugging() else jax.local_device_count(), jax.default_backend() == "cpu"
    if not on_cpu:  # A CPU resumes exactly, so there the plan must not depend on what is done.
        groups = [Group(g.sweep, [run for run in g.runs if run in remaining]) for g in groups]
        groups = [group for group in groups if group.runs]
    even = math.ceil(sum(len(group.runs) for group in groups) / devices)
    chosen = [vectorised(group, min(even, len(group.runs))) for group in groups]
    # A CPU's runs gain nothing from sharing a device, and an accelerator's do.
    sizes = [
        asked or min(planning.most_runs(g), math.ceil(len(g.runs) / devices) if on_cpu else even)
        for g, asked in zip(groups, chosen, strict=True)
    ]
    blocks = [math.ceil(len(g.runs) / size) for g, size in zip(groups, sizes, strict=True)]
    # Each piece compiles, so groups are cut only if that saves a wave.
    pieces, _ = min((_packed(blocks, devices, cut) for cut in (False, True)), key=lambda p: p[1])
    planned = []
    for i, span, place in pieces:
        runs = groups[i].runs[span.start * sizes[i] : span.stop * sizes[i]]
        group = groups[i] if len(runs) == len(groups[i].runs) else Group(groups[i].sweep, runs)
        records = [remaining[run] for run in runs if run in remaining]
        planned.append(Share(group, records, place, chosen[i]))
    return [share for share in planned if share.records]


def _packed(blocks: Sequence[int], devices: int, cut: bool) -> tuple[list[_Piece], int]:
    """Groups of so many blocks, laid on the devices one after another, and the waves they take."""
    pieces, waves, free = [], 0, 0  # The latest wave leaves the last `free` devices idle.
    for group, total in enumerate(blocks):
        done = 0
        while (count := total - done) > 0:
            if cut and free:
                count = min(count, free)
            elif cut and count > devices:
                count -= count % devices
            if count > free:
                waves, free = waves + math.ceil(count / devices), devices
            first, used = devices - free, min(count, devices)
            pieces.append(_Piece(group, range(done, done + count), range(first, first + used)))
            done, free = done + count, free - used
    return pieces, waves
