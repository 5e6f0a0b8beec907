"""Fit JAX to this machine: its cores, its memory, and its cache of compiled programs."""

import contextlib
import functools
import gc
import logging
import os
import re
import sys
from pathlib import Path

import psutil

from jaxcl.utils import paths

WORTH_KEEPING = 0.02  # Seconds of compilation.
OBJECTS_A_COLLECTION = 100_000  # Importing and tracing make millions, and little garbage.
_MOST_DEVICES = 8  # A container may see many cores that it cannot use.


def as_devices() -> None:
    """Make each core a JAX device. Call before JAX is imported. JAX's own settings prevail."""
    if "xla_force_host_platform_device_count" not in os.environ.get("XLA_FLAGS", ""):
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(min(cores or 1, _MOST_DEVICES)))


def memory_bytes(root: Path = Path("/")) -> int:
    """Return the machine's memory, or the lower limit of a container, a batch job or `ulimit`."""
    limits = [psutil.virtual_memory().total]
    if hasattr(psutil, "RLIMIT_AS"):
        caps = (psutil.Process().rlimit(kind)[0] for kind in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA))
        limits += [cap for cap in caps if cap != psutil.RLIM_INFINITY]
    with contextlib.suppress(OSError):  # Not Linux.
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            name = "memory.limit_in_bytes" if controller else "memory.max"  # Version 1, or 2.
            for level in Path(group), *Path(group).parents:
                with contextlib.suppress(OSError, ValueError):  # No such controller, or "max".
                    folder = root / "sys/fs/cgroup" / controller / level.relative_to("/")
                    limits.append(int((folder / name).read_text()))
    return min(limits)


def folder_for_programs() -> Path | None:
    """Make the cache of compiled programs. Without one, a run only starts more slowly."""
    folder = paths.for_processor("compiled")
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else None


def enable_compilation_cache() -> None:
    """Keep compiled programs on disk. Call before JAX is imported. JAX's own settings prevail."""
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", str(WORTH_KEEPING))
    folder = None if "JAX_COMPILATION_CACHE_DIR" in os.environ else folder_for_programs()
    if folder:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        logger = logging.getLogger("py.warnings")
        logger.setLevel(logging.WARNING)  # Or the root logger's level could hide all warnings.
        logger.addFilter(functools.partial(_mend_or_show, folder))
        logging.captureWarnings(True)


def _mend_or_show(folder: Path, warning: logging.LogRecord) -> bool:
    """Delete a cache entry that JAX warns is cut short, and show any other warning as usual."""
    text = warning.getMessage()
    damaged = re.search(r"Error reading persistent compilation cache entry for '(\w+)'", text)
    with contextlib.suppress(OSError):
        if damaged:
            for entry in folder.glob(f"{damaged[1]}-*"):
                entry.unlink(missing_ok=True)
        else:
            sys.stderr.write(text)
    return False


def make_room_for_programs() -> None:
    """Drop the programs in memory, if they have taken half the mappings that Linux allows.

    Each kernel of a CPU program takes three, and XLA aborts the process when none is left.
    """
    import jax

    with contextlib.suppress(OSError):
        if 2 * Path("/proc/self/maps").read_bytes().count(b"\n") > _most_mappings():
            jax.clear_caches()
            gc.collect()


def _most_mappings() -> int:
    return int(Path("/proc/sys/vm/max_map_count").read_text())
