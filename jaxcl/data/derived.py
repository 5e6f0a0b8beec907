"""Cache arrays that are computed from a data set, such as latents, beside the decoded data."""

import contextlib
import functools
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from jaxcl.data import cache, checksums
from jaxcl.data.files import check_memory
from jaxcl.data.inputs import Inputs, row_bytes
from jaxcl.utils import paths


def load(
    kind: str,
    key: Any,
    arrays: Mapping[str, Inputs],
    waiting: Callable[[], None],
    check_all: bool = False,
) -> Mapping[str, Inputs]:
    """Return cached copies of `arrays`, which are slow to read and depend on `key` alone.

    One process writes them. The others call `waiting` until it is done. Unless `check_all`, large
    ones are checked only as they are read.
    """
    root = paths.cache() / "decoded"
    folder = root / f"{kind}-{cache.key_of(key)}"

    def rebuild(name: str) -> Inputs:
        return load(kind, key, arrays, waiting, check_all=True)[name]

    def open_all() -> dict[str, Inputs]:
        repairs = {name: None if check_all else functools.partial(rebuild, name) for name in arrays}
        return {name: checksums.array(folder / f"{name}.npy", repairs[name]) for name in arrays}

    size = sum(len(x) * row_bytes(x) for x in arrays.values())
    with cache.unless_damaged():
        return open_all()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _exclusive(folder / "lock", waiting) as locked:
            with contextlib.suppress(OSError, ValueError):
                return open_all()
            for leftover in folder.glob("partial-*") if locked else ():
                shutil.rmtree(leftover, ignore_errors=True)
            cache.check_room(root, size)
            with cache.scratch_in(folder) as scratch:
                for name, x in arrays.items():
                    cache.write_inputs(scratch / f"{name}.npy", x)
                checksums.move_in(scratch, folder)
        return open_all()
    except OSError as error:
        reason = f"Cannot cache the {kind} in {root}: {error.strerror}. JAXCL_CACHE_DIR moves that."
        check_memory(f"The {kind}", size, reason)
        warnings.warn(reason, stacklevel=1)
        return {name: np.asarray(x) for name, x in arrays.items()}


@contextlib.contextmanager
def _exclusive(path: Path, waiting: Callable[[], None]) -> Iterator[bool]:
    """Hold a file lock. Yields False on a file system without locks, where work may be repeated."""
    lock = filelock.FileLock(path)
    try:
        while not lock.is_locked:
            try:
                lock.acquire(timeout=1)
            except filelock.Timeout:
                waiting()
            except (NotImplementedError, OSError):
                break
        yield lock.is_locked
    finally:
        lock.release()
