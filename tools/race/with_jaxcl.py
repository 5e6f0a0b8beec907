"""jaxcl's entry: `jaxcl.run`, with a stopwatch on its chunks of steps."""

import argparse
import collections
import functools
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxcl
from jaxcl.parallel import compiled
from jaxcl.parallel.wave import Wave
from tools.race.plan import Plan, answer


class _Busy:
    """The seconds in which the devices have steps to make or rows to score.

    The rest counts as lost on the host, though it includes the small programs of a boundary.
    """

    def __init__(self) -> None:
        self._seconds = self._until = 0.0
        self._waiter = ThreadPoolExecutor(1)
        for name in "chunk", "teach", "test":
            program = getattr(compiled, name)
            watched: Any = functools.partial(self._watched, program)
            watched.lower = program.lower
            setattr(compiled, name, watched)

    def seconds(self) -> float:
        return self._waiter.submit(lambda: self._seconds).result()

    def _watched(self, program: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        began = time.perf_counter()
        result = program(*args, **kwargs)
        # The last leaf is no part of the states, which the next call will reuse.
        self._waiter.submit(self._wait, began, jax.tree.leaves(result)[-1])
        return result

    def _wait(self, began: float, result: jax.Array) -> None:
        result.block_until_ready()
        began = max(began, self._until)
        self._until = time.perf_counter()
        self._seconds += self._until - began


def main(args: argparse.Namespace) -> None:
    plan = Plan.read(args.folder)
    real = Wave.advance
    busy = _Busy()
    spent, began = np.zeros(2), np.zeros(2)  # On the clock, and on the devices.
    overrides = plan.overrides | {
        "compute.dtype": "bfloat16" if args.bfloat16 else "float32",
        "compute.matmul_precision": "highest" if args.exact else "default",
    }

    def advance(wave: Wave, steps: int) -> None:
        nonlocal spent, began
        real(wave, steps)  # It waits for the devices.
        if wave.step == plan.timed.start:
            if args.profile:
                options = jax.profiler.ProfileOptions()
                options.python_tracer_level = 0
                jax.profiler.start_trace(scratch, profiler_options=options)
            began = np.array([time.perf_counter(), busy.seconds()])
        if wave.step == plan.timed.stop:
            spent += np.array([time.perf_counter(), busy.seconds()]) - began
            if args.profile:
                jax.profiler.stop_trace()

    Wave.advance = advance  # type: ignore[method-assign,assignment]
    with tempfile.TemporaryDirectory() as scratch:
        results = jaxcl.run(
            jaxcl.load_config(plan.config, overrides),
            Path(scratch, "work"),
            stop_after=plan.timed.stop,
            runs_per_device=args.runs_per_device,
            progress=False,
            report=False,
        )
        trace = results.trace(seed=0)
        shares = _by_kind(Path(scratch))
    answer(
        seconds=spent[0] / plan.seeds,
        host_share=1 - spent[1] / spent[0],
        accuracy=float(np.nanmean(trace.accuracy[-1])),
        device_bytes=(jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"),
        profile=dict(shares[:8]),
    )


def _by_kind(folder: Path) -> list[tuple[str, float]]:
    """Return the share of each kind of XLA operation and of the pauses, largest first."""
    operations = []
    for file in folder.rglob("*.xplane.pb"):
        planes = jax.profiler.ProfileData.from_file(str(file)).planes
        for event in (event for plane in planes for line in plane.lines for event in line.events):
            kind = re.sub(r"[.\d]+(\.clone.*)?$", "", event.name)
            if "hlo_op" in dict(event.stats) and not re.match("while|cond|call|end:", kind):
                operations.append((event.start_ns, event.start_ns + event.duration_ns, kind))
    seconds: dict[str, float] = collections.defaultdict(float)
    busy_until = min(operations, default=[0])[0]
    last = ""
    for start, end, kind in sorted(operations):
        # The event of a product on a CPU ends once it has handed its work to other threads.
        waited_for = last if re.match("conv_|convolution|dot|ynn", last) else "between"
        seconds[waited_for] += max(0, start - busy_until) / 1e9
        seconds[kind] += (end - start) / 1e9
        if end > busy_until:
            busy_until = end
            last = kind
    shares = [(kind, spent / sum(seconds.values())) for kind, spent in seconds.items()]
    return sorted(shares, key=lambda share: -share[1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--runs-per-device", type=int)
    for switch in "--profile", "--bfloat16", "--exact":
        parser.add_argument(switch, action="store_true")
    main(parser.parse_args())
