"""Make domains from one data set, by rotating its images or permuting its pixels."""

import dataclasses
import math
from typing import Any

import numpy as np

from jaxcl.data.dataset import Dataset, Split
from jaxcl.data.inputs import Inputs, Lazy
from jaxcl.errors import InputError
from jaxcl.streams.purposes import StreamPurpose, generator
from jaxcl.streams.settings import Stream
from jaxcl.utils import bounds

_BYTES_PER_ROW = 48  # Its number, label, domain and cell, and their sorting.


def make_domains(dataset: Dataset, stream: Stream) -> Dataset:
    """Copy the data into each domain, lazily. The first copy is unchanged.

    The result keeps the fingerprint and the normalisation of the original.
    """
    if stream.scenario not in ("rotated", "permuted"):
        return dataset
    if stream.tasks * len(dataset.train.y) >= 2**27:
        raise InputError(
            f"stream.tasks is {stream.tasks}, and so many copies of the data would have over "
            f"{2**27:,} rows. Lower it or data.train_per_class."
        )
    bounds.check_tasks(stream.tasks, stream.tasks * dataset.classes)
    rows = len(dataset.train.y) + len(dataset.test.y)
    bounds.check_memory(
        f"The tables of {stream.tasks:,} copies of the data",
        stream.tasks * (_BYTES_PER_ROW * rows + 8 * math.prod(dataset.shape[:2])),
        "Lower stream.tasks or data.train_per_class.",
    )
    domains = range(stream.tasks)
    if stream.scenario == "permuted":
        places = math.prod(dataset.shape[:2])
        maps = [generator(0, StreamPurpose.PIXELS, d).permutation(places) for d in domains]
        maps[0] = np.arange(places)
        dataset = dataset if dataset.has_images else _standardise(dataset)
    elif dataset.has_images:
        maps = [_rotation(dataset.shape[0], dataset.shape[1], d * stream.rotation) for d in domains]
    else:
        raise InputError("stream.scenario=rotated needs images, and the data has feature vectors.")
    train, test = (_copies(split, maps) for split in (dataset.train, dataset.test))
    names = tuple(map(str, domains))
    copied = dataclasses.replace(dataset, train=train, test=test, domain_names=names)
    return copied.with_summary(dataset.summary)


def identity(dataset: Dataset, stream: Stream) -> list[Any]:
    """Return a cache key for the inputs that `make_domains` gives."""
    if stream.scenario in ("rotated", "permuted"):
        return [dataset.fingerprint, stream.scenario, stream.tasks, stream.rotation]
    return [dataset.fingerprint]


def _standardise(dataset: Dataset) -> Dataset:
    """Normalise first, as a feature's mean and deviation would not move with it when permuted."""
    mean, std = np.array(dataset.normalisation, np.float32)

    def scale(x: Inputs) -> Lazy:
        return Lazy(lambda rows: (x[rows] - mean) / std, np.arange(len(x)), x.shape[1:], mean.dtype)

    summary = dataset.summary._replace(mean=(0.0,), std=(1.0,))
    return dataset.with_inputs(scale).with_summary(summary)


def _rotation(height: int, width: int, degrees: float) -> np.ndarray:
    """Find the source of each of `[pixels]`, turned anticlockwise about the centre, or else -1."""
    y, x = np.mgrid[:height, :width] - (np.array([height, width])[:, None, None] - 1) / 2
    cos, sin = (round(f(math.radians(degrees)), 12) for f in (math.cos, math.sin))
    row = np.floor(x * sin + y * cos + height / 2).astype(int)
    column = np.floor(x * cos - y * sin + width / 2).astype(int)
    inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    return np.where(inside, row * width + column, -1).ravel()


def _copies(split: Split, maps: list[np.ndarray]) -> Split:
    x = split.x
    count = len(split.y)

    def read(rows: np.ndarray) -> np.ndarray:
        domain, original = np.divmod(rows, count)
        pixels = np.array(x[original]).reshape(len(rows), len(maps[0]), -1)
        for d in np.unique(domain):
            moved = np.take(pixels[domain == d], maps[d], axis=1)
            moved[:, maps[d] < 0] = 0
            pixels[domain == d] = moved
        return pixels.reshape(len(rows), *x.shape[1:])

    return Split(
        Lazy(read, np.arange(len(maps) * count), x.shape[1:], x.dtype),
        np.tile(split.y, len(maps)),
        group=None if split.group is None else np.tile(split.group, len(maps)),
        domain=np.repeat(np.arange(len(maps), dtype=np.int32), count),
    )
