"""Write a file so that it appears whole or not at all."""

import contextlib
import os
import shutil
import uuid
from pathlib import Path


def write(path: Path, content: bytes) -> None:
    """Write so that readers see the old content or the new, whenever the process dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with temporary.open("wb") as file:
            with contextlib.suppress(OSError):  # A file that was made private stays so.
                shutil.copymode(path, temporary)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
