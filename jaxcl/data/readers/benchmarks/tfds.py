"""Read an image-classification set of TensorFlow Datasets. Only preparing one needs TensorFlow."""

import dataclasses
import functools
import importlib.util
import json
import os
import posixpath
import re
import struct
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jaxcl.data import downloads, labels
from jaxcl.data.dataset import Dataset, Origin
from jaxcl.data.files import first_file, listing, reading
from jaxcl.data.readers.assembly import assemble_images
from jaxcl.data.readers.images.decoding import Embedded
from jaxcl.data.readers.splits import TEST_NAMES
from jaxcl.data.settings import Reading
from jaxcl.errors import InputError, some
from jaxcl.utils import paths

Record = Callable[[], bytes]


def locate(name: str, data_dir: str | os.PathLike[str] | None, data: Reading) -> Origin:
    """Find or prepare a data set. `name` is as TFDS spells it: `dataset[/config][:version]`."""
    if not re.fullmatch(r"\w+(/\w[\w.=+-]*)?(:[\d*]+\.[\d*]+\.[\d*]+)?", name):
        raise InputError(f"tfds:{name} is not a TFDS name, such as tfds:emnist/letters.")
    default = os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    places = (data_dir, "tensorflow_datasets"), (data_dir, ""), (default, "")
    roots = [paths.data(folder) / within for folder, within in places]
    for (folder, within), root in zip(places, roots, strict=True):
        bucket = paths.data_bucket(folder)
        if bucket:
            paths.local_copy(bucket, posixpath.join(within, re.split("[/:]", name)[0]))
        prepared = _find_prepared(name, root)
        if prepared:
            break
    found = prepared or _prepare(name, roots)
    return Origin(found, listing(found)[1], lambda: _read(found, data))


def _find_prepared(name: str, root: Path) -> Path | None:
    """Find the newest prepared version. TFDS's own search would go online."""
    path, _, version = name.partition(":")
    parent = root / path
    about = first_file(parent, ".config/metadata.json")
    if about:
        with reading(about):
            parent /= json.loads(about.read_bytes())["default_config_name"]
    pattern = (version or "*.*.*").replace(".", r"\.").replace("*", r"\d+")
    versions = [f for f in listing(parent)[0] if re.fullmatch(pattern, f.name)]
    complete = [folder for folder in versions if first_file(folder, "dataset_info.json")]
    return max(complete, key=lambda folder: labels.natural_key(folder.name), default=None)


def _prepare(name: str, roots: list[Path]) -> Path:
    missing = f"tfds:{name} is not prepared in {', '.join(map(str, roots))}."
    if importlib.util.find_spec("tensorflow") is None:
        raise InputError(
            f"{missing} Preparing it needs TensorFlow, which the extra jaxcl[tfds] brings: in "
            'jaxcl\'s folder, pip install ".[tfds]". Or copy it from a machine that has it.'
        )
    if downloads.offline():
        raise InputError(f"{missing} JAXCL_OFFLINE forbids a download.")
    import tensorflow
    import tensorflow_datasets

    try:
        tensorflow.config.set_visible_devices([], "GPU")  # It would take the memory that JAX needs.
        builder = tensorflow_datasets.builder(name, data_dir=roots[0], file_format="array_record")
        _keys(f"tfds:{name}", builder.info)  # Before a download of what would then be refused.
        builder.download_and_prepare()
    except InputError:
        raise
    except Exception as error:
        lines = str(error).strip().splitlines() or [type(error).__name__]
        reason = " ".join([lines[0], *(line for line in lines[1:] if "Did you mean" in line)])
        raise InputError(f"{missing} TFDS could not prepare it: {reason}") from error
    return Path(builder.data_dir)


