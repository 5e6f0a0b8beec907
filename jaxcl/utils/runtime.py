"""The settings of JAX, LAPACK and Python under which jaxcl trains, in whatever program calls it."""

import contextlib
import functools
import gc
import threading
from collections.abc import Iterator

import jax
import threadpoolctl

from jaxcl.utils import machine

_LOCK = threading.Lock()
_changes: list[contextlib.ExitStack] = []  # Of each `training` under way, in any thread.
_JAXS_WORTH_KEEPING = 1.0


@contextlib.contextmanager
def training() -> Iterator[None]:
    """Compute in float32, keep compiled programs, give LAPACK one thread, and collect seldom."""
    _keep_compiled_programs()
    with _LOCK:
        changes = contextlib.ExitStack()
        changes.enter_context(_lapack().limit(limits=1))
        changes.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(machine.OBJECTS_A_COLLECTION)
        _changes.append(changes)
    try:
        with jax.enable_x64(False):  # The caller may have switched it on for its own ends.
            yield
    finally:
        with _LOCK:  # The last to leave restores what the first found.
            _changes.pop().close()


@functools.cache
def _lapack() -> threadpoolctl.ThreadpoolController:
    """Find the library behind JAX's solves on a CPU. It is SciPy's, and NumPy's wheel has another.

    Its threads spin while they wait for each other, which beside other work takes many time slices.
    """
    import scipy.linalg.cython_lapack  # noqa: F401  Only loaded libraries are found.

    found = threadpoolctl.ThreadpoolController().select(user_api="blas")
    files = [each["filepath"] for each in found.info()]
    return found.select(filepath=[file for file in files if "numpy" not in file])


@functools.cache
def _keep_compiled_programs() -> None:
    """Give JAX a cache, unless the program has one. JAX has no way to take it back."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = machine.folder_for_programs()
        jax.config.update("jax_compilation_cache_dir", folder and str(folder))
        option = "jax_persistent_cache_min_compile_time_secs"
        if jax.config.values[option] == _JAXS_WORTH_KEEPING:
            jax.config.update(option, machine.WORTH_KEEPING)
