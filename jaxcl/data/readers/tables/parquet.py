"""Parquet files: their columns, the images within them, and Hugging Face's class names."""

import contextlib
import functools
import json
import re
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxcl.data.files import check_memory, reading
from jaxcl.data.readers.images.decoding import Embedded
from jaxcl.errors import InputError

_HELD_BYTES = 2**28


class Schema(NamedTuple):
    """Columns go by their names in lower case."""

    spelling: dict[str, str]
    images: list[str]
    class_names: dict[str, list[str]]  # Of the columns that are a ClassLabel.
    rows: int


@contextlib.contextmanager
def open_file(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    with reading(path), path.open("rb") as content:
        yield pyarrow.parquet.ParquetFile(content)


def schema(path: Path) -> Schema:
    with open_file(path) as file:
        arrow = file.schema_arrow
        spelling = {name.strip().lower(): name for name in arrow.names}
        if len(spelling) < len(arrow.names):
            raise InputError(f"{path} has two columns whose names differ only in case, if at all.")
        about = json.loads((arrow.metadata or {}).get(b"huggingface", "{}"))
        features = about.get("info", {}).get("features") or {}
        return Schema(
            spelling,
            [name for name, field in spelling.items() if _holds_files(arrow.field(field).type)],
            {
                name: features[field]["names"]
                for name, field in spelling.items()
                if isinstance(features.get(field), dict) and "names" in features[field]
            },
            file.metadata.num_rows,
        )


def read_frame(path: Path, columns: Sequence[str]) -> Any:
    """A DataFrame, with its columns' names in lower case."""
    spelling = schema(path).spelling
    with open_file(path) as file:
        table = file.read([spelling[name] for name in columns])
        check_memory(path, 3 * table.nbytes, "Save it as .npy files.")
        return table.rename_columns(list(columns)).to_pandas(ignore_metadata=True)


def first_row(path: Path) -> dict[str, Any]:
    """The first row's cells, by their columns' names in lower case."""
    with open_file(path) as file:
        rows: list[Any] = next((batch.to_pylist() for batch in file.iter_batches(1)), [])
    return {name.strip().lower(): cell for row in rows for name, cell in row.items()}


def embedded_images(paths: Sequence[Path], column: str) -> list[Embedded]:
    """Each row's image. They are asked for nearly in order, so a few row groups are held."""
    groups = []
    for path in paths:
        with open_file(path) as file:
            groups += [(path, i, file.metadata.row_group(i)) for i in range(file.num_row_groups)]
    largest, lock = max(about.total_byte_size for *_, about in groups), threading.Lock()
    check_memory(f"A row group of {paths[0]}", 2 * largest, "Write smaller row groups.")

    @functools.lru_cache(max(2, _HELD_BYTES // max(1, largest)))
    def cells(path: Path, group: int) -> list[Any]:
        name = schema(path).spelling[column]
        with open_file(path) as file:
            return file.read_row_group(group, [name])[0].to_pylist()

    def content(where: str, path: Path, group: int, row: int) -> bytes:
        with lock:
            cell = cells(path, group)[row]
        if not (found := cell["bytes"] if isinstance(cell, dict) else cell):
            raise InputError(
                f"{where} holds no image, at most its path. Save the table with the images in it, "
                "or list their paths in a CSV file."
            )
        return found

    files, start = [], dict.fromkeys(paths, 0)
    for path, group, about in groups:
        for row in range(about.num_rows):
            where = f"{path}, row {start[path] + row}"
            files.append(Embedded(where, functools.partial(content, where, path, group, row)))
        start[path] += about.num_rows
    return files


def check_shards(paths: Sequence[Path], split: str) -> None:
    for path in paths:
        if (match := re.search(r"\d+-of-(\d+)", path.name)) and int(match[1]) != len(paths):
            raise InputError(
                f"{path.parent} has {len(paths)} of the {int(match[1])} Parquet files of {split}."
            )


def _holds_files(kind: Any) -> bool:
    from pyarrow import types

    if types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return types.is_binary(kind) or types.is_large_binary(kind)
