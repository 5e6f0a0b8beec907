"""Read CIFAR-10 and CIFAR-100 from their Python batches, unpacked or in their archive."""

import functools
import io
import tarfile
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from jaxcl.data.dataset import Dataset, Origin, Split
from jaxcl.data.files import check_memory, first_file, open_to_load, reading
from jaxcl.data.readers import pickles

Contents = Mapping[str, tuple[str, bytes]]  # By a file's name: where it is from, and its bytes.


class Edition(NamedTuple):
    archive: str
    folder: str  # What the archive unpacks to.
    files: tuple[str, ...]  # The training batches, the test batch, and the class names.
    label: str

    def locate(self, folder: Path) -> Origin | None:
        for place in folder / self.folder, folder:
            if all(first_file(place, name) for name in self.files):
                read = functools.partial(self._load, _read_files, place)
                return Origin(place, [place / name for name in self.files], read, is_benchmark=True)
        path = first_file(
            folder, *(self.archive + suffix for suffix in (".tar.gz", ".tgz", ".tar"))
        )
        return self.locate_archive(path) if path else None

    def locate_archive(self, path: Path) -> Origin:
        return Origin(path, [path], lambda: self._load(_read_archive, path), is_benchmark=True)

    def _load(self, read: Callable[[Path, tuple[str, ...]], Contents], place: Path) -> Dataset:
        contents = read(place, self.files)
        *batches, (where, meta) = (contents[name] for name in self.files)
        with reading(where):
            (listed,) = pickles.entries(io.BytesIO(meta), f"{self.label}_names")
            names = tuple(map(pickles.text, listed))
        *train, test = (_batch(*batch, f"{self.label}s", len(names)) for batch in batches)
        joined = Split(np.concatenate([s.x for s in train]), np.concatenate([s.y for s in train]))
        return Dataset(joined, test, names)


CIFAR10 = Edition(
    "cifar-10-python",
    "cifar-10-batches-py",
    (*(f"data_batch_{i}" for i in range(1, 6)), "test_batch", "batches.meta"),
    "label",
)
CIFAR100 = Edition("cifar-100-python", "cifar-100-python", ("train", "test", "meta"), "fine_label")


def _read_files(folder: Path, names: tuple[str, ...]) -> Contents:
    contents = {}
    for name in names:
        with open_to_load(folder / name) as file:
            contents[name] = str(folder / name), file.read()
    return contents


def _read_archive(path: Path, names: tuple[str, ...]) -> Contents:
    """Read members into memory. Nothing is unpacked, so no name in an archive is a path."""
    contents = {}
    total = 0
    with reading(path), tarfile.open(path) as archive:
        for member in archive:
            total += member.size
            check_memory(path, total)
            name = PurePosixPath(member.name).name
            file = archive.extractfile(member) if member.isfile() and name in names else None
            if file:
                contents[name] = f"{name} in {path}", file.read()
        while archive.fileobj.read(2**20):  # The checksum of a gzip file comes last.
            pass
        for name in names:
            if name not in contents:
                raise ValueError(f"it has no file {name}")
    return contents


def _batch(where: str, content: bytes, key: str, classes: int) -> Split:
    with reading(where):
        x, y = map(np.asarray, pickles.entries(io.BytesIO(content), "data", key))
        if x.dtype != np.uint8 or y.ndim != 1 or x.shape != (len(y), 3072):
            raise ValueError(f"it has {y.size} labels for {x.dtype} pixels of shape {x.shape}")
        if not np.isin(y, np.arange(classes)).all():
            raise ValueError(f"it has labels outside 0 to {classes - 1}")
    return Split(x.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), y.astype(np.int32))
