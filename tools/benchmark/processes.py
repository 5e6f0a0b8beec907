"""A command in a new process, with its time and its peak memory. Needs Linux or macOS."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxcl.utils import paths


class Spent(NamedTuple):
    status: int
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    output: str  # Of both streams, unless they were sent elsewhere.


def jaxcl_command(*arguments: object, preamble: str = "") -> list[str]:
    """Build `jaxcl ARGUMENTS`, for a process that first runs the code in `preamble`."""
    code = f"{preamble}from jaxcl.main import command; command()"
    return [sys.executable, "-c", code, *map(str, arguments)]


def cache_in(folder: str) -> dict[str, str]:
    """Return the variables that move jaxcl's cache, but not the data that lies within it."""
    return {"JAXCL_CACHE_DIR": folder, "JAXCL_DATA_DIR": str(paths.data())}


def peak_bytes(usage: resource.struct_rusage) -> int:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measure(
    command: list[str],
    check: bool = True,
    watch: Callable[[int], object] | None = None,
    **options: Any,
) -> Spent:
    """Measure a process, and give its id to `watch`. `options` are those of `Popen`."""
    with tempfile.TemporaryFile("w+") as log:
        options = {"stdout": log, "stderr": log} | options
        began = time.perf_counter()
        process = subprocess.Popen(command, **options)
        if watch:
            watch(process.pid)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        process.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        output = log.read()
    if check and process.returncode:
        sys.exit(f"{output}\n{' '.join(command)} failed.")
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return Spent(process.returncode, seconds, cpu_seconds, peak_bytes(usage), output)


def measure_run(*flags: str, **options: Any) -> Spent:
    """Measure `jaxcl run` in a new work directory. The caller judges its exit status."""
    with tempfile.TemporaryDirectory() as workdir:
        return measure(jaxcl_command("run", f"--workdir={workdir}", *flags), check=False, **options)
