"""The CPU cores and the memory that this process may use."""

import contextlib
import os
from pathlib import Path

import psutil

_MOST = 8  # A container may see many cores that it cannot use.


def as_devices() -> None:
    """Make each core a JAX device. Call before JAX is imported. JAX's own settings prevail."""
    if "xla_force_host_platform_device_count" not in os.environ.get("XLA_FLAGS", ""):
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(min(cores or 1, _MOST)))


def memory_bytes(root: Path = Path("/")) -> int:
    """The machine's memory, or less where a container, a batch job or `ulimit` has a limit."""
    limits, lines = [psutil.virtual_memory().total], []
    if hasattr(psutil, "RLIMIT_AS"):
        caps = (psutil.Process().rlimit(kind)[0] for kind in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA))
        limits += [cap for cap in caps if cap != psutil.RLIM_INFINITY]
    with contextlib.suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    for _, controller, group in (line.split(":", 2) for line in lines):
        name = "memory.limit_in_bytes" if controller else "memory.max"  # Version 1, or 2.
        for level in Path(group), *Path(group).parents:
            with contextlib.suppress(OSError, ValueError):  # No such controller, or "max".
                folder = root / "sys/fs/cgroup" / controller / level.relative_to("/")
                limits.append(int((folder / name).read_text()))
    return min(limits)
