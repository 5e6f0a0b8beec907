"""Run one command in a new work directory, and print what it cost. Needs Linux or macOS.

    python tools/sweep_cost.py --config digits --methods er --seeds 0-99

The flags are those of `jaxcl run`. The compilation cache is not used.
"""

import collections
import contextlib
import io
import resource
import sys
import tempfile
import time
from typing import Any

from jaxcl.utils import machine


def timed(owner: type, name: str, seconds: list[float]) -> None:
    real = getattr(owner, name)

    def wrapped(*args: Any) -> Any:
        began = time.perf_counter()
        result = real(*args)
        seconds.append(time.perf_counter() - began)
        return result

    setattr(owner, name, wrapped)


def main() -> int:
    began = time.perf_counter()
    machine.as_devices()
    import jax  # A command's time includes its imports.

    from jaxcl.main import main as jaxcl
    from jaxcl.runner.checkpointing import Saver

    jax.config.update("jax_enable_compilation_cache", False)
    events: collections.Counter[str] = collections.Counter()

    def count(event: str, duration_secs: float, **_: str | int) -> None:
        events[event] += 1

    jax.monitoring.register_event_duration_secs_listener(count)
    saves: list[float] = []
    traces: list[float] = []
    timed(Saver, "save", saves)
    timed(Saver, "write_traces", traces)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        status = jaxcl(["run", *sys.argv[1:], "--workdir", folder, "--no-report"])
        total = time.perf_counter() - began
    unit = 1 if sys.platform == "darwin" else 1024
    print(f"Time: {total:.1f} s")
    print(f"Compilations: {events['/jax/core/compile/backend_compile_duration']}")
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9:.2f} GB")
    for name, seconds in ("Checkpoints, with their traces", saves), ("All traces", traces):
        print(f"{name}: {len(seconds)} in {sum(seconds):.2f} s, {sum(seconds) / total:.2%}")
    return status


if __name__ == "__main__":
    sys.exit(main())
