"""Mini-ImageNet from Ravi and Larochelle's three CSV files and a folder of images."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from jaxcl.data.dataset import Dataset, Split
from jaxcl.data.files import find, reading
from jaxcl.data.tables import read_columns
from jaxcl.errors import InputError

SIZE = 84


def load(folder: Path, classes: int | None = None) -> Dataset:
    """Merge the three few-shot splits; the last sixth of each class is then its test set.

    Classes and files are sorted by name, so the order of the rows does not matter. Only the first
    `classes` are decoded.
    """
    files = _files_by_class(folder)
    _check_complete(folder, files)
    names = sorted(files)[:classes]
    train, test = [], []
    for label, name in enumerate(names):
        rows = [(file, label) for file in sorted(files[name])]
        cut = len(rows) - len(rows) // 6
        train += rows[:cut]
        test += rows[cut:]
    return Dataset(_decode(folder, train), _decode(folder, test), tuple(names))


def _files_by_class(folder: Path) -> dict[str, list[str]]:
    files: dict[str, list[str]] = {}
    listed: dict[str, str] = {}
    for path in [find(folder, f"{split}.csv") for split in ("train", "val", "test")]:
        rows = read_columns(path, "filename", "label")
        if not rows:
            raise InputError(f"{path} lists no images.")
        for line, (file, label) in rows:
            where = f"{path}, line {line}"
            if "/" in file or "\\" in file:
                raise InputError(f"{where}: {file!r} must be the bare name of a file in images/.")
            if file in listed:
                raise InputError(f"{where}: {file} is already listed in {listed[file]}.")
            listed[file] = where
            files.setdefault(label, []).append(file)
    return files


def _check_complete(folder: Path, files: dict[str, list[str]]) -> None:
    """A list that was cut short still parses. One that was reduced on purpose stays regular."""
    sizes = {name: len(listed) for name, listed in files.items()}
    rarest, most = min(sizes, key=sizes.__getitem__), max(sizes.values())
    even, whole = sizes[rarest] == most, len(sizes) == 100
    found = f"The CSV files in {folder} list {len(sizes)} classes of up to {most} images"
    if not even:
        found += f", with only {sizes[rarest]} of class {rarest!r}"
    found += ". Mini-ImageNet has 100 classes of equal size."
    if sizes[rarest] < 6:
        raise InputError(f"{found} A class needs at least 6. Is a label misspelt?")
    if not even and not whole:
        raise InputError(f"{found} Is a file cut short?")
    if not even or not whole:
        warnings.warn(found, stacklevel=2)


def _decode(folder: Path, rows: list[tuple[str, int]]) -> Split:
    paths = [find(folder, f"images/{file}") for file, _ in rows]
    x = np.empty((len(rows), SIZE, SIZE, 3), np.uint8)
    with ThreadPoolExecutor() as pool:
        for row, image in enumerate(pool.map(_read_image, paths)):
            x[row] = image
    return Split(x, np.array([label for _, label in rows], np.int32))


def _read_image(path: Path) -> np.ndarray:
    with reading(path), Image.open(path) as image:
        return np.asarray(image.convert("RGB").resize((SIZE, SIZE), Image.Resampling.BILINEAR))
