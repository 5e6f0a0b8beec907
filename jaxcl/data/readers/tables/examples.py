"""Make a data set of tables whose rows are examples: features, sentences, images, or their paths.

Of a folder's tables or lists, one is chosen for training and one for testing.
"""

import collections
import dataclasses
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxcl.data import texts
from jaxcl.data.dataset import Dataset, Origin
from jaxcl.data.files import relative_name
from jaxcl.data.inputs import select
from jaxcl.data.readers import splits
from jaxcl.data.readers.assembly import assemble, assemble_images
from jaxcl.data.readers.images import decoding
from jaxcl.data.readers.images.finder import ImageFinder, check_listed_once
from jaxcl.data.readers.tables import csv_files, json_lines, parquet
from jaxcl.data.readers.tables.table import (
    IDS,
    TableFile,
    choose_features,
    has_sentences,
    read_features,
)
from jaxcl.data.settings import Data, Reading
from jaxcl.errors import InputError

Tables = Sequence[tuple[TableFile, list[str]]]  # Each with the split of each of its rows.
FilesBySplit = dict[str, list[Path]]
_BEFORE_NUMBER = "|".join((*splits.TRAIN_NAMES, *splits.TEST_NAMES, "data"))
# Writers may add a hash to the number, and Spark its codec too.
_SHARD = re.compile(
    rf"(?:\d+-of-|^|(?<![a-z])(?:part|shard|chunk)[-_.]?|({_BEFORE_NUMBER})[-_.])\d+"
    r"(?:-[0-9a-f]{8}[-0-9a-f]*)?(?:\.[a-z]\w*)*$"
)


_READERS = {kind: own for own in (csv_files, json_lines, parquet) for kind in own.SUFFIXES}


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _READERS


def read_table(path: Path, data: Data, head: bool = False) -> TableFile:
    return _READERS.get(path.suffix.lower(), csv_files).read(path, data, head)


def locate(place: Path, files: Mapping[Path, str], data: Reading, finder: ImageFinder) -> Origin:
    """Take the tables that `files` maps to their splits. Only a list of images is read at once."""
    if not read_table(next(iter(files)), data, head=True).file_column():
        return Origin(place, list(files), lambda: _dataset(place, _read_all(files, data), data))
    tables = _read_all(files, data)
    listed = []  # Each table, with its rows' images.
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
        tables = [(tables[0][0], [split or "train" for split in named]), *tables[1:]]
    origin = Origin(place, [*files, *images], lambda: _dataset(place, tables, data, images))
    return origin._replace(signs=[splits.NAMES_SIGN] if splits.divide(named) else [])


def _read_all(files: Mapping[Path, str], data: Data) -> Tables:
    tables = []
    for path, split in files.items():
        table = read_table(path, data)
        table.label_column()  # It refuses a table without one.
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
    label = first.label_column()
    in_splits = np.concatenate([own for _, own in tables])
    if "train" not in in_splits:
        raise InputError(f"{place} has no training rows.")
    chosen = splits.choose(set(in_splits))
    rows = {role: np.flatnonzero(in_splits == split) for role, split in chosen.items()}
    columns: dict[str, np.ndarray] = {}
    for role, split in chosen.items():
        ids = _ids(tables, split, with_tasks=role == "train")
        columns |= {f"{field}_{role}": values for field, values in ids.items()}
    inputs = _input_columns([table for table, _ in tables])
    if inputs[0] in first.images:
        paths = [table.path for table, _ in tables]
        images = parquet.embedded_images(paths, first.spelling[inputs[0]])
    if images:
        files = {role: [images[row] for row in own.tolist()] for role, own in rows.items()}
        dataset = assemble_images(place, files, columns, data)
    elif data.text_column or (len(inputs) == 1 and has_sentences(first, inputs[0])):
        for table, _ in tables:
            table.check_encoding(inputs, "set data.encoding")
        sentences = texts.as_rows([text for table, _ in tables for text in table.texts(inputs[0])])
        by_role = {role: select(sentences, own) for role, own in rows.items()}
        dataset = dataclasses.replace(
            assemble(str(place), by_role, columns), text_columns=(*inputs,)
        )
    else:
        if "test" in chosen:
            _check_no_feature_is_lost(tables)
        x = np.concatenate([read_features(table, inputs) for table, _ in tables])
        dataset = assemble(str(place), {role: x[own] for role, own in rows.items()}, columns)
        if x.shape[1] == len(inputs):  # A column of lists has one name for many features.
            names = tuple(first.spelling[name] for name in inputs)
            dataset = dataclasses.replace(dataset, feature_names=names)
    notes = [note for table, _ in tables for note in table.notes]
    others = sorted(set(in_splits.tolist()) - set(chosen.values()))
    notes += [f"In {place}, the split {split!r} is not used." for split in others]
    known = {label, "split", *IDS, *inputs}
    unused = [name for name in first.spelling if name not in known]
    if unused:
        notes.append(f"In {place}, these columns are not used: {', '.join(unused)}.")
    dataset = dataclasses.replace(dataset, signs=tuple(first.signs()))
    return _with_names(dataset, first.class_names.get(label)).with_notes(*notes)


def _ids(tables: Tables, split: str, with_tasks: bool) -> dict[str, np.ndarray]:
    """Return one split's labels as "y", and such groups, domains and tasks as it has."""
    found = collections.defaultdict(list)
    for whole, in_splits in tables:
        table = dataclasses.replace(whole, frame=whole.frame[np.array(in_splits) == split])
        label = table.label_column()
        found["y"].append(table.labels())
        for name in IDS:
            is_used = name in table.kept and name != label and (with_tasks or name != "task")
            if is_used and table.frame[name].notna().any():
                cells = table.texts(name) if name in table.class_names else table.cells(name)
                found[name].append(np.array(cells, object))
    return {field: np.concatenate(parts) for field, parts in found.items()}


