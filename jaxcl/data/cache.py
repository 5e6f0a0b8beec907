"""Cache decoded data and what is computed from it, such as latents, and memory-map them.

Nothing is used before it has passed its checksum, and what fails is made again.
"""

import contextlib
import hashlib
import json
import os
import shutil
import sys
import time
import uuid
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from rich.filesize import decimal

from jaxcl.data import checksums
from jaxcl.data.dataset import Dataset, Origin, Split, Summary
from jaxcl.data.files import check_memory, reading
from jaxcl.data.inputs import Inputs, block_rows, row_bytes
from jaxcl.utils import atomic, paths

_VERSION = 2  # Raise it when a reader would give other arrays or notes for the same files.
_TEXTS = "class_names", "domain_names", "notes", "feature_names", "text_columns"


def folder_for(kind: str, key: Any) -> Path:
    return paths.cache() / "decoded" / f"{kind}-{_hash(key)}"


def load(origin: Origin, options: Any, prepare: Callable[[bool], Dataset], shown: bool) -> Dataset:
    """Return `prepare(is_new)`, which must depend on the origin's files and `options` alone.

    Mapped files get no copy, so they are prepared on each load, but are new only on the first.
    """
    folder = folder_for("data", [str(origin.place), options]) / _stamp(origin)
    with _unless_damaged():
        about = json.loads((folder / "about.json").read_bytes())
        checksums.check_seal(about, folder)
        fingerprint, mean, std, *findings = about["summary"]
        texts = {key: tuple(about[key]) for key in _TEXTS}
        arrays = _open(folder, about["arrays"])
        dataset = _dataset(arrays, texts) if arrays else prepare(False)
        return dataset.with_summary(Summary(fingerprint, tuple(mean), tuple(std), *findings))
    if shown:
        print(f"Reading {origin.place}, once", file=sys.stderr)
    dataset = prepare(True)
    for outdated in set(folder.parent.glob("*")) - {folder}:
        shutil.rmtree(outdated, ignore_errors=True)
    arrays = {
        f"{name}.{field}": array
        for name, split in dataset.splits.items()
        for field, array in split._asdict().items()
        if array is not None and not origin.mapped
    }
    texts = {key: getattr(dataset, key) for key in _TEXTS}
    if arrays:
        dataset = _dataset(store("data", folder, arrays), texts)
    about = {"arrays": list(arrays), "summary": dataset.summary, **texts}
    with contextlib.suppress(OSError):
        atomic.write(folder / "about.json", json.dumps(checksums.seal(about)).encode())
    return dataset


def store(
    kind: str,
    folder: Path,
    arrays: Mapping[str, Inputs],
    piece: int | None = None,
    waiting: Callable[[], None] = lambda: None,
) -> Mapping[str, np.ndarray]:
    """Return copies in `folder` of arrays that are slow to read. A kill loses `piece` rows.

    One process writes them. The others call `waiting` until it is done.
    """
    with _unless_damaged():
        return _open(folder, arrays)
    size = sum(len(x) * row_bytes(x) for x in arrays.values())
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _exclusive(folder / "lock", waiting) as locked:
            with contextlib.suppress(OSError, ValueError):
                return _open(folder, arrays)
            # Only the lock's holder may take up what a process that was killed has left.
            scratch = folder / ("unfinished" if locked else uuid.uuid4().hex)
            scratch.mkdir(exist_ok=True)
            if size > shutil.disk_usage(folder).free + sum(map(os.path.getsize, scratch.iterdir())):
                raise OSError(f"it needs {decimal(size)}, and the disk has less")
            for name, x in arrays.items():
                _write(scratch / f"{name}.npy", x, piece or block_rows(x))
            for written in list(scratch.glob("*.npy")):
                atomic.write(folder / f"{written.name}.crc", _checksums(written, folder))
                written.replace(folder / written.name)
            shutil.rmtree(scratch, ignore_errors=True)
        return _open(folder, arrays)
    except OSError as error:
        cause = error.strerror or error
        reason = f"Cannot cache the {kind} in {folder}: {cause}. JAXCL_CACHE_DIR moves it."
        check_memory(f"The {kind}", size, reason)
        warnings.warn(reason, stacklevel=1)
        return {name: np.asarray(x) for name, x in arrays.items()}


