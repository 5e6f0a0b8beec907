"""Read tables that hold the examples themselves: features in CSV or Parquet, images in Parquet."""

import collections
import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxcl.data.dataset import Dataset, Origin
from jaxcl.data.readers.assembly import assemble
from jaxcl.data.readers.images import image_files
from jaxcl.data.readers.tables import csv_files, feature_tables, parquet, table_columns
from jaxcl.data.readers.tables.table_columns import IDS
from jaxcl.data.settings import Data
from jaxcl.errors import InputError


class _Table(NamedTuple):
    ids: dict[str, np.ndarray]  # The columns label, split, group, domain and task that it has.
    inputs: list[str]  # The columns of its features, or that of its images.
    features: Callable[[list[str]], np.ndarray] | None  # In the order given. None for images.
    class_names: list[str] | None
    unused: list[str]
    spelling: dict[str, str]  # Of each column in the file.


def locate(place: Path, files: Mapping[Path, str], data: Data) -> Origin:
    """`files` maps each table's path to its split."""
    return Origin(place, list(files), lambda: _dataset(place, files, data))


def is_labelled(path: Path, data: Data) -> bool:
    """A competition's test table has no column of labels, or has -1 all down it."""
    if not csv_files.is_parquet(path):
        return csv_files.find_header(path, table_columns.label_names(data)) is not None
    schema = parquet.schema(path)
    candidates = *table_columns.label_names(data), *schema.class_names
    if not (found := [name for name in candidates if name in schema.spelling]):
        return False
    column = parquet.read_frame(path, found[:1])[found[0]]
    return not (column.isna() | (column == -1)).all()


def _dataset(place: Path, files: Mapping[Path, str], data: Data) -> Dataset:
    is_split = len(set(files.values())) > 1
    read = {path: _table(path, data, is_split) for path in files}
    path, first = next(iter(read.items()))
    for other, table in read.items():
        _check_alike(path, first, other, table)
    splits = [
        split if split != "train" or "split" not in table.ids else table.ids["split"][row]
        for split, table in zip(files.values(), read.values(), strict=True)
        for row in range(len(table.ids["label"]))
    ]
    unused = (name for table in read.values() for name in table.unused)
    chosen, notes = table_columns.partition_rows(place, splits, unused)
    columns = {}
    for split, rows in chosen.items():
        for column, field in table_columns.fields(split).items():
            parts = [t.ids.get(column, np.full(len(t.ids["label"]), None)) for t in read.values()]
            values = np.concatenate(parts)[rows]
            if any(value is not None for value in values):
                columns[f"{field}_{split}"] = values
    if first.features is None:
        every = parquet.embedded_images(list(files), first.inputs[0])
        pictures = {split: [every[row] for row in rows] for split, rows in chosen.items()}
        dataset = image_files.dataset(place, pictures, columns, data.image_size)
    else:
        x = np.concatenate([t.features(first.inputs) for t in read.values() if t.features])
        dataset = assemble(str(place), {split: x[rows] for split, rows in chosen.items()}, columns)
        if x.shape[1] == len(first.inputs):  # A column of lists has one name for many features.
            features = tuple(first.spelling[name] for name in first.inputs)
            dataset = dataclasses.replace(dataset, feature_names=features)
    return _with_names(dataset, first.class_names).with_notes(*notes)


def _table(path: Path, data: Data, is_split: bool) -> _Table:
    """`is_split` if the files' names give a test set."""
    schema = parquet.schema(path) if csv_files.is_parquet(path) else None
    header = None if schema else header_of(path, data)
    spelling = dict(zip(header.names, header.spelling, strict=True)) if header else {}
    every = list(spelling := schema.spelling if schema else spelling)
    kept = table_columns.drop_excluded(every, data)
    coded = schema.class_names if schema else {}
    label = _label(path, kept, [name for name in kept if name in coded], data)
    ids = {"label": label} | {n: n for n in ("split", *IDS) if n in kept and n != label}
    rest = [name for name in kept if name not in ids.values()]
    pictures = [name for name in rest if schema and name in schema.images]
    inputs = pictures or [n for n in rest if not feature_tables.numbers_rows(n) and n not in coded]
    if len(pictures) > 1:
        raise InputError(
            f"{path} is ambiguous: its images could be in the column {pictures[0]} or "
            f"{pictures[1]}. Set data.exclude to the one that does not hold them."
        )
    # A second column of splits matters only if it would be a feature.
    doubted = [n for n in kept if n and n != label and n not in pictures]
    if is_split or "split" in ids:
        doubted = [n for n in doubted if n == "split" or n in inputs]
    if header:
        frame = feature_tables.read_text(path, header, list(ids.values()))
    else:
        frame = parquet.read_frame(path, list(dict.fromkeys([*ids.values(), *doubted])))
    cells = {n: coded.get(n) or _texts(frame[n]) for n in doubted}
    if split := table_columns.split_column(path, cells):
        ids = {key: name for key, name in ids.items() if name != split} | {"split": split}
        inputs = [name for name in inputs if name != split]
    inputs = [n for n in inputs if pictures or not table_columns.repeats_label(frame, n, label)]
    if not inputs:
        raise InputError(f"{path} has labels, but no column of features or images.")

    def where(row: int) -> str:
        return f"{path}, {'line' if header else 'row'} {frame.index[row]}"

    found = {key: _ids(frame[name], coded.get(name), key, where) for key, name in ids.items()}
    return _Table(
        {key: column for key, column in found.items() if column is not None},
        inputs,
        None if pictures else lambda order: feature_tables.features(frame[order], where),
        coded.get(label),
        [name or "(no name)" for name in every if name not in (*ids.values(), *inputs)],
        spelling,
    )


