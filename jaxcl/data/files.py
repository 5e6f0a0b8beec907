"""List and open a data set's files, with errors that name the one that is damaged or too large."""

import contextlib
import gzip
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

import psutil
from rich.filesize import decimal

from jaxcl.errors import InputError

_LITTER = "thumbs.db", "desktop.ini", "__macosx", "@eadir", "__pycache__", "icon\r"


def first(folder: Path, *names: str) -> Path | None:
    """The first of these files that exists."""
    return next((folder / name for name in names if os.path.isfile(folder / name)), None)


def listing(folder: Path) -> tuple[list[Path], list[Path]]:
    """Its folders and its files, without hidden ones and the likes of Thumbs.db."""
    if not os.path.isdir(folder):
        return [], []
    with reading(folder), os.scandir(folder) as scan:
        found = [e for e in scan if not e.name.startswith(".") and e.name.lower() not in _LITTER]
        # A pipe would block whoever opens it. A broken link is a missing file, and is reported.
        found = [e for e in found if e.is_dir() or e.is_file() or not os.path.exists(e)]
        found.sort(key=lambda entry: entry.name)
        folders = [folder / entry.name for entry in found if entry.is_dir()]
        files = [folder / entry.name for entry in found if not entry.is_dir()]
    return folders, files


@contextlib.contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Turn whatever a decoder raises on a damaged file into an `InputError` that names the file."""
    try:
        yield
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(f"{path} asks for more memory than there is. Is it damaged?") from error
    except (PermissionError, FileNotFoundError, IsADirectoryError) as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:
        reason = str(error).rstrip(".") or type(error).__name__
        raise InputError(f"{path} is damaged: {reason}. Replace it with a fresh copy.") from error


@contextlib.contextmanager
def open_unzipped(path: Path) -> Iterator[IO[bytes]]:
    """Open a file, gzipped or not, whatever its name: browsers may unpack one and keep the name."""
    with reading(path), path.open("rb") as file:
        is_gzip = file.peek(2)[:2] == b"\x1f\x8b"
        yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_gzip else file


@contextlib.contextmanager
def open_to_load(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that is to be held in memory whole, and so must fit there."""
    with reading(path), path.open("rb") as file:
        check_memory(path, path.stat().st_size)
        yield file


def check_memory(what: Path | str, size: int, remedy: str = "Is it damaged?") -> None:
    """Call with the bytes that a header claims, before allocating them."""
    if size > (limit := psutil.virtual_memory().total // 2):
        raise InputError(
            f"{what} would take {decimal(size)}, and the limit is half of this machine's memory, "
            f"{decimal(limit)}. {remedy}"
        )
