"""File operations that work alike on a disk and in a bucket."""

import contextlib
import errno
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from etils import epath

from jaxcl.errors import InputError
from jaxcl.utils import buckets

# A URL is only named by epath. Its own reads would go through TensorFlow where that is installed.
AnyPath: TypeAlias = Path | epath.Path


def locate(path: str | os.PathLike[str]) -> AnyPath:
    """An absolute path. Only a URL goes to epath, which would take /gs/x on a disk for gs://x."""
    if "://" not in os.fspath(path):
        return Path(os.path.expanduser(path)).absolute()
    buckets.file_system(os.fspath(path))
    return epath.Path(path)


def exists(path: AnyPath) -> bool:
    return path.exists() if isinstance(path, Path) else _in_bucket("exists", path)


def is_folder(path: AnyPath) -> bool:
    return path.is_dir() if isinstance(path, Path) else _in_bucket("isdir", path)


def entries(folder: AnyPath) -> list[AnyPath]:
    """List a folder. A missing one is empty, as in a bucket. The path is never a glob pattern."""
    try:
        if isinstance(folder, Path):
            return [folder / name for name in sorted(os.listdir(folder))]
        prefix = str(folder).partition("://")[2] + "/"  # A listing may have the folder itself.
        keys = [key for key in _in_bucket("ls", folder, detail=False) if key.startswith(prefix)]
        names = {key.removeprefix(prefix).strip("/") for key in keys} - {""}
        return [folder / name for name in sorted(names)]
    except (FileNotFoundError, NotADirectoryError):
        return []


def read(path: AnyPath) -> bytes | None:
    """None if there is no such file."""
    try:
        # In one request: a size and then a range could be of two versions of the object.
        return path.read_bytes() if isinstance(path, Path) else _in_bucket("cat_file", path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except Exception as error:  # A bucket's client has errors of its own.
        raise InputError(f"Cannot read {path}: {_reason(error)}.") from error


def write(path: AnyPath, content: bytes) -> None:
    """Write atomically: readers see the old content or the new, whenever the process dies."""
    with writing(path):
        if not isinstance(path, Path):
            _in_bucket("pipe_file", path, content)  # An object appears only once it is whole.
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
        try:
            with temporary.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def remove(path: AnyPath) -> None:
    """Remove a file or a folder, which another process may be removing too."""
    with contextlib.suppress(FileNotFoundError):
        if not is_folder(path):
            path.unlink() if isinstance(path, Path) else _in_bucket("rm_file", path)
            return
        for entry in entries(path):
            remove(entry)
        if isinstance(path, Path):
            path.rmdir()


def copy(source: AnyPath, target: AnyPath) -> None:
    """Copy a folder between any two places."""
    for entry in entries(source):
        if is_folder(entry):
            copy(entry, target / entry.name)
        elif (content := read(entry)) is not None:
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


def _in_bucket(operation: str, path: AnyPath, *args: Any, **options: Any) -> Any:
    return getattr(buckets.file_system(str(path)), operation)(str(path), *args, **options)


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error).partition("\n")[0][:300] or repr(error)
