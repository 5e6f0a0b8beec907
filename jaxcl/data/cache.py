"""Cache decoded data under its fingerprint, and memory-map it from there.

Each source has an entry that names the fingerprint, and is valid while its files keep their sizes
and times. Nothing is used before it has passed its checksum, and what fails is decoded again.
"""

import contextlib
import dataclasses
import errno
import hashlib
import json
import os
import shutil
import time
import uuid
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from rich.filesize import decimal

from jaxcl.data import checksums
from jaxcl.data.dataset import Dataset, Origin, Split
from jaxcl.data.files import check_memory, reading
from jaxcl.data.inputs import Inputs, block_rows, row_bytes
from jaxcl.data.summary import Summary
from jaxcl.utils import paths

_VERSION = 1  # Raise it when a reader would give other arrays or notes for the same files.
_ABANDONED_SECONDS = 24 * 3600
_TEXTS = "class_names", "domain_names", "notes", "feature_names"  # They are kept in the entry.


def load(
    origin: Origin, options: Any, prepare: Callable[[], Dataset], announce: Callable[[], None]
) -> Dataset:
    """Return `prepare()`, from the cache if possible.

    The result must depend on the origin's files and `options` alone. `announce` is called before
    any decoding.
    """
    root = paths.cache() / "decoded"
    entry, stamp = root / f"{key_of([str(origin.place), options])}.json", _stamp(origin)
    with unless_damaged():
        checksums.check_seal(about := json.loads(entry.read_bytes()), entry)
        if (about["entry"], about["stamp"]) == (entry.name, stamp):
            fingerprint, mean, std, *findings = about["summary"]
            summary = Summary(fingerprint, tuple(mean), tuple(std), *findings)
            if origin.mapped:
                return prepare().with_summary(summary)
            return _open_stored(root / fingerprint, about).with_summary(summary)
    announce()  # There is no entry, or it is out of date or damaged.
    dataset = prepare()
    try:
        root.mkdir(parents=True, exist_ok=True)
        dataset = dataset if origin.mapped else _store(root, dataset)
        about = {"entry": entry.name, "stamp": stamp, "summary": dataset.summary, **_texts(dataset)}
        if _stamp(origin) == stamp:
            _write_entry(entry, checksums.seal(about))
    except OSError as error:
        reason = f"Cannot cache the data in {root}: {error.strerror}. JAXCL_CACHE_DIR moves that."
        if not origin.mapped:
            check_memory(origin.place, dataset.input_bytes, reason)
            dataset = dataset.with_inputs(np.asarray)
        warnings.warn(reason, stacklevel=1)
    return dataset


@contextlib.contextmanager
def unless_damaged() -> Iterator[None]:
    """Leave the block if what it reads from the cache is missing or fails its checksum."""
    with contextlib.suppress(OSError, EOFError, BadZipFile, ValueError, KeyError, TypeError):
        try:
            yield
        except checksums.Damaged as error:
            warnings.warn(f"{error.strerror}, so it is made again.", stacklevel=1)


def check_room(root: Path, size: int) -> None:
    if size > shutil.disk_usage(root).free:
        raise OSError(errno.ENOSPC, f"it needs {decimal(size)}, and the disk has less")


def key_of(values: Any) -> str:
    return hashlib.sha256(json.dumps([_VERSION, values]).encode()).hexdigest()[:32]


def _stamp(origin: Origin) -> str:
    """A hash that changes whenever one of the origin's files does."""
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
    if 0 <= (age := time.time() - newest / 1e9) < tick:
        time.sleep(tick - age)
    return key_of(marks)


def _sample(path: Path, size: int) -> int:
    """A checksum of 256 evenly spread pages: of the whole of a small file."""
    checksum = 0
    with path.open("rb", buffering=0) as file:
        for start in range(0, size, max(4096, size // 256)):
            file.seek(start)
            checksum = zlib.crc32(file.read(4096), checksum)
    return checksum


def _texts(dataset: Dataset) -> dict[str, tuple[str, ...]]:
    return {key: getattr(dataset, key) for key in _TEXTS}


def _open_stored(folder: Path, about: dict[str, Any]) -> Dataset:
    def split(name: str) -> Split:
        with checksums.load(folder / f"{name}.npz") as columns:
            return Split(np.asarray(checksums.load(folder / f"{name}.npy")), **columns)

    texts = {key: tuple(about[key]) for key in _TEXTS}
    return Dataset(split("train"), split("test"), **texts)


def _store(root: Path, dataset: Dataset) -> Dataset:
    """Write the data set a block at a time, so that it need not fit in memory, and open it."""
    check_room(root, dataset.input_bytes)
    with scratch_in(root) as scratch:
        written: dict[str, Any] = {}
        for name, split in ("train", dataset.train), ("test", dataset.test):
            write_inputs(scratch / f"{name}.npy", split.x, block_rows(split.x))
            columns = {k: v for k, v in split._asdict().items() if k != "x" and v is not None}
            np.savez(scratch / f"{name}.npz", **columns)
            written[name] = split._replace(x=np.load(scratch / f"{name}.npy", "r"))
        summary = dataclasses.replace(dataset, **written).summary  # So as not to decode again.
        (folder := root / summary.fingerprint).mkdir(exist_ok=True)
        checksums.move_in(scratch, folder)  # A file that is there already is the same, or damaged.
    return _open_stored(folder, _texts(dataset)).with_summary(summary)


def write_inputs(path: Path, x: Inputs, piece: int) -> None:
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
def scratch_in(root: Path) -> Iterator[Path]:
    for folder in root.glob("partial-*"):  # Left by a kill.
        with contextlib.suppress(OSError):
            if time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(folder)
    (scratch := root / f"partial-{uuid.uuid4().hex}").mkdir()
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _write_entry(entry: Path, about: dict[str, Any]) -> None:
    """Replace an entry, and delete the arrays that it named unless another entry needs them."""
    earlier = _fingerprint(entry)
    with scratch_in(entry.parent) as scratch:
        (scratch / entry.name).write_text(json.dumps(about))
        (scratch / entry.name).replace(entry)
    if earlier and earlier not in map(_fingerprint, entry.parent.glob("*.json")):
        shutil.rmtree(entry.parent / earlier, ignore_errors=True)


def _fingerprint(entry: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        return bytes.fromhex(json.loads(entry.read_bytes())["summary"][0]).hex()
    return None
