"""Time a few steps, to decide whether convolutional runs gain from sharing an accelerator.

`vmap` makes their convolutions grouped ones, whose speed depends on the device and the shapes.
"""

import functools
import math
from collections.abc import Callable
from time import perf_counter

import jax
import numpy as np

from jaxcl.core.state import State
from jaxcl.kernels import debugging
from jaxcl.parallel import planning
from jaxcl.parallel.planning import Group
from jaxcl.parallel.wave import Wave

_MOST = 32
_LEAST_GAIN = 1.1  # Single runs have savings of their own, and end sooner.
_STEPS, _REPEATS = 4, 3


def may_pay(group: Group, runs: int) -> bool:
    """On a CPU, grouped convolutions have no kernels and are several times as slow."""
    accelerated = jax.default_backend() != "cpu" and not debugging()
    return accelerated and runs > 1 and group.experiment.network.spatial


def is_faster(group: Group, runs: int, budget: float) -> bool:
    alone = _seconds(group, 1, budget)
    try:
        return alone > _LEAST_GAIN * _seconds(group, runs, budget)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return False


def make_chooser(
    budget: float, before_timing: Callable[[Group], object]
) -> Callable[[Group, int], int | None]:
    """Make `scheduling.shares`' callback. Timing takes two compilations, so methods share one."""
    verdicts: dict[object, bool] = {}

    def choose(group: Group, runs: int) -> int | None:
        if not may_pay(group, runs := min(runs, _MOST)):
            return None
        shapes = group.experiment.network, group.experiment.stream.batch_size
        if shapes not in verdicts:
            before_timing(group)
            verdicts[shapes] = is_faster(group, runs, budget)
        return runs if verdicts[shapes] else None

    return choose


def _seconds(group: Group, runs: int, budget: float) -> float:
    """Time a step per run, with up to `runs` on one device. Nothing is saved."""
    group = Group(group.sweep, group.runs[:runs])
    data, _ = planning.fit(group, runs, budget, jax.local_devices()[:1], runs)
    timed, experiment = group.runs[: data.layout.width], group.experiment
    records = [experiment.empty_record(run) for run in timed]
    start = functools.partial(Wave, experiment, data, [group.run(run) for run in timed], records)
    states = _as_in_a_later_task(start().states())
    wave = start([jax.tree.map(lambda a, i=i: a[i], states) for i in range(len(timed))])
    least = math.inf  # The minimum leaves out the calls that compile.
    for _ in range(1 + _REPEATS):
        if wave.live:
            step, began = wave.step, perf_counter()
            wave.advance(_STEPS)
            least = min(least, (perf_counter() - began) / (wave.step - step))
    return least / len(timed)


def _as_in_a_later_task(states: State) -> State:
    """The first task would spare a single run its replay and its teacher."""
    if (memory := states.memory) is not None:
        memory = memory.replace(size=np.full_like(memory.size, memory.group.shape[1]))
    return states.replace(memory=memory, known=np.ones_like(states.known))
