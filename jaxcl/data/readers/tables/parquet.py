"""Parquet files: their columns, the images within them, and Hugging Face's class names."""

import contextlib
import functools
import json
import re
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxcl.data.files import check_memory, reading
from jaxcl.data.readers.images.decoding import Embedded
from jaxcl.data.readers.tables.table import TableFile
from jaxcl.data.settings import Data
from jaxcl.errors import InputError

SUFFIXES = ".parquet", ".pq"
_HELD_BYTES = 2**28


@contextlib.contextmanager
def open_file(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    with reading(path), path.open("rb") as content:
        yield pyarrow.parquet.ParquetFile(content)


def read(path: Path, data: Data, head: bool = False) -> TableFile:
    """Read all its rows, or with `head` the first few, but for their images."""
    with open_file(path) as file:
        arrow = file.schema_arrow
        spelling = {name.strip().lower(): name for name in arrow.names}
        if len(spelling) < len(arrow.names):
            raise InputError(f"{path} has two columns whose names differ only in case, if at all.")
        about = json.loads((arrow.metadata or {}).get(b"huggingface", "{}"))
        features = about.get("info", {}).get("features") or {}
        kinds = {name: features.get(own) or {} for name, own in spelling.items()}
        class_names = {name: kind["names"] for name, kind in kinds.items() if "names" in kind}
        images = [name for name, own in spelling.items() if _holds_files(arrow.field(own).type)]
        wanted = [own for name, own in spelling.items() if name not in images]
        rows = (head and next(file.iter_batches(64, columns=wanted), None)) or file.read(wanted)
        check_memory(path, 3 * rows.nbytes, "Save it as .npy files.")
        frame = rows.to_pandas(ignore_metadata=True)
    frame = frame.rename(columns=lambda name: name.strip().lower()).rename_axis("row")
    return TableFile(path, data, frame, spelling, (), images, class_names)


def embedded_images(paths: Sequence[Path], column: str) -> list[Embedded]:
    """Return each row's image. They are read nearly in order, so a few row groups are held."""
    groups = {}
    for path in paths:
        with open_file(path) as file:
            groups[path] = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
    largest = max(group.total_byte_size for own in groups.values() for group in own)
    lock = threading.Lock()
    check_memory(f"A row group of {paths[0]}", 2 * largest, "Write smaller row groups.")

    @functools.lru_cache(max(2, _HELD_BYTES // max(1, largest)))
    def cells(path: Path, group: int) -> list[Any]:
        with open_file(path) as file:
            return file.read_row_group(group, [column])[0].to_pylist()

    def content(where: str, path: Path, group: int, row: int) -> bytes:
        with lock:
            cell = cells(path, group)[row]
        found = cell["bytes"] if isinstance(cell, dict) else cell
        if not found:
            raise InputError(
                f"{where} holds no image, at most its path. Save the table with the images in it, "
                "or list their paths in a CSV file."
            )
        return found

    files = []
    for path, own in groups.items():
        places = ((i, row) for i, group in enumerate(own) for row in range(group.num_rows))
        for number, place in enumerate(places):
            where = f"{path}, row {number}"
            files.append(Embedded(where, functools.partial(content, where, path, *place)))
    return files


def check_shards(paths: Sequence[Path], split: str) -> None:
    for path in paths:
        match = re.search(r"\d+-of-(\d+)", path.name)
        if match and int(match[1]) != len(paths):
            raise InputError(
                f"{path.parent} has {len(paths)} of the {int(match[1])} Parquet files of {split}."
            )


def _holds_files(kind: Any) -> bool:
    from pyarrow import types

    if types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return types.is_binary(kind) or types.is_large_binary(kind)
