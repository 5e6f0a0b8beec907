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


def main(folder: Path, profile: bool) -> None:
    plan, real = Plan.read(folder), Wave.advance
    seconds, began = 0.0, 0.0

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
        config, work = jaxcl.load_config(plan.config, plan.overrides), Path(scratch, "work")
        results = jaxcl.run(config, work, stop_after=plan.timed.stop, progress=False, report=False)
        trace, shares = results.trace(seed=0), _by_kind(Path(scratch))
    answer(
        seconds=seconds / plan.seeds,
        accuracy=float(np.nanmean(trace.accuracy[-1])),
        device_bytes=(jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"),
        profile={kind: own / seconds for kind, own in shares.most_common(8)},
    )


def _by_kind(folder: Path) -> collections.Counter[str]:
    """Seconds in each kind of XLA operation. Those that run side by side count twice."""
    seconds: collections.Counter[str] = collections.Counter()
    for file in folder.rglob("*.xplane.pb"):
        planes = jax.profiler.ProfileData.from_file(str(file)).planes
        for event in (event for plane in planes for line in plane.lines for event in line.events):
            kind = re.sub(r"[.\d]+(\.clone.*)?$", "", event.name)
            if "hlo_op" in dict(event.stats) and not re.match("while|cond|call|end:", kind):
                seconds[kind] += event.duration_ns / 1e9
    return seconds


if __name__ == "__main__":
    main(Path(sys.argv[1]), "--profile" in sys.argv)
