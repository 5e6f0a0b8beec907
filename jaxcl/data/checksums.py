"""CRC-32 checksums: of each block of a cached file, kept beside it, and of JSON, kept within it.

A small array is checked whole when it is opened, and a large one as each block is first read.
"""

import errno
import json
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxcl.data.inputs import Inputs, Lazy, row_bytes

_BLOCK = 2**16
_CHECKED_AT_ONCE = 2**28  # Bytes.


class Damaged(OSError):
    """What was read is not what was written."""

    def __init__(self, reason: str):
        super().__init__(errno.EIO, reason)


def seal(about: Mapping[str, Any]) -> dict[str, Any]:
    """Add a checksum of the other entries."""
    content = {key: value for key, value in about.items() if key != "crc32"}
    return content | {"crc32": zlib.crc32(json.dumps(content).encode())}


def check_seal(about: Mapping[str, Any], source: object) -> None:
    if about["crc32"] != seal(about)["crc32"]:
        raise Damaged(f"{source} does not match its checksum")


def move_in(scratch: Path, folder: Path) -> None:
    """Move all files of `scratch` to `folder`, each with its checksums."""
    for written in list(scratch.iterdir()):
        blocks = _Blocks(written, folder)
        _checksum_file(written).write_bytes(blocks.checksums(range(blocks.count)).tobytes())
    for written in list(scratch.iterdir()):
        written.replace(folder / written.name)


def check(path: Path) -> None:
    _CheckedFile(path).check_all()


def array(path: Path, rebuild: Callable[[], Inputs] | None) -> Inputs:
    """Memory-map an .npy file. If damage shows only later, `rebuild()` takes its place.

    Without `rebuild`, all of it is checked now.
    """
    file = _CheckedFile(path)
    if rebuild is None or len(file.content) <= _CHECKED_AT_ONCE:
        file.check_all()
        return np.asarray(np.load(path, mmap_mode="r"))
    file.check(np.array([0, file.count - 1]))  # The header, and the length.
    mapped = np.asarray(np.load(path, mmap_mode="r"))
    header, size = len(file.content) - mapped.nbytes, row_bytes(mapped)
    replacement: Inputs | None = None

    def read(rows: np.ndarray) -> np.ndarray:
        nonlocal replacement
        if replacement is None:
            try:
                file.check(_blocks_of(header + rows * size, size))
                return mapped[rows]
            except Damaged:
                replacement = rebuild()
        return replacement[rows]

    return Lazy(read, np.arange(len(mapped)), mapped.shape[1:], mapped.dtype)


class _Blocks:
    def __init__(self, file: Path, folder: Path):
        self.content = np.asarray(np.memmap(file, np.uint8, "r"))
        self.count = -(-len(self.content) // _BLOCK)
        # The name is in the checksum, so that an intact file in another's place fails.
        self._start = zlib.crc32(f"{folder.name}/{file.name}".encode())

    def checksums(self, blocks: Iterable[int]) -> np.ndarray:
        pieces = (self.content.data[i * _BLOCK : (i + 1) * _BLOCK] for i in blocks)
        return np.array([zlib.crc32(piece, self._start) for piece in pieces], "<u4")


class _CheckedFile(_Blocks):
    def __init__(self, path: Path):
        super().__init__(path, path.parent)
        self._path, self._expected = path, np.fromfile(_checksum_file(path), "<u4")
        if len(self._expected) != self.count:
            raise Damaged(f"{path} is not as long as it was")
        self._passed = np.zeros(self.count, bool)

    def check(self, blocks: np.ndarray) -> None:
        due = np.unique(blocks[~self._passed[blocks]])
        if (self.checksums(due.tolist()) != self._expected[due]).any():
            raise Damaged(f"{self._path} does not match its checksums")
        self._passed[due] = True

    def check_all(self) -> None:
        self.check(np.arange(self.count))


def _blocks_of(starts: np.ndarray, size: int) -> np.ndarray:
    """The blocks that hold any of the `size` bytes from each start, with repeats."""
    within = np.append(np.arange(0, size, _BLOCK), size - 1)
    return ((starts[:, None] + within) // _BLOCK).ravel()


def _checksum_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.crc")
