"""CRC-32 checksums: of a cached file, kept beside it, and of JSON, kept within it."""

import errno
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxcl.utils import atomic

_BLOCK = 2**16


class BadChecksum(OSError):
    """What was read is not what was written."""

    def __init__(self, reason: str):
        super().__init__(errno.EIO, reason)


def seal(about: Mapping[str, Any]) -> dict[str, Any]:
    """Add a checksum of the other entries."""
    content = {key: value for key, value in about.items() if key != "crc32"}
    return content | {"crc32": zlib.crc32(json.dumps(content).encode())}


def check_seal(about: Mapping[str, Any], source: object) -> None:
    if about["crc32"] != seal(about)["crc32"]:
        raise BadChecksum(f"{source} does not match its checksum")


def move_in(scratch: Path, folder: Path) -> None:
    """Move all files of `scratch` to `folder`, each with its checksums."""
    for written in list(scratch.glob("*.npy")):
        atomic.write(folder / f"{written.name}.crc", _checksums(written, folder))
        written.replace(folder / written.name)


def load(path: Path) -> np.ndarray:
    """Check an .npy file, and memory-map it."""
    if path.with_name(f"{path.name}.crc").read_bytes() != _checksums(path, path.parent):
        raise BadChecksum(f"{path} does not match its checksums")
    return np.asarray(np.load(path, mmap_mode="r"))


def _checksums(file: Path, folder: Path) -> bytes:
    # The name is in each checksum, so that an intact file in another's place fails.
    start = zlib.crc32(f"{folder.name}/{file.name}".encode())
    with file.open("rb") as content:
        blocks = iter(lambda: content.read(_BLOCK), b"")
        return np.array([zlib.crc32(block, start) for block in blocks], "<u4").tobytes()
