"""Read text files that list images with their labels, and maybe a split, group, domain and task."""

import contextlib
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxcl.data.dataset import Origin
from jaxcl.data.files import listing
from jaxcl.data.readers import names
from jaxcl.data.readers.images import decoding, image_files
from jaxcl.data.readers.images.image_finder import Finder
from jaxcl.data.readers.tables import csv_files, parquet, table_columns
from jaxcl.data.readers.tables.csv_files import Row
from jaxcl.data.readers.tables.table_columns import IDS
from jaxcl.data.settings import Data
from jaxcl.errors import InputError

_FILE_COLUMNS = {"filename", "file", "path", "filepath", "image", "img", "fname"}
_FILE_COLUMNS |= {a + b for a in ("image", "img") for b in ("id", "name", "path", "file")}
# A path ends with its extension, so it may have spaces in it.
PATH = rf"(?i:.*(?:{'|'.join(map(re.escape, decoding.SUFFIXES))}))"
_PAIR = re.compile(rf"\"?({PATH})\"?[\s,;|]+(.+?)[\s,;|]*")


def is_list(path: Path, data: Data) -> bool:
    """Whether the file lists images, as opposed to a table of features or any other text."""
    if csv_files.is_parquet(path):
        return False
    if header := csv_files.find_header(path, table_columns.label_names(data)):
        return _file_column(header, data) is not None
    return any(_PAIR.fullmatch(line.strip()) for line in csv_files.head(path))


def rows(path: Path, data: Data) -> list[Row]:
    """Read a list. Its rows get the cells filename and label, whatever it calls them."""
    header = csv_files.find_header(path, table_columns.label_names(data))
    if header is None or (column := _file_column(header, data)) is None:
        if (other := csv_files.find_header(path, _FILE_COLUMNS)) and other.delimiter != " ":
            raise table_columns.no_label(path, other.names, data)
        return _pairs(path, 0)
    if header.delimiter == " " and header.names[:-1] == [column]:
        return _pairs(path, header.line)
    kept = table_columns.drop_excluded(header.names, data)
    label = _label_column(path, kept, data)
    return _rename_cells(csv_files.rows_under(path, header, column, label), kept, column, label)


def rows_beside(path: Path, data: Data) -> list[Row]:
    """Read a list beside folders of classes, which needs no labels. Any other file has no rows."""
    if csv_files.is_parquet(path):
        if not (column := parquet_file_column(path, data)):
            return []
        frame = parquet.read_frame(path, every := list(parquet.schema(path).spelling))
        records = frame.astype(object).where(frame.notna(), "").astype(str).to_dict("records")
        found = [Row(f"{path}, row {i}", cells) for i, cells in enumerate(records)]
    else:
        header = csv_files.any_header(path, table_columns.label_names(data))
        if not header or header.delimiter == " " or not (column := _file_column(header, data)):
            return rows(path, data) if is_list(path, data) else []
        found, every = csv_files.rows_under(path, header), header.names
    kept, label = table_columns.drop_excluded(every, data), None
    with contextlib.suppress(InputError):  # It has no labels, or several columns of them.
        label = _label_column(path, kept, data)
    return _rename_cells(found, kept, column, label)


def parquet_file_column(path: Path, data: Data) -> str | None:
    """The column that names image files, in a Parquet file that holds none itself."""
    if parquet.schema(path).images:
        return None
    found = [n for n, cell in parquet.first_row(path).items() if re.fullmatch(PATH, str(cell))]
    return next(iter(table_columns.drop_excluded(found, data)), None)


def with_split(path: Path, listed: list[Row]) -> list[Row]:
    """Rename a column that holds the split under another name to split."""
    if not listed or "split" in listed[0].cells:
        return listed
    others = [name for name in listed[0].cells if name not in ("filename", "label")]
    found = table_columns.split_column(path, {n: [r.cells[n] for r in listed] for n in others})
    return [
        Row(where, {"split" if name == found else name: cell for name, cell in cells.items()})
        for where, cells in listed
    ]


def find_image(path: Path, row: Row, finder: Finder, default_split: str) -> Path:
    """The file that a row of the list at `path` names."""
    split = names.split_of(row.cells.get("split", "")) or default_split
    return finder.find(row.where, path.parent, row.cells["filename"], row.cells["label"], split)


def check_listed_once(seen: dict[Any, Row], image: Path | str, row: Row, name: str) -> None:
    """Add the image to `seen`, unless an earlier row has it. `name` is for the message."""
    if seen.setdefault(image, row) is not row:
        raise InputError(f"{row.where}: {name} is already listed in {seen[image].where}.")