def _input_columns(tables: Sequence[TableFile]) -> list[str]:
    """Return the column of sentences, images or their paths, or else the columns of features."""
    import pandas

    first = tables[0]
    for table in tables:
        if table.class_names != first.class_names:
            raise InputError(f"{first.path} and {table.path} give their labels other class names.")
    if first.data.text_column:
        column = first.data.text_column.strip().lower()
        for table in tables:
            if column not in table.kept or column == table.label_column():
                raise InputError(
                    f"data.text_column={first.data.text_column}: besides its labels, {table.path} "
                    "has no such column."
                )
        return [column]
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
    inputs = choose_features(whole, [name for name in whole.kept if name not in others])
    for table, name in itertools.product(tables, inputs):
        if name not in table.spelling:
            raise InputError(
                f"{table.path} lacks the column {name}, which another table has. If that is no "
                f"feature, set data.exclude={name}."
            )
    if not inputs:
        raise InputError(f"{first.path} has labels, but no column of features or images.")
    return inputs


def _check_no_feature_is_lost(tables: Tables) -> None:
    """Refuse a column that is named like a split, as stress_test is, though it is not the split."""
    first, in_splits = tables[0]
    training = first.frame[np.array(in_splits) == "train"]
    used = "split", (first.data.split or "").lower().partition("=")[0]
    for name in first.split_columns():
        is_in_all = all(name in table.spelling for table, _ in tables)
        if name not in used and is_in_all and training[name].nunique() > 1:
            raise InputError(
                f"The column {name} of {first.path} is named like a split, and the test set is "
                f"another. If it is a feature, set data.trust={name}, or else data.exclude={name}."
            )


def _with_names(dataset: Dataset, names: list[str] | None) -> Dataset:
    """Name the classes, in published order. A repeated name, as ImageNet's crane, gets a number."""
    if names is None:
        return dataset
    counts = collections.Counter(names)
    pairs = [(names[int(number)], number) for number in dataset.class_names]
    distinct = (name if counts[name] == 1 else f"{name} ({number})" for name, number in pairs)
    return dataclasses.replace(dataset, class_names=tuple(distinct))


def by_split(root: Path, files: Sequence[Path]) -> FilesBySplit:
    """Group the Parquet files, or else the text files near the top, by the split in their paths."""
    shards = [path for path in files if path.suffix.lower() in parquet.SUFFIXES]
    near = [path for path in filter(is_table, files) if root in path.parents[:2]]
    found: FilesBySplit = collections.defaultdict(list)
    for path in dict.fromkeys([*shards, *near]):
        folders = () if path.suffix == ".txt" else path.parent.parts[len(root.parts) :]
        above = filter(splits.is_split, folders)
        split = splits.named_in(path.stem) or next(map(splits.named_in, above), "")
        found[split or ""].append(path)
    found.pop("", None)
    return dict(found) or ({"train": shards} if shards else {})


def lacks_labels(path: Path, train: Path, data: Data) -> bool:
    """Tell whether it is a competition's test table: without the labels' column, or with -1 in it.

    One with a column that the training table lacks may have its labels in that.
    """
    table, training = (read_table(each, data, head=True) for each in (path, train))
    if not table.label_columns():
        has_only_paths = len(table.kept) == 1 and training.file_column() is not None
        return has_only_paths or set(table.spelling) < set(training.spelling)
    column = table.label_column()
    heads_and_wholes = (read_table(path, data, head) for head in (True, False))
    return all(own.frame[column].dropna().isin([-1, "-1"]).all() for own in heads_and_wholes)


def locate_in_folder(
    root: Path, files: Sequence[Path], found: FilesBySplit, data: Reading
) -> Origin:
    if "train" not in found:
        only = next(path for paths in found.values() for path in paths)
        raise InputError(f"{root} has no table named train. To read {only.name} alone, name it.")
    chosen = dict.fromkeys(_one_set(root, found, "train"), "train")
    unlabelled = []
    for split in [name for name in splits.TEST_NAMES if name in found]:
        if not all(lacks_labels(path, found["train"][0], data) for path in found[split]):
            chosen |= dict.fromkeys(_one_set(root, found, split), split)
            break
        unlabelled += found[split]
    origin = locate(root, chosen, data, ImageFinder(root, None, files))
    notes = [f"{path} is not used: it has no labels." for path in unlabelled]
    return origin._replace(files=[*origin.files, *unlabelled], notes=notes)


def _one_set(root: Path, found: FilesBySplit, split: str) -> list[Path]:
    """Return the split's files, if they are shards of one table.

    A download may hold several data sets, and numbers in names may be those of folds or tasks.
    """
    paths = found[split]
    kinds = {(p.parent, _SHARD.sub(r"\1#", p.stem.lower())): p for p in paths}
    is_parquet = paths[0].suffix.lower() in parquet.SUFFIXES
    others = list(kinds.values()) if is_parquet else paths
    if len(others) > 1:
        hint = f" If they are shards, name them {split}-1, {split}-2." if is_parquet else ""
        one, other = (relative_name(root, path) for path in others[:2])
        raise InputError(
            f"The layout of {root} is ambiguous: its {split} split could be {one} or {other}. "
            f"Name the folder of the one that you mean, or the other in data.exclude.{hint}"
        )
    parquet.check_shards(paths, split)
    return paths
