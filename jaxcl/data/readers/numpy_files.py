"""Read an .npz file, or a folder of .npy files, whose inputs are memory-mapped."""

import math
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np

from jaxcl.data.dataset import Dataset, Origin
from jaxcl.data.files import check_memory, reading
from jaxcl.data.readers import arrays, pickles
from jaxcl.data.settings import Data

_TOO_LARGE = "If that is right, unzip it into a folder, whose .npy files are read as needed."


def locate_archive(path: Path, data: Data) -> Origin:
    def read() -> Dataset:
        with reading(path), zipfile.ZipFile(path) as archive:
            members = {member.filename.removesuffix(".npy"): member for member in archive.filelist}

            def get(name: str) -> np.ndarray:
                member = members[name]
                check_memory(f"{name} of {path}", member.file_size, _TOO_LARGE)
                with archive.open(member) as file:
                    objects = _objects(name, file, member.file_size)
                    file.seek(0)
                    return np.lib.format.read_array(file) if objects is None else objects

            return arrays.load(str(path), members, get, data.channels)

    return Origin(path, [path], read)


def locate_folder(folder: Path, kept: Sequence[Path], data: Data) -> Origin | None:
    files = {
        path.stem: path for path in kept if path.parent == folder and path.suffix.lower() == ".npy"
    }
    if not any(arrays.meaning(name) for name in files):
        return None

    def get(name: str) -> np.ndarray:
        with reading(path := files[name]), path.open("rb") as file:
            objects = _objects(name, file, path.stat().st_size)
            return np.load(path, mmap_mode="r") if objects is None else objects

    def read() -> Dataset:
        return arrays.load(str(folder), files, get, data.channels, lambda name: str(files[name]))

    return Origin(folder, list(files.values()), read, mapped=True)


def read_header(name: str, file: IO[bytes], size: int) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape, whether the order is Fortran's, and the type, checked against the file's size."""
    npy = np.lib.format
    version = npy.read_magic(file)
    read = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
    shape, fortran, dtype = read(file)
    claimed, held = math.prod(shape) * dtype.itemsize, size - file.tell()
    if claimed != held and not dtype.hasobject:
        raise ValueError(f"{name} claims {claimed:,} bytes of shape {shape}, and has {held:,}")
    return shape, fortran, dtype


def _objects(name: str, file: IO[bytes], size: int) -> np.ndarray | None:
    """Unpickle an array of objects, as pandas gives. None for any other array."""
    return np.asarray(pickles.load(file)) if read_header(name, file, size)[2].hasobject else None
