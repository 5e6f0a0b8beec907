"""Cache JAX's compiled programs on disk, and free those in memory."""

import contextlib
import functools
import gc
import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path

from jaxcl.utils import paths


def enable() -> None:
    """Call before JAX is imported. JAX's own environment variables, where set, prevail."""
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    folder = paths.for_processor("compiled")
    with contextlib.suppress(OSError):  # Without a cache, a run only starts more slowly.
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
            warnings.showwarning = functools.partial(_mend_or_show, folder, warnings.showwarning)


def make_room() -> None:
    """Drop the programs in memory, if they have taken half the mappings that Linux allows.

    Each kernel of a CPU program takes three, and XLA aborts the process when none is left.
    """
    with contextlib.suppress(OSError):
        if 2 * Path("/proc/self/maps").read_bytes().count(b"\n") > _most_mappings():
            import jax

            jax.clear_caches()
            gc.collect()


def _most_mappings() -> int:
    return int(Path("/proc/sys/vm/max_map_count").read_text())


def _mend_or_show(folder: Path, show: Callable[..., None], message: object, *args: object) -> None:
    """Delete a cache entry that a kill or a full disk has cut short. JAX only warns of it."""
    pattern = r"Error reading persistent compilation cache entry for '(\w+)'"
    if not (damaged := re.match(pattern, str(message))):
        return show(message, *args)
    with contextlib.suppress(OSError):
        for entry in folder.glob(f"{damaged[1]}-*"):
            entry.unlink(missing_ok=True)
