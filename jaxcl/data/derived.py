"""Cache arrays that are computed from a data set, such as latents, beside the decoded data."""

import contextlib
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

PIECE_ROWS = 128  # The most that a kill loses.


def load(
    kind: str, key: Any, arrays: Mapping[str, Inputs], waiting: Callable[[], None]
) -> Mapping[str, Inputs]:
    """Return cached copies of `arrays`, which are slow to read and depend on `key` alone.

    One process writes them. The others call `waiting` until it is done.
    """
    root = paths.cache() / "decoded"
    folder = root / f"{kind}-{cache.key_of(key)}"

    def open_all() -> dict[str, Inputs]:
        return {name: np.asarray(checksums.load(folder / f"{name}.npy")) for name in arrays}

    size = sum(len(x) * row_bytes(x) for x in arrays.values())
    with cache.unless_damaged():
        return open_all()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _exclusive(folder / "lock", waiting) as locked:
            with contextlib.suppress(OSError, ValueError):
                return open_all()
            # Only the lock's holder may take up what a process that was killed has left.
            kept = contextlib.nullcontext(folder / "unfinished")
            with kept if locked else cache.scratch_in(folder) as scratch:
                scratch.mkdir(exist_ok=True)
                cache.check_room(scratch, size - sum(f.stat().st_size for f in scratch.iterdir()))
                for name, x in arrays.items():
                    cache.write_inputs(scratch / f"{name}.npy", x, PIECE_ROWS)
                checksums.move_in(scratch, folder)
            shutil.rmtree(scratch, ignore_errors=True)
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