def locate(place: Path, lists: Mapping[Path, str], data: Data, finder: Finder) -> Origin:
    """`lists` maps each list's path to its split."""
    read = {path: rows(path, data) for path in lists}
    if set(lists.values()) == {"train"}:
        read = {path: with_split(path, table) for path, table in read.items()}
    listed = [(path, row) for path, table in read.items() for row in table]
    splits = [
        table_columns.parse_split(row.where, row.need("split"))
        if "split" in row.cells and lists[path] == "train"
        else lists[path]
        for path, row in listed
    ]
    known = "", "filename", "label", "split", *IDS
    unused = (name for _, row in listed for name in row.cells if name not in known)
    chosen, notes = table_columns.partition_rows(place, splits, unused)
    files: dict[str, list[Path]] = {split: [] for split in chosen}
    columns, seen = {}, dict[Path, Row]()
    for split, numbers in chosen.items():
        in_split = [listed[number] for number in numbers]
        for path, row in in_split:
            file = find_image(path, row, finder, names.split_of(path.stem) or lists[path])
            check_listed_once(seen, file, row, row.cells["filename"])
            files[split].append(file)
        for column, field in table_columns.fields(split).items():
            if any(row.cells.get(column) for _, row in in_split):
                columns[f"{field}_{split}"] = np.array([row.need(column) for _, row in in_split])
    used, side = list(itertools.chain(lists, *files.values())), data.image_size
    origin = Origin(place, used, lambda: image_files.dataset(place, files, columns, side))
    return origin.with_notes(dict.fromkeys(notes, ()))


def notes_on_unlisted(origin: Origin) -> list[str]:
    """Warn of images beside the listed ones, since a list that was cut short still parses."""
    used = set(origin.files)
    folders = sorted({file.parent for file in used if decoding.is_image(file)})
    beside = (file for folder in folders for file in listing(folder)[1])
    left = [file for file in beside if decoding.is_image(file) and file not in used]
    note = "{:,} images beside those that {} lists are not used, such as {}."
    return [note.format(len(left), origin.place, left[0])] if left else []


def other_reading(path: Path, data: Data) -> str:
    """A hint for a message: the file may be a table of features that names each row's image."""
    header = csv_files.find_header(path, table_columns.label_names(data))
    if not header or sum(map(csv_files.is_number, header.first_row)) < 3:
        return ""
    return f" If its numbers are the features, set data.exclude={_file_column(header, data)}."


def _rename_cells(
    listed: list[Row], kept: Sequence[str], column: str, label: str | None
) -> list[Row]:
    others = [name for name in kept if name not in (column, label, "filename", "label")]
    renamed = []
    for where, cells in listed:
        standard = {"filename": cells[column], "label": cells[label] if label else ""}
        renamed.append(Row(where, standard | {name: cells[name] for name in others}))
    return renamed


def _label_column(path: Path, kept: Sequence[str], data: Data) -> str:
    is_plain = "label" in kept and not data.label_column
    return "label" if is_plain else table_columns.label(path, kept, data)


def _file_column(header: csv_files.Header, data: Data) -> str | None:
    kept = table_columns.drop_excluded(header.names, data)
    if "filename" in kept:
        return "filename"
    cells = dict(zip(header.names, header.first_row, strict=False))
    rest = [n for n in kept if n not in ("", "split", *IDS, *table_columns.label_names(data))]
    found = [name for name in rest if re.fullmatch(PATH, cells.get(name, ""))]
    found += [name for name in rest if "".join(names.words(name)) in _FILE_COLUMNS]
    return next(iter(found), "id" if rest == ["id"] else None)


def _pairs(path: Path, header: int) -> list[Row]:
    """Lines of a path and a label, after line `header`."""
    found: list[Row] = []
    for number, line in enumerate(map(str.strip, csv_files.text_of(path).split("\n")), 1):
        where, match = f"{path}, line {number}", _PAIR.fullmatch(line)
        is_title = not found and not re.search(r"\.[a-zA-Z]\w{1,4}\b", line)
        if number <= header or not line or line.startswith("# "):
            continue
        if not match:
            if is_title or line.startswith("#"):
                continue
            raise InputError(f"{where} is not an image's path and then its label: {line!r}.")
        found.append(Row(where, {"filename": match[1], "label": _label(path, where, match[2])}))
    return found


def _label(path: Path, where: str, text: str) -> str:
    if quoted := re.fullmatch(r'"([^"]+)"', text):
        return quoted[1]
    values = re.split(r"[\s,;|]+", text)
    if path.name == "val_annotations.txt":  # Tiny-ImageNet's has a bounding box after each label.
        return values[0]
    more = any(re.fullmatch(r"[-\d.]+", value) or names.is_split(value) for value in values[1:])
    if more or re.search(r"[\t,;|]", text):
        raise InputError(
            f"{where} has several values after the path: {text!r}. If they are one label, put it "
            "in quotes. If not, add a header that names them, with filename and label."
        )
    return Row(where, {"label": text}).need("label")
