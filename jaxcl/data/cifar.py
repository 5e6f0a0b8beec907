"""CIFAR-10 and CIFAR-100 from their Python batches."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxcl.data import pickles
from jaxcl.data.dataset import Dataset, Split
from jaxcl.data.files import find, reading


def load_cifar10(folder: Path) -> Dataset:
    names = [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch", "batches.meta"]
    return _load([find(folder, f"cifar-10-batches-py/{n}", n) for n in names], "label")


def load_cifar100(folder: Path) -> Dataset:
    names = "train", "test", "meta"
    return _load([find(folder, f"cifar-100-python/{n}", n) for n in names], "fine_label")


def _load(paths: Sequence[Path], label: str) -> Dataset:
    *batches, meta = paths
    (names,) = _entries(meta, f"{label}_names")
    *train, test = (_read_batch(path, f"{label}s", len(names)) for path in batches)
    joined = Split(np.concatenate([s.x for s in train]), np.concatenate([s.y for s in train]))
    return Dataset(joined, test, tuple(map(pickles.text, names)))


def _entries(path: Path, *keys: str) -> list[Any]:
    with reading(path):
        content = pickles.load_dict(path)
        if missing := [key for key in keys if key not in content]:
            raise ValueError(f"it has no entry {missing[0]!r}")
        return [content[key] for key in keys]


def _read_batch(path: Path, key: str, classes: int) -> Split:
    pixels, labels = _entries(path, "data", key)
    with reading(path):
        x, y = np.asarray(pixels), np.asarray(labels)
        if x.dtype != np.uint8 or y.ndim != 1 or x.shape != (len(y), 3072):
            raise ValueError(f"it has {y.size} labels for {x.dtype} pixels of shape {x.shape}")
        if not np.isin(y, np.arange(classes)).all():
            raise ValueError(f"it has labels outside 0 to {classes - 1}")
    images = np.ascontiguousarray(x.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
    return Split(images, y.astype(np.int32))
