"""List and open a data set's files, name one that is damaged, and note those left unread."""

import contextlib
import fnmatch
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import psutil
from rich.filesize import decimal

from jaxcl.data.dataset import Origin
from jaxcl.errors import InputError

_LITTER = "thumbs.db", "desktop.ini", "__macosx", "@eadir", "__pycache__", "icon\r"


def first_file(folder: Path, *names: str) -> Path | None:
    """Return the first of these files that exists."""
    return next((folder / name for name in names if os.path.isfile(folder / name)), None)


def listing(folder: Path) -> tuple[list[Path], list[Path]]:
    """List a folder's folders and files, without hidden ones and the likes of Thumbs.db."""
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
def open_to_load(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that is to be held in memory whole, and so must fit there."""
    with reading(path), path.open("rb") as file:
        check_memory(path, path.stat().st_size)
        yield file


def check_memory(what: Path | str, size: int, remedy: str = "Is it damaged?") -> None:
    """Refuse a size in bytes, such as a header claims, before it is allocated."""
    limit = psutil.virtual_memory().total // 2
    if size > limit:
        raise InputError(
            f"{what} would take {decimal(size)}, and the limit is half of this machine's memory, "
            f"{decimal(limit)}. {remedy}"
        )


def walk(folder: Path, depth: int = 64, above: frozenset[str] = frozenset()) -> Iterator[Path]:
    """Yield the files down to `depth` folders. Links are followed, but not round in a circle."""
    real = os.path.realpath(folder)
    if depth >= 0 and real not in above:
        folders, files = listing(folder)
        yield from files
        for inner in folders:
            yield from walk(inner, depth - 1, above | {real})


def matches(name: str, patterns: Sequence[str] | None) -> bool:
    """Tell whether a pattern names a column, or any stretch of a relative path, in any case."""
    path = f"/{name.lower()}/"
    return any(
        f"/{part}/" in path or fnmatch.fnmatchcase(path, f"*/{part}/*")
        for part in (pattern.lower().strip("/") for pattern in patterns or ())
    )


def drop_excluded(root: Path, files: Sequence[Path], exclude: Sequence[str] | None) -> list[Path]:
    return [f for f in files if not (exclude and matches(relative_name(root, f), exclude))]


def relative_name(root: Path, path: Path) -> str:
    return "/".join(path.parts[len(root.parts) :])


def note_unused(origin: Origin, root: Path, files: Sequence[Path]) -> Origin:
    """Add a note on those of `files` that `origin` does not read."""
    known = set(origin.files)
    left = [file for file in files if file not in known]
    if not left:
        return origin
    # One of each type, from each folder at the top.
    kinds = {(file.parts[len(root.parts)], file.suffix): file for file in reversed(left)}
    shown = ", ".join(relative_name(root, file) for file in sorted(kinds.values())[:12])
    note = f"Files in {root} that were left out: {len(left):,}, such as {shown}."
    return origin._replace(notes=(*origin.notes, note))
