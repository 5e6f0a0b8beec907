"""File operations that mean the same on a disk and in a bucket."""

import contextlib
import errno
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import fsspec
from etils import epath

from jaxcl.errors import InputError

AnyPath: TypeAlias = Path | epath.Path

_FILE_SYSTEMS = {"gs": "gcs", "s3": "s3", "az": "az"}  # Each scheme's name in fsspec.


def locate(path: str | os.PathLike[str]) -> AnyPath:
    """An absolute path. Only a URL goes to epath, which would take /gs/x on a disk for gs://x."""
    scheme, is_url, rest = os.fspath(path).partition("://")
    if not is_url:
        return Path(os.path.expanduser(path)).absolute()
    if scheme not in _FILE_SYSTEMS or not rest.strip("/"):
        raise InputError(f"{path} is neither a local path nor a gs://, s3:// or az:// bucket.")
    if set(rest) & set("[*?"):  # fsspec would delete by pattern.
        raise InputError(f"A path in a bucket cannot have [, * or ?, as {path} does.")
    try:
        fsspec.get_filesystem_class(_FILE_SYSTEMS[scheme])
    except ImportError as error:
        raise InputError(f"Cannot open {path}: {error}.") from error
    # A cached listing would hide other processes' locks and traces.
    fsspec.config.conf.setdefault(_FILE_SYSTEMS[scheme], {})["use_listings_cache"] = False
    return epath.Path(path)


def entries(folder: AnyPath) -> list[AnyPath]:
    """A bucket has no empty folders, so a missing one is empty. Never a glob: paths are text."""
    try:
        return [folder / name for name in sorted(path.name for path in folder.iterdir())]
    except (FileNotFoundError, NotADirectoryError):
        return []


def read(path: AnyPath) -> bytes | None:
    """None if there is no such file."""
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except Exception as error:  # A bucket's client has errors of its own.
        raise InputError(f"Cannot read {path}: {_reason(error)}.") from error


def write(path: AnyPath, content: bytes) -> None:
    """Readers see the old content or the new, whenever the process dies."""
    with writing(path):
        if not isinstance(path, Path):
            path.write_bytes(content)  # An object appears only once it is whole.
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
    """A file or a folder, which another process may be removing too."""
    with contextlib.suppress(FileNotFoundError):
        if not path.is_dir():
            path.unlink()
            return
        for entry in entries(path):
            remove(entry)
        if isinstance(path, Path):
            path.rmdir()


def copy(source: AnyPath, target: AnyPath) -> None:
    """A folder, between any two places."""
    for entry in entries(source):
        if entry.is_dir():
            copy(entry, target / entry.name)
        else:
            write(target / entry.name, entry.read_bytes())


def move(source: AnyPath, target: AnyPath) -> None:
    """A folder. In a bucket, nothing is removed until all has been copied."""
    with writing(target):
        if isinstance(source, Path):
            target.parent.mkdir(parents=True, exist_ok=True)
            source.rename(target)
        else:
            copy(source, target)
            remove(source)


@contextlib.contextmanager
def writing(path: AnyPath) -> Iterator[None]:
    """Name a failure to write. Orbax and the buckets' clients do not raise `OSError`."""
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


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error).partition("\n")[0][:300] or repr(error)
