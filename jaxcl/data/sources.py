"""Load `data.source`: find it, cut it down as the config says, check it and cache it."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable
from pathlib import Path

from jaxcl.data import cache, leaks
from jaxcl.data.dataset import Dataset, Origin
from jaxcl.data.files import matches
from jaxcl.data.readers import arrays, assembly, benchmarks, layouts
from jaxcl.data.readers.benchmarks import tfds
from jaxcl.data.readers.images import decoding
from jaxcl.data.settings import Arrays, Data, Reading
from jaxcl.errors import InputError, unknown
from jaxcl.utils import paths

NAMES = "digits", *benchmarks.BENCHMARKS
_FOR_PATHS = "layout", "label_column", "text_column", "exclude", "header", "decimal", "encoding"


def load(
    data: Data,
    data_dir: str | os.PathLike[str] | None = None,
    shown: bool = False,
    side: int | None = None,
) -> Dataset:
    """Read and check the data. All that is said of it is in its notes, and is warned of.

    `shown` reports downloading and decoding on standard error. `side` is that of the images that a
    pretrained network takes, at which larger image files are decoded.
    """
    source = data.source
    if source in NAMES and os.path.exists(str(source)) and paths.data(data_dir) != Path.cwd():
        warnings.warn(f"{source} is the benchmark. For the folder, write ./{source}.", stacklevel=1)
    if not is_own(data) or isinstance(source, Arrays):
        for name in _FOR_PATHS:
            if getattr(data, name) not in (None, ()):
                raise InputError(f"data.{name} is for a path, and data.source is {source}.")
    reading = Reading(**vars(data), network_side=None if source in NAMES else side)
    origin = locate(reading, data_dir, shown)
    place = str(origin.place)
    is_published = origin.is_benchmark or not is_own(data)
    options = vars(reading) | {"source": "" if is_own(data) else source, "signs": origin.signs}
    del options["encoder"]  # It bears only on the embeddings.

    def cached(stage: str, make: Callable[[bool], Dataset]) -> Dataset:
        return cache.load(origin, [options, stage], make, shown) if origin.files else make(True)

    dataset = whole = cached("read", functools.partial(_prepare, origin, data, is_published))
    repeats = leaks.find_repeats(whole, place, data)
    if repeats and (data.repeats == "drop" if data.repeats else not is_published):
        dataset = cached("distinct", lambda _: leaks.without_repeats(whole, place))
        repeats += " They were left out."
    if data.encoder and not dataset.text_columns:
        raise InputError(f"data.encoder is for sentences, and {place} has {dataset.noun}.")
    is_trusted = dataset.text_columns or matches("scales", data.trust)
    if dataset.summary.scales_differ and not is_trusted:
        raise InputError(
            f"In {place}, the test inputs' mean or deviation is far from the training inputs'. "
            "Scale both alike or, if they truly differ so, set data.trust=scales."
        )
    notes = tuple(dict.fromkeys(filter(None, [*origin.notes, *dataset.notes, repeats])))
    for note in notes:
        warnings.warn(note, stacklevel=1)
    return dataclasses.replace(dataset, notes=notes).with_summary(dataset.summary)


def _prepare(origin: Origin, data: Data, is_published: bool, is_new: bool) -> Dataset:
    place = str(origin.place)
    dataset = assembly.read_with_test_set(origin, data.split)
    if is_new and not (dataset.has_images or dataset.text_columns):
        leaks.check_columns(dataset, place, data)
    at_random = data.sample == "random" if data.sample else not is_published
    given = len(dataset.train.y)
    dataset = dataset.subset(data.classes, data.train_per_class, at_random)
    if len(dataset.train.y) < given and not is_published:  # A shipped experiment may have set it.
        limits = {name: getattr(data, name) for name in ("classes", "train_per_class")}
        settings = " and ".join(f"data.{name}={n}" for name, n in limits.items() if n)
        dataset = dataset.with_notes(
            f"With {settings}, only {len(dataset.train.y):,} of the {given:,} training "
            f"{dataset.noun} of {place} are used. None keeps all."
        )
    if data.image_size:
        dataset = dataset.with_inputs(functools.partial(decoding.resize, side=data.image_size))
    dataset.check(place)
    return dataset


def locate(data: Reading, data_dir: str | os.PathLike[str] | None, shown: bool) -> Origin:
    """Find the source's files, downloading or preparing them where that is possible."""
    if isinstance(data.source, Arrays):
        given = {name: array for name, array in data.source.arrays.items() if array is not None}
        return Origin(Path("the dict"), (), lambda: arrays.load("the dict", given, given.get, data))
    source = str(data.source)
    if source == "digits":
        return Origin(Path(source), (), benchmarks.digits)
    root = paths.data(data_dir)
    bucket = paths.data_bucket(data_dir)
    if "://" in source:
        paths.file_system(source)
        folder, _, name = source.rstrip("/").rpartition("/")
        if folder.endswith("/") or not (copy := paths.local_copy(folder, name)).exists():
            raise InputError(f"data.source is {source}, which is no file or folder in a bucket.")
        return layouts.locate(copy, data)
    if source in benchmarks.BENCHMARKS:
        if bucket:
            paths.local_copy(bucket, source)
        return benchmarks.locate(source, root, data.image_size, shown)
    if source.startswith("tfds:"):
        return tfds.locate(source.removeprefix("tfds:"), data_dir, data)
    path = Path(os.path.expanduser(source))
    if bucket and not (os.path.exists(path) or path.is_absolute() or ".." in path.parts):
        paths.local_copy(bucket, path.as_posix())
    for place in path.absolute(), root / path:
        if os.path.exists(place):
            return layouts.locate(place, data)
    if path.suffix or os.path.dirname(source):
        raise InputError(f"data.source is {source}, and there is nothing at {path.absolute()}.")
    raise unknown("data.source", source, [*NAMES, "tfds:NAME", "a path"])


def is_own(data: Data) -> bool:
    """Tell whether the source is the user's files or arrays, and not a published name."""
    return data.source not in NAMES and not str(data.source).startswith("tfds:")
