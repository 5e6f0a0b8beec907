"""CORe50's images, in a folder, a zip file or an .npz.

A frame is known by a number with the digits SSOOFFF: its session, object and frame.
"""

import functools
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from jaxcl.data.files import check_memory, first_file, listing, open_to_load, reading
from jaxcl.data.inputs import Inputs, select
from jaxcl.data.readers import pickles
from jaxcl.data.readers.arrays import read_header
from jaxcl.data.readers.images import decoding
from jaxcl.data.readers.images.decoding import File
from jaxcl.errors import InputError
from jaxcl.utils import paths

T = TypeVar("T")

_NAME = re.compile(r"(?:^|[/\\])C_([0-9]{2})_(0[1-9]|[1-4][0-9]|50)_([0-9]{3})\.(?:png|jpg)$")


class FoundFiles(NamedTuple, Generic[T]):
    files: Sequence[Path]
    read: Callable[[], T]


class Frames(NamedTuple):
    place: Path
    numbers: np.ndarray
    x: Inputs

    def inputs(self, wanted: np.ndarray) -> Inputs:
        order = np.argsort(self.numbers)
        return select(self.x, order[np.searchsorted(self.numbers, wanted, sorter=order)])


def number_of(path: str) -> int | None:
    match = _NAME.search(path)
    return int("".join(match.groups())) if match else None


def session_of(frame: Any) -> Any:
    return frame // 100_000


def object_of(frame: Any) -> Any:
    """Return a frame's object, from 1. Its class is one less."""
    return frame // 1000 % 100


def name_of(frame: int) -> str:
    session = session_of(frame)
    number = object_of(frame)
    return f"s{session}/o{number}/C_{session:02}_{number:02}_{frame % 1000:03}.png"


def locate_frames(folder: Path, side: int | None) -> FoundFiles[Frames] | None:
    for place in folder / "core50_128x128", folder / "core50_128x128" / "core50_128x128", folder:
        sessions = [inner for inner in listing(place)[0] if re.fullmatch(r"s[0-9]+", inner.name)]
        objects = [inner for session in sessions for inner in listing(session)[0]]
        files = [f for inner in objects for f in listing(inner)[1] if number_of(f.name)]
        if files:
            names = [file.name for file in files]
            return FoundFiles(files, functools.partial(_decode, place, names, files, side))
    archive = first_file(folder, "core50_128x128.zip")
    if archive:
        return FoundFiles([archive], lambda: _from_zip(archive, side))
    array = first_file(folder, "core50_imgs.npz")
    if array:
        paths_file = paths_beside(array)
        return FoundFiles([array, paths_file], lambda: _from_npz(array, paths_file))
    return None


def paths_beside(file: Path) -> Path:
    if not first_file(file.parent, "paths.pkl"):
        raise InputError(f"{file} needs CORe50's paths.pkl, which names the frames. Put it there.")
    return file.with_name("paths.pkl")


def read_paths(path: Path) -> np.ndarray:
    with open_to_load(path) as file:
        names = [pickles.text(name) for name in pickles.load(file)]
        numbers = [number_of(name) for name in names]
        if None in numbers:
            raise ValueError(f"{names[numbers.index(None)]!r} is no frame's name")
    return _distinct(path, numbers)


def _distinct(place: Path, listed: Sequence[int | None]) -> np.ndarray:
    numbers, counts = np.unique(np.array(listed, int), return_counts=True)
    if (counts > 1).any():
        raise InputError(f"{place} has {name_of(numbers[counts > 1][0])} more than once. Keep one.")
    return np.array(listed, int)


def _decode(place: Path, names: list[str], files: Sequence[File], side: int | None) -> Frames:
    numbers = _distinct(place, [number_of(name) for name in names])
    shape = decoding.common_shape(files[:1], side)[0]._replace(channels=3)
    return Frames(place, numbers, decoding.decode_lazily(files, shape, as_seen=False))


def _from_zip(path: Path, side: int | None) -> Frames:
    with reading(path):
        archive = zipfile.ZipFile(path)  # It closes when the frames have been read and are let go.
        members = [member for member in archive.filelist if number_of(member.filename)]
        if not members:
            raise ValueError("it holds no frames")
        check_memory(f"A frame of {path}", max(member.file_size for member in members))
    files = [
        decoding.Embedded(f"{member.filename} in {path}", functools.partial(archive.read, member))
        for member in members
    ]
    return _decode(path, [member.filename for member in members], files, side)


def _from_npz(path: Path, names: Path) -> Frames:
    """Unpack the frames to a temporary file, since their 8 GB are compressed and unsorted."""
    numbers = read_paths(names)
    with reading(path), zipfile.ZipFile(path) as archive, archive.open("x.npy") as packed:
        shape, fortran, dtype = read_header("x", packed, archive.getinfo("x.npy").file_size)
        if dtype != np.uint8 or fortran or len(shape) != 4 or shape[-1] != 3:
            raise ValueError(f"x is {dtype} of shape {shape}, not RGB images of bytes")
        if shape[0] != len(numbers):
            raise InputError(
                f"{path} has {shape[0]:,} frames, and {names} names {len(numbers):,}. "
                "Use fresh copies of both."
            )
        try:
            paths.cache().mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=paths.cache()) as unpacked:
                shutil.copyfileobj(packed, unpacked, 2**24)
                unpacked.flush()
                return Frames(path, numbers, np.memmap(unpacked, dtype, "r", shape=shape))
        except OSError as error:
            raise InputError(
                f"Cannot unpack {path} in {paths.cache()}: {error.strerror}. "
                "JAXCL_CACHE_DIR moves that."
            ) from error