def _read(folder: Path, data: Reading) -> Dataset:
    from tensorflow_datasets import builder_from_directory

    with reading(folder):
        info = builder_from_directory(folder).info
    image, label = _keys(str(folder), info)
    if "train" not in info.splits:
        raise InputError(f"{folder} has no split named train, only {', '.join(info.splits)}.")
    files, y = _examples(info.splits["train"], image, label)
    images = {"train": files}
    columns = {"y_train": y}
    unused = [name for name in info.splits if name != "train"]
    for name in [name for name in TEST_NAMES if name in info.splits]:
        files, y = _examples(info.splits[name], image, label)
        if y.min() >= 0:  # A competition's test labels are withheld, as -1.
            images["test"] = files
            columns["y_test"] = y
            unused.remove(name)
            break
    dataset = assemble_images(folder, images, columns, data)
    if unused:
        dataset = dataset.with_notes(f"In {folder}, these splits are not used: {some(unused)}.")
    with reading(folder):
        names = tuple(info.features[label].int2str(int(name)) for name in dataset.class_names)
    return dataclasses.replace(dataset, class_names=names)


def _keys(where: str, info: Any) -> tuple[str, str]:
    """Return the names of the features that are the image and the label."""
    from tensorflow_datasets import features

    preferred = [*(info.supervised_keys or ()), "image", "label"]
    found: list[str] = []
    for kind in features.Image, features.ClassLabel:
        keys = [key for key, feature in info.features.items() if isinstance(feature, kind)]
        found += keys if len(keys) == 1 else [key for key in preferred if key in keys][:1]
    if len(found) != 2:
        raise InputError(
            f"{where} is no image-classification set with one image and one label: "
            f"its features are {', '.join(info.features)}."
        )
    return found[0], found[1]


def _examples(split: Any, image: str, label: str) -> tuple[list[Embedded], np.ndarray]:
    from tensorflow_datasets.proto import tf_example_pb2

    def feature(record: Record, key: str) -> Any:
        return tf_example_pb2.Example.FromString(record()).features.feature[key]

    def image_bytes(record: Record) -> bytes:
        return feature(record, image).bytes_list.value[0]

    files = []
    y = []
    for path, length in zip(map(Path, split.filepaths), split.shard_lengths, strict=True):
        with reading(path):
            records = _records(path) if length else []
            if len(records) != length:
                raise ValueError(f"it has {len(records)} records, not {length}")
            for number, record in enumerate(records):
                y.append(feature(record, label).int64_list.value[0])
                where = f"Record {number} of {path}"
                files.append(Embedded(where, functools.partial(image_bytes, record)))
    return files, np.array(y)


def _records(path: Path) -> list[Record]:
    if ".tfrecord" in path.name:
        return _tfrecords(path)
    if ".array_record" not in path.name:
        raise InputError(f"{path} is in neither of the formats array_record and tfrecord.")
    with _READING:
        count = _reader(path, path.stat().st_ctime_ns).num_records()
    return [functools.partial(_array_record, path, number) for number in range(count)]


_READING = threading.Lock()


@functools.lru_cache(maxsize=16)  # A data set may have more shards than a process may open files.
def _reader(path: Path, changed: int) -> Any:
    from array_record.python.array_record_module import ArrayRecordReader

    reader = ArrayRecordReader(str(path), "readahead_buffer_size:0")
    if not reader.ok():
        raise ValueError("it is not a whole array_record file")
    return reader


def _array_record(path: Path, number: int) -> bytes:
    with _READING:
        return _reader(path, path.stat().st_ctime_ns).read([number])[0]


def _tfrecords(path: Path) -> list[Record]:
    """Index TFDS's default format, which it reads only with TensorFlow.

    A record is its length in 8 bytes, a checksum of 4, the content, and another checksum.
    """

    def content(start: int, length: int) -> bytes:
        with path.open("rb") as file:
            file.seek(start)
            return file.read(length)

    records: list[Record] = []
    start = 0
    size = path.stat().st_size
    while start < size:
        (length,) = struct.unpack("<Q", content(start, 8))
        records.append(functools.partial(content, start + 12, length))
        start += 16 + length
        if start > size:
            raise ValueError("it ends within a record")
    return records
