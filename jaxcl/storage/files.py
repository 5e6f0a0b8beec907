"""File operations that work alike on a disk and in a bucket, through fsspec."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import fsspec
from etils import epath

from jaxcl.errors import InputError
from jaxcl.utils import atomic, paths

# A URL is only named by epath. Its own reads would go through TensorFlow where that is installed.
AnyPath: TypeAlias = Path | epath.Path


def locate(path: str | os.PathLike[str]) -> AnyPath:
    """Make a path absolute, or check a bucket's URL."""
    if "://" not in os.fspath(path):
        return paths.absolute(path)  # epath would take /gs/x on a disk for gs://x.
    paths.file_system(path)
    return epath.Path(path)


def exists(path: AnyPath) -> bool:
    return paths.file_system(path).exists(str(path))


def is_folder(path: AnyPath) -> bool:
    return paths.file_system(path).isdir(str(path))


def entries(folder: AnyPath) -> list[AnyPath]:
    """List a folder. A missing one is empty, as in a bucket. The path is never a glob pattern."""
    try:
        keys = paths.file_system(folder).ls(str(folder), detail=False)
    except (FileNotFoundError, NotADirectoryError):
        return []
    # A listing may have the folder itself.
    prefix = fsspec.core.strip_protocol(str(folder)).rstrip("/") + "/"
    names = {key.removeprefix(prefix).strip("/") for key in keys if key.startswith(prefix)}
    return [folder / name for name in sorted(names - {""})]


def read(path: AnyPath) -> bytes | None:
    """Read a file, or return None if there is none."""
    try:
        # In one request: a size and then a range could be of two versions of the object.
        return paths.file_system(path).cat_file(str(path))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except Exception as error:  # A bucket's client has errors of its own.
        raise InputError(f"Cannot read {path}: {_reason(error)}.") from error


def write(path: AnyPath, content: bytes) -> None:
    """Write atomically: readers see the old content or the new, whenever the process dies."""
    with writing(path):
        if isinstance(path, Path):
            atomic.write(path, content)
        else:
            paths.file_system(path).pipe_file(str(path), content)  # It appears only once whole.


def remove(path: AnyPath) -> None:
    """Remove a file or a folder, which another process may be removing too."""
    with writing(path), contextlib.suppress(FileNotFoundError):
        if is_folder(path):
            paths.file_system(path).rm(str(path), recursive=True)
        else:  # A lock, say. S3's `rm` would not report a refusal.
            paths.file_system(path).rm_file(str(path))


def copy(source: AnyPath, target: AnyPath) -> None:
    """Copy a folder between any two places."""
    for entry in entries(source):
        if is_folder(entry):
            copy(entry, target / entry.name)
        elif (content := read(entry)) is not None:  # It may have gone since the listing.
            write(target / entry.name, content)


def move(source: AnyPath, target: AnyPath) -> None:
    """Move a folder. In a bucket, nothing is removed until all has been copied."""
    with writing(target):
        if isinstance(source, Path):
            target.parent.mkdir(parents=True, exist_ok=True)
            source.rename(target)
        else:
            copy(source, target)
            remove(source)


@contextlib.contextmanager
def writing(path: AnyPath) -> Iterator[None]:
    """Turn a failure to write into an `InputError`. Orbax and buckets do not raise `OSError`."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
            raise InputError(
                f"The disk or your quota is full, so {path} was not written. What was saved "
                "before is intact: free some space, and the same command goes on from there."
            ) from error
        raise InputError(
            f"Cannot write to {path}: {_reason(error)}. Mend that and repeat the command, "
            "or choose another place."
        ) from error


@contextlib.contextmanager
def decoding(path: AnyPath, remedy: str = "Replace it with a fresh copy.") -> Iterator[None]:
    """Turn whatever decoding a damaged file raises into an `InputError` that names the file."""
    try:
        yield
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(f"{path} asks for more memory than there is. Is it damaged?") from error
    except Exception as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else _reason(error)
        raise InputError(f"{path} is damaged ({reason}). {remedy}") from error


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error).partition("\n")[0][:300] or repr(error)