def _texts(column: feature_tables.Frame) -> list[str]:
    """The cells as text, only if they could be a split: a table may have thousands of columns."""
    if column.dtype.kind != "O" and not table_columns.names_split(column.name):
        return []
    if column.empty or isinstance(column.iloc[0], np.ndarray | dict):
        return []
    return [str(cell) for cell in column.astype(object).where(column.notna(), "")]


def header_of(path: Path, data: Data) -> csv_files.Header:
    if header := csv_files.find_header(path, table_columns.label_names(data)):
        return header
    cells = csv_files.widest_line(path)
    if len(cells) > 1 and 2 * sum(map(csv_files.is_number, cells)) < len(cells):
        raise table_columns.no_label(path, cells, data)
    raise InputError(
        f"{path} has no header with a column named {data.label_column or 'label'}, and no lines "
        "of an image's path and its label. A table needs a first line that names its columns."
    )


def _label(path: Path, columns: list[str], coded: list[str], data: Data) -> str:
    """Hugging Face marks its columns of classes, whatever their names."""
    coded = [name for name in coded if name not in ("split", *IDS)]
    if not coded or data.label_column:
        return table_columns.label(path, columns, data)
    if "label" in columns or len(coded) == 1:
        return "label" if "label" in columns else coded[0]
    raise InputError(
        f"{path} is ambiguous: its labels could be in the column {' or '.join(coded)}. "
        "Set data.label_column to one."
    )


def _ids(
    column: feature_tables.Frame, names: list[str] | None, key: str, where: Callable[[int], str]
) -> np.ndarray | None:
    """None for an empty column, as that of tasks is in a test table."""
    values = column.to_numpy(object)
    missing = column.isna().to_numpy() | column.isin(csv_files.SPREADSHEET_ERRORS).to_numpy()
    if key in IDS and missing.all():
        return None
    if names is not None:
        missing = missing | ~column.isin(range(len(names))).to_numpy()
    if key == "task":  # Test rows need none, and `assemble` reports a training row without.
        return np.array([None if gap else task for gap, task in zip(missing, values, strict=True)])
    for row in np.flatnonzero(missing)[:1]:
        only = "" if column.isna().iloc[row] else f", only {values[row]}"
        raise InputError(f"{where(row)} has no {key}{only}.")
    if names is not None and key != "label":
        values = np.array(names, object)[values.astype(int)]
    if key == "split":
        return np.array([table_columns.parse_split(where(i), str(v)) for i, v in enumerate(values)])
    return values


def _check_alike(path: Path, first: _Table, other: Path, table: _Table) -> None:
    for name in sorted(set(first.inputs) ^ set(table.inputs))[:1]:
        has, lacks = (path, other) if name in first.inputs else (other, path)
        raise InputError(
            f"{has} has the column {name}, which {lacks} lacks. If that is no feature, set "
            f"data.exclude={name}."
        )
    if first.class_names != table.class_names:
        raise InputError(f"{path} and {other} give their labels' numbers other class names.")


def _with_names(dataset: Dataset, names: list[str] | None) -> Dataset:
    """Name the classes, in published order. A repeated name, as ImageNet's crane, gets a number."""
    if names is None:
        return dataset
    counts = collections.Counter(names)
    pairs = [(names[int(number)], number) for number in dataset.class_names]
    distinct = (name if counts[name] == 1 else f"{name} ({number})" for name, number in pairs)
    return dataclasses.replace(dataset, class_names=tuple(distinct))
