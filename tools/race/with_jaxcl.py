"""jaxcl's entry: `jaxcl.run`, with a stopwatch on its chunks of steps."""

import collections
import re
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import jaxcl
from jaxcl.wave import Wave
from tools.race.plan import Plan, answer


def main(folder: Path, profile: bool, bfloat16: bool) -> None:
    plan, real = Plan.read(folder), Wave.advance
    seconds, began = 0.0, 0.0
    overrides = plan.overrides | {"compute.dtype": "bfloat16" if bfloat16 else "float32"}

    def advance(wave: Wave, steps: int) -> None:
        nonlocal seconds, began
        real(wave, steps)  # It waits for the devices.
        if wave.step == plan.timed.start:
            if profile:
                options = jax.profiler.ProfileOptions()
                options.python_tracer_level = 0
                jax.profiler.start_trace(scratch, profiler_options=options)
            began = time.perf_counter()
        if wave.step == plan.timed.stop:
            seconds += time.perf_counter() - began
            if profile:
                jax.profiler.stop_trace()

    Wave.advance = advance  # type: ignore[method-assign,assignment]
    with tempfile.TemporaryDirectory() as scratch:
        config, work = jaxcl.load_config(plan.config, overrides), Path(scratch, "work")
        results = jaxcl.run(config, work, stop_after=plan.timed.stop, progress=False, report=False)
        trace, shares = results.trace(seed=0), _by_kind(Path(scratch))
    answer(
        seconds=seconds / plan.seeds,
        accuracy=float(np.nanmean(trace.accuracy[-1])),
        device_bytes=(jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"),
        profile=dict(shares[:8]),
    )


def _by_kind(folder: Path) -> list[tuple[str, float]]:
    """The share of each kind of XLA operation, and of the time between them, largest first."""
    operations = []
    for file in folder.rglob("*.xplane.pb"):
        planes = jax.profiler.ProfileData.from_file(str(file)).planes
        for event in (event for plane in planes for line in plane.lines for event in line.events):
            kind = re.sub(r"[.\d]+(\.clone.*)?$", "", event.name)
            if "hlo_op" in dict(event.stats) and not re.match("while|cond|call|end:", kind):
                operations.append((event.start_ns, event.start_ns + event.duration_ns, kind))
    seconds: dict[str, float] = collections.defaultdict(float)
    busy_until, last = min(operations, default=[0])[0], ""
    for start, end, kind in sorted(operations):
        # The event of a product on a CPU ends once it has handed its work to other threads.
        waited_for = last if re.match("conv_|convolution|dot|ynn", last) else "between"
        seconds[waited_for] += max(0, start - busy_until) / 1e9
        seconds[kind] += (end - start) / 1e9
        if end > busy_until:
            busy_until, last = end, kind
    shares = [(kind, own / sum(seconds.values())) for kind, own in seconds.items()]
    return sorted(shares, key=lambda share: -share[1])


if __name__ == "__main__":
    main(Path(sys.argv[1]), "--profile" in sys.argv, "--bfloat16" in sys.argv)
