"""Arrays computed from a data set, such as latents, stored once beside the decoded data."""

import contextlib
import errno
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from jaxcl import folders
from jaxcl.data import cache
from jaxcl.data.files import check_memory
from jaxcl.data.inputs import Inputs, row_bytes


def load(
    kind: str, key: Any, arrays: Mapping[str, Inputs], waiting: Callable[[], None]
) -> dict[str, np.ndarray]:
    """`arrays`, which depend on `key` alone and are slow to read, from the cache.

    One process writes them. The others call `waiting` until it is done.
    """
    root = folders.cache() / "decoded"
    folder = root / f"{kind}-{cache.key_of(key)}"

    def opened() -> dict[str, np.ndarray] | None:
        with contextlib.suppress(OSError, EOFError, ValueError):
            return {n: np.asarray(np.load(folder / f"{n}.npy", mmap_mode="r")) for n in arrays}
        return None

    size = sum(len(x) * row_bytes(x) for x in arrays.values())
    if found := opened():
        return found
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _alone(folder / "lock", waiting) as locked:
            if found := opened():
                return found
            for leftover in folder.glob("partial-*") if locked else ():
                shutil.rmtree(leftover, ignore_errors=True)
            cache.check_room(root, size)
            with cache.scratch_in(folder) as scratch:
                for name, x in arrays.items():
                    cache.write_inputs(scratch / f"{name}.npy", x)
                for file in scratch.iterdir():
                    file.replace(folder / file.name)
        if found := opened():
            return found
        raise OSError(errno.ENOENT, "they were removed as soon as written")
    except OSError as error:
        reason = f"Cannot cache the {kind} in {root}: {error.strerror}. JAXCL_CACHE_DIR moves that."
        check_memory(f"The {kind}", size, reason)
        warnings.warn(reason, stacklevel=1)
        return {name: np.asarray(x) for name, x in arrays.items()}


@contextlib.contextmanager
def _alone(path: Path, waiting: Callable[[], None]) -> Iterator[bool]:
    """Gives False on a file system without locks, where work may be done twice."""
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
