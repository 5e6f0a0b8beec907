"""Cache arrays that are computed from a data set, such as latents, beside the decoded data."""

import contextlib
import functools
import os
import shutil
import warnings
import zlib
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
            # Only the lock's holder may take up what a process that was killed has left.
            kept = contextlib.nullcontext(folder / "unfinished")
            with kept if locked else cache.scratch_in(folder) as scratch:
                _write_all(scratch, arrays, size)
                checksums.move_in(scratch, folder)
            shutil.rmtree(scratch, ignore_errors=True)
            for log in folder.glob(f"{scratch.name}-*"):
                log.unlink()
        return open_all()
    except OSError as error:
        reason = f"Cannot cache the {kind} in {root}: {error.strerror}. JAXCL_CACHE_DIR moves that."
        check_memory(f"The {kind}", size, reason)
        warnings.warn(reason, stacklevel=1)
        return {name: np.asarray(x) for name, x in arrays.items()}


def _write_all(folder: Path, arrays: Mapping[str, Inputs], size: int) -> None:
    folder.mkdir(exist_ok=True)
    cache.check_room(folder, size - sum(file.stat().st_size for file in folder.iterdir()))
    for name, x in arrays.items():
        _write_in_pieces(folder / f"{name}.npy", folder.with_name(f"{folder.name}-{name}"), x)
    for checksum_file in folder.glob("*.crc"):  # `move_in` makes them anew.
        checksum_file.unlink()


def _write_in_pieces(path: Path, log: Path, x: Inputs) -> None:
    """`log` has a checksum of each piece that was written, and those that match are kept."""
    path.touch()
    log.touch()
    with path.open("r+b") as file, log.open("r+b") as crcs:
        header = {"descr": x.dtype.str, "fortran_order": False, "shape": x.shape}
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, len(x), PIECE_ROWS):
            places, size = (
                (file.tell(), crcs.tell()),
                min(PIECE_ROWS, len(x) - start) * row_bytes(x),
            )
            if len(found := file.read(size)) < size or _crc(found) != crcs.read(4):
                piece = np.ascontiguousarray(x[start : start + PIECE_ROWS]).tobytes()
                for target, place, content in zip(
                    (file, crcs), places, (piece, _crc(piece)), strict=True
                ):
                    target.seek(place)
                    target.write(content)
                    target.flush()
        os.fsync(file.fileno())


def _crc(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4)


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
