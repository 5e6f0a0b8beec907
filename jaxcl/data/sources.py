"""Load `data.source`: find it, cut it down as the config says, check it and cache it."""

import dataclasses
import os
import sys
import warnings
from pathlib import Path

from jaxcl.data import cache
from jaxcl.data.dataset import Dataset, Origin
from jaxcl.data.readers import arrays, layouts
from jaxcl.data.readers.benchmarks import catalog, digits, tfds
from jaxcl.data.readers.images import decoding
from jaxcl.data.settings import Arrays, Data
from jaxcl.errors import InputError, unknown
from jaxcl.utils import buckets, paths

NAMES = "digits", *catalog.BENCHMARKS


def load(
    data: Data, data_dir: str | os.PathLike[str] | None = None, shown: bool = False
) -> Dataset:
    """`shown` reports downloading and decoding on standard error. The data's notes are warnings."""
    source = data.source
    if source in NAMES and os.path.exists(str(source)) and paths.data(data_dir) != Path.cwd():
        warnings.warn(f"{source} is the benchmark. For the folder, write ./{source}.", stacklevel=1)
    if not is_own(data) or isinstance(source, Arrays):
        for name in ("layout", "label_column", "exclude"):
            if getattr(data, name):
                raise InputError(f"data.{name} is for a path, and data.source is {source}.")
    if isinstance(source, Arrays):
        place, given = "the dict", {k: v for k, v in source.arrays.items() if v is not None}
        dataset = _prepare(arrays.load(place, given, given.get, data.channels), data, place)
    elif source == "digits":
        place = "digits"
        dataset = _prepare(digits.load(), data, place)
    else:
        origin = locate(data, data_dir, shown)
        place = str(origin.place)
        dataset = cache.load(
            origin,
            vars(data) | {"source": "" if is_own(data) else source},
            lambda: _prepare(origin.read(), data, place),
            lambda: print(f"Reading {place}, once", file=sys.stderr) if shown else None,
        )
        notes = *origin.notes, *dataset.notes
        dataset = dataclasses.replace(dataset, notes=notes).with_summary(dataset.summary)
    for note in (*dataset.notes, *_findings(dataset, place, strict=source in NAMES)):
        warnings.warn(note, stacklevel=1)
    return dataset


def locate(data: Data, data_dir: str | os.PathLike[str] | None, shown: bool) -> Origin:
    """Find the source's files, downloading or preparing them where that is possible."""
    source, root = str(data.source), paths.data(data_dir)
    bucket = paths.data_bucket(data_dir)
    if "://" in source:
        buckets.file_system(source)
        folder, _, name = source.rstrip("/").rpartition("/")
        if folder.endswith("/") or not (copy := buckets.copy_of(folder, name)).exists():
            raise InputError(f"data.source is {source}, which is no file or folder in a bucket.")
        return layouts.locate(copy, data)
    if source in catalog.BENCHMARKS:
        if bucket:
            buckets.copy_of(bucket, source)
        return catalog.locate(source, root, data.image_size, shown)
    if source.startswith("tfds:"):
        return tfds.locate(source.removeprefix("tfds:"), data_dir, data.image_size)
    path = Path(os.path.expanduser(source))
    if bucket and not (os.path.exists(path) or path.is_absolute() or ".." in path.parts):
        buckets.copy_of(bucket, path.as_posix())
    for place in path.absolute(), root / path:
        if os.path.exists(place):
            return layouts.locate(place, data)
    if path.suffix or os.path.dirname(source):
        raise InputError(f"data.source is {source}, and there is nothing at {path.absolute()}.")
    raise unknown("data.source", source, [*NAMES, "tfds:NAME", "a path"])


def is_own(data: Data) -> bool:
    """Whether the source is the user's files or arrays, and not a published name."""
    return data.source not in NAMES and not str(data.source).startswith("tfds:")


def _prepare(dataset: Dataset, data: Data, place: str) -> Dataset:
    dataset = dataset.subset(data.classes, data.train_per_class)
    if side := data.image_size:
        dataset = dataset.with_inputs(lambda x: decoding.resize(x, side))
    dataset.check(place)
    return dataset


def _findings(dataset: Dataset, place: str, strict: bool) -> list[str]:
    """Warn of duplicates and of unlike scales. With `strict`, many duplicates are an error.

    Published data sets hold a few duplicates, and a table of coarse features may hold many.
    """
    summary, notes = dataset.summary, []
    for count, name, split in (
        (summary.repeats_in_train, "training", dataset.train),
        (summary.repeats_in_test, "test", dataset.test),
    ):
        noun = dataset.noun
        message = (
            f"In {place}, {count} of {len(split.y)} {name} {noun} repeat a training {noun[:-1]}"
        )
        if strict and count > len(split.y) / 10:
            raise InputError(f"{message}. Was a file copied under another's name?")
        if count > len(split.y) / 100:
            notes.append(f"{message}, which flatters the accuracies.")
    if summary.scales_differ:
        notes.append(
            f"In {place}, the test inputs' mean or deviation is far from the training inputs'. "
            "Were both scaled alike?"
        )
    return notes
