"""Make a data set of tables whose rows are its examples: features, images, or paths of images."""

import collections
import dataclasses
import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxcl.data.dataset import Dataset, Origin
from jaxcl.data.readers import splits
from jaxcl.data.readers.assembly import assemble, assemble_images
from jaxcl.data.readers.images import decoding
from jaxcl.data.readers.images.finder import Finder, check_listed_once
from jaxcl.data.readers.tables import csv_files, features, parquet
from jaxcl.data.readers.tables.table import IDS, Table
from jaxcl.data.settings import Data, Reading
from jaxcl.errors import InputError

Tables = Sequence[tuple[Table, list[str]]]  # Each with the split of each of its rows.


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (*csv_files.SUFFIXES, *parquet.SUFFIXES)


def read_table(path: Path, data: Data, head: bool = False) -> Table:
    reader = parquet if path.suffix.lower() in parquet.SUFFIXES else csv_files
    return reader.read(path, data, head)


def locate(place: Path, files: Mapping[Path, str], data: Reading, finder: Finder) -> Origin:
    """`files` maps each table's path to its split. Only a list of images is read at once."""
    if not read_table(next(iter(files)), data, head=True).file_column():
        return Origin(place, list(files), lambda: _dataset(place, _read_all(files, data), data))
    tables, listed = _read_all(files, data), []
    for table, in_splits in tables:
        if not table.file_column():
            raise InputError(f"{table.path} has no column of image files, as the other lists have.")
        # A list that is named on its own is all for training, whatever folder it is of.
        folder = splits.named_in(table.path.stem) if len(set(in_splits)) == 1 else None
        folders = [folder or split for split in in_splits]
        listed.append((table, finder.images(table, table.texts(table.label_column()), folders)))
    check_listed_once(listed)
    images = [image for _, own in listed for image in own]
    top = len(Path(os.path.commonpath(images)).parts)
    named = [splits.in_path(image.parts[top:]) for image in listed[0][1]]
    if data.split == "names":
        tables[0][1][:] = [split or "train" for split in named]
    origin = Origin(place, [*files, *images], lambda: _dataset(place, tables, data, images))
    return origin._replace(signs=[splits.NAMES_SIGN] if splits.divide(named) else [])


def _read_all(files: Mapping[Path, str], data: Data) -> Tables:
    tables = []
    for path, split in files.items():
        table = read_table(path, data)
        table.label_column()
        if table.frame.empty:
            raise InputError(f"{path} has no rows under its header.")
        is_open = data.split or "split" in table.kept or len(set(files.values())) == 1
        own = table.row_splits() if is_open and split == "train" else None
        tables.append((table, own or [split] * len(table.frame)))
    return tables


def _dataset(
    place: Path, tables: Tables, data: Reading, images: Sequence[decoding.File] = ()
) -> Dataset:
    first = tables[0][0]
    label, in_splits = first.label_column(), np.concatenate([own for _, own in tables])
    if "train" not in in_splits:
        raise InputError(f"{place} has no training rows.")
    chosen = splits.choose(set(in_splits))
    rows = {role: np.flatnonzero(in_splits == split) for role, split in chosen.items()}
    columns = {
        f"{field}_{role}": ids
        for role, split in chosen.items()
        for field, ids in _ids(tables, split, role == "train").items()
    }
    inputs = _input_columns([table for table, _ in tables])
    if inputs[0] in first.images:
        paths = [table.path for table, _ in tables]
        images = parquet.embedded_images(paths, first.spelling[inputs[0]])
    if images:
        files = {role: [images[row] for row in own.tolist()] for role, own in rows.items()}
        dataset = assemble_images(place, files, columns, data)
    else:
        x = np.concatenate([features.read(table, inputs) for table, _ in tables])
        dataset = assemble(str(place), {role: x[own] for role, own in rows.items()}, columns)
        if x.shape[1] == len(inputs):  # A column of lists has one name for many features.
            names = tuple(first.spelling[name] for name in inputs)
            dataset = dataclasses.replace(dataset, feature_names=names)
    notes = [note for table, _ in tables for note in table.notes]
    others = sorted(set(in_splits.tolist()) - set(chosen.values()))
    notes += [f"In {place}, the split {split!r} is not used." for split in others]
    known = {label, "split", *IDS, *inputs}
    if unused := [name for name in first.spelling if name not in known]:
        notes.append(f"In {place}, these columns are not used: {', '.join(unused)}.")
    dataset = dataclasses.replace(dataset, signs=tuple(first.signs()))
    return _with_names(dataset, first.class_names.get(label)).with_notes(*notes)


def _ids(tables: Tables, split: str, with_tasks: bool) -> dict[str, np.ndarray]:
    """Return one split's labels as "y", and such groups, domains and tasks as it has."""
    found = collections.defaultdict(list)
    for whole, in_splits in tables:
        table = dataclasses.replace(whole, frame=whole.frame[np.array(in_splits) == split])
        label = table.label_column()
        found["y"].append(table.cells(label))
        for name in (name for name in IDS if name in table.kept and name != label):
            if table.frame[name].notna().any() and (with_tasks or name != "task"):
                cells = table.texts(name) if name in table.class_names else table.cells(name)
                found[name].append(np.array(cells, object))
    return {field: np.concatenate(parts) for field, parts in found.items()}


def _input_columns(tables: Sequence[Table]) -> list[str]:
    """Return the column of images or of their paths, or else the columns of features."""
    import pandas

    first = tables[0]
    for table in (table for table in tables if table.class_names != first.class_names):
        raise InputError(f"{first.path} and {table.path} give their labels other class names.")
    holders = *first.images, first.file_column()
    pictures = [name for name in first.kept if name in holders]
    if len(pictures) > 1:
        raise InputError(
            f"{first.path} is ambiguous: its images could be in the column {pictures[0]} or "
            f"{pictures[1]}. Set data.exclude to the one that does not hold them."
        )
    if pictures:
        return pictures
    whole = dataclasses.replace(
        first,
        frame=pandas.concat([table.frame for table in tables]),
        spelling={name: name for table in tables for name in table.spelling},
    )
    others = {whole.label_column(), *IDS, *whole.split_columns()}
    others.add((first.data.split or "").lower().partition("=")[0])
    inputs = features.choose(whole, [name for name in whole.kept if name not in others])
    for table, name in itertools.product(tables, inputs):
        if name not in table.spelling:
            raise InputError(
                f"{table.path} lacks the column {name}, which another table has. If that is no "
                f"feature, set data.exclude={name}."
            )
    if not inputs:
        raise InputError(f"{first.path} has labels, but no column of features or images.")
    return inputs


def _with_names(dataset: Dataset, names: list[str] | None) -> Dataset:
    """Name the classes, in published order. A repeated name, as ImageNet's crane, gets a number."""
    if names is None:
        return dataset
    counts = collections.Counter(names)
    pairs = [(names[int(number)], number) for number in dataset.class_names]
    distinct = (name if counts[name] == 1 else f"{name} ({number})" for name, number in pairs)
    return dataclasses.replace(dataset, class_names=tuple(distinct))
