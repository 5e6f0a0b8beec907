"""Read CIFAR-10 and CIFAR-100 from their Python batches, unpacked or in their archive."""

import io
import tarfile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from jaxcl.data.dataset import Dataset, Origin, Split
from jaxcl.data.files import check_memory, first_file, open_to_load, reading
from jaxcl.data.readers import pickles

Content = tuple[str, bytes]  # Where a file is from, and its bytes.


class Edition(NamedTuple):
    archive: str
    folder: str  # What the archive unpacks to.
    files: tuple[str, ...]  # The training batches, the test batch, and the class names.
    label: str

    def locate(self, path: Path) -> Origin | None:
        """Find the batches in a folder, or else their archive, which `path` may also be."""
        for place in path / self.folder, path:
            if all(first_file(place, name) for name in self.files):
                return self._origin(place, [place / name for name in self.files])
        if path.is_file() and path.name.startswith(self.archive):
            return self._origin(path, [path])
        archive = first_file(path, *(self.archive + end for end in (".tar.gz", ".tgz", ".tar")))
        return self._origin(archive, [archive]) if archive else None

    def _origin(self, place: Path, files: list[Path]) -> Origin:
        return Origin(place, files, lambda: self._read(place, files), is_benchmark=True)

    def _read(self, place: Path, files: list[Path]) -> Dataset:
        contents = _read_archive(place, self.files) if place.is_file() else map(_read_file, files)
        *batches, (where, meta) = contents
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


def _read_file(path: Path) -> Content:
    with open_to_load(path) as file:
        return str(path), file.read()


def _read_archive(path: Path, names: tuple[str, ...]) -> list[Content]:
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
    return [contents[name] for name in names]


def _batch(where: str, content: bytes, key: str, classes: int) -> Split:
    with reading(where):
        x, y = map(np.asarray, pickles.entries(io.BytesIO(content), "data", key))
        if x.dtype != np.uint8 or y.ndim != 1 or x.shape != (len(y), 3072):
            raise ValueError(f"it has {y.size} labels for {x.dtype} pixels of shape {x.shape}")
        if not np.isin(y, np.arange(classes)).all():
            raise ValueError(f"it has labels outside 0 to {classes - 1}")
    return Split(x.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), y.astype(np.int32))
