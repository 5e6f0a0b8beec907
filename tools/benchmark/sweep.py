"""Time, compilations, memory and checkpoints of one command.

The options are those of `jaxcl run`. The compilation cache is not used. Needs Linux or macOS.
"""

import collections
import contextlib
import io
import resource
import tempfile
import time

from jaxcl.utils import machine
from tools.benchmark import processes, stopwatch


def run(flags: list[str]) -> int:
    began = time.perf_counter()
    machine.as_devices()
    import jax  # A command's time includes its imports.

    from jaxcl.main import main as jaxcl
    from jaxcl.runner.recording import Saver

    jax.config.update("jax_enable_compilation_cache", False)
    events: collections.Counter[str] = collections.Counter()

    def count(event: str, duration_secs: float, **_: str | int) -> None:
        events[event] += 1

    jax.monitoring.register_event_duration_secs_listener(count)
    with (
        stopwatch.calls(Saver, "save") as saves,
        stopwatch.calls(Saver, "write_traces") as traces,
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
    ):
        status = jaxcl(["run", *flags, "--workdir", folder, "--no-report"])
        total = time.perf_counter() - began
    peak = processes.peak_bytes(resource.getrusage(resource.RUSAGE_SELF))
    print(f"Time: {total:.1f} s")
    print(f"Compilations: {events['/jax/core/compile/backend_compile_duration']}")
    print(f"Peak memory: {peak / 1e9:.2f} GB")
    for name, seconds in ("Checkpoints, with their traces", saves), ("All traces", traces):
        print(f"{name}: {len(seconds)} in {sum(seconds):.2f} s, {sum(seconds) / total:.2%}")
    return status
