"""Finding a data set's files, and naming the one that is damaged."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from jaxcl.errors import InputError


class MissingFile(InputError):
    """`sources.load` adds how to get the data."""


def find(folder: Path, *names: str) -> Path:
    """The first of these files that exists."""
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise MissingFile(f"Looked for {' or '.join(str(folder / name) for name in names)}.")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Decoders raise all kinds of errors on a damaged file. Users get one, with the file's name."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except PermissionError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:
        raise InputError(f"{path} is damaged: {error}. Replace it with a fresh copy.") from error
