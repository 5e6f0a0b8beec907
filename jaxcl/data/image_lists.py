"""A CSV file that lists images with their labels, and maybe a split, group, domain and task."""

import unicodedata
from pathlib import Path

import numpy as np

from jaxcl.data import image_folders
from jaxcl.data.assembly import TEST_NAMES, TRAIN_NAMES
from jaxcl.data.dataset import Origin
from jaxcl.data.files import first
from jaxcl.data.tables import Row, read_rows
from jaxcl.errors import InputError

_FIELDS = {"label": "y", "group": "group", "domain": "domain", "task": "task"}


def locate(path: Path, side: int | None) -> Origin:
    rows = read_rows(path, "filename", "label")
    by_name: dict[str, list[Row]] = {}
    for row in rows:
        name = row.need("split").lower() if "split" in row.cells else "train"
        if name not in (*TRAIN_NAMES, *TEST_NAMES):
            raise InputError(f"{row.where}: the split is {name!r}, and should be train or test.")
        by_name.setdefault("train" if name in TRAIN_NAMES else name, []).append(row)
    if "train" not in by_name:
        raise InputError(f"{path} lists no training images.")
    tests = [name for name in TEST_NAMES if name in by_name]
    notes = [f"In {path}, the split {name!r} is not used." for name in tests[1:]]
    if unused := [
        name for name in rows[0].cells if name not in ("", "filename", "split", *_FIELDS)
    ]:
        notes.append(f"In {path}, these columns are not used: {', '.join(unused)}.")
    splits = {"train": by_name["train"]} | ({"test": by_name[tests[0]]} if tests else {})
    listed: dict[Path, Row] = {}
    files = {split: [_file(path, row, listed) for row in own] for split, own in splits.items()}
    columns = {
        f"{field}_{split}": np.array([row.need(column) for row in own])
        for split, own in splits.items()
        for column, field in _FIELDS.items()
        if any(row.cells.get(column) for row in own) and (field, split) != ("task", "test")
    }
    return image_folders.origin(path, files, columns, side, notes)


def _file(path: Path, row: Row, listed: dict[Path, Row]) -> Path:
    """The list may come from another system than the files: other slashes, or other accents."""
    name = row.cells["filename"]
    forward = name.replace("\\", "/")
    spellings = name, *(unicodedata.normalize(form, forward) for form in ("NFC", "NFD"))
    file = first(path.parent, *spellings, f"images/{forward}")
    if file is None:
        raise InputError(f"{row.where}: there is no file {path.parent / name}.")
    if listed.setdefault(file, row) is not row:
        raise InputError(f"{row.where}: {name} is already listed in {listed[file].where}.")
    return file