def _open(folder: Path, names: Iterable[str]) -> dict[str, np.ndarray]:
    """Check the .npy files with these names, and memory-map them."""
    files = {name: folder / f"{name}.npy" for name in names}
    for file in files.values():
        if file.with_suffix(".npy.crc").read_bytes() != _checksums(file, folder):
            raise checksums.BadChecksum(f"{file} does not match its checksums")
    return {name: np.asarray(np.load(file, mmap_mode="r")) for name, file in files.items()}


def _checksums(file: Path, folder: Path) -> bytes:
    # The name is in each checksum, so that an intact file in another's place fails.
    start = zlib.crc32(f"{folder.name}/{file.name}".encode())
    with file.open("rb") as content:
        blocks = iter(lambda: content.read(2**16), b"")
        return np.array([zlib.crc32(block, start) for block in blocks], "<u4").tobytes()


def _dataset(arrays: Mapping[str, Any], texts: Mapping[str, Any]) -> Dataset:
    train, test = ([arrays.get(f"{s}.{f}") for f in Split._fields] for s in ("train", "test"))
    return Dataset(Split._make(train), Split._make(test), **texts)


@contextlib.contextmanager
def _unless_damaged() -> Iterator[None]:
    """Leave the block if what it reads from the cache is missing or fails its checksum."""
    with contextlib.suppress(OSError, EOFError, ValueError, KeyError, TypeError):
        try:
            yield
        except checksums.BadChecksum as error:
            warnings.warn(f"{error}, so it is made again.", stacklevel=1)


def _hash(values: Any) -> str:
    return hashlib.sha256(json.dumps([_VERSION, values]).encode()).hexdigest()[:32]


def _stamp(origin: Origin) -> str:
    """Hash the marks of the origin's files, so that the result changes whenever one does."""
    marks = []
    for path in origin.files:
        with reading(path):
            status = path.stat()
            # Writing through a memory map that is still open need not change a file's times.
            sample = _sample(path, status.st_size) if origin.mapped else 0
        marks.append((str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns, sample))
    # An edit within one tick of the file system's clock would leave no mark, so let it pass.
    newest = max(mark[3] for mark in marks)
    tick = 0.02 if newest % 10**9 else 2.0
    age = time.time() - newest / 1e9
    if 0 <= age < tick:
        time.sleep(tick - age)
    return _hash(marks)


def _sample(path: Path, size: int) -> int:
    """Checksum 256 evenly spread pages of a file, which are the whole of a small one."""
    checksum = 0
    with path.open("rb", buffering=0) as file:
        for start in range(0, size, max(4096, size // 256)):
            file.seek(start)
            checksum = zlib.crc32(file.read(4096), checksum)
    return checksum


def _write(path: Path, x: Inputs, piece: int) -> None:
    """Write an .npy file `piece` rows at a time, going on from what a killed process left."""
    path.touch()
    with path.open("r+b") as file:
        header = {"descr": x.dtype.str, "fortran_order": False, "shape": x.shape}
        np.lib.format.write_array_header_1_0(file, header)
        # Each piece is on the disk before the next begins, so only the last can be damaged.
        kept = max(0, path.stat().st_size - file.tell() - 1) // (piece * row_bytes(x)) * piece
        file.seek(kept * row_bytes(x), os.SEEK_CUR)
        for start in range(kept, len(x), piece):
            file.write(np.ascontiguousarray(x[start : start + piece]).data)
            file.flush()
            os.fsync(file.fileno())


@contextlib.contextmanager
def _exclusive(path: Path, waiting: Callable[[], None]) -> Iterator[bool]:
    """Hold a file lock. Yield False on a file system without locks, where work may be repeated."""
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
