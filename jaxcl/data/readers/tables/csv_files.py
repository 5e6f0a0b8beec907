"""Read a text file as a table. Libraries find its encoding and its separator, and parse it."""

import csv
import dataclasses
import io
import itertools
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxcl.data.files import check_memory, reading
from jaxcl.data.readers import splits
from jaxcl.data.readers.images import decoding
from jaxcl.data.readers.tables.table import (
    FILE_COLUMNS,
    IDS,
    TableFile,
    label_names,
    label_number,
    names_files,
)
from jaxcl.data.settings import Data
from jaxcl.errors import InputError

SUFFIXES = ".csv", ".tsv", ".txt", ".data"
# A path ends with its extension, so it may have spaces in it.
_PATH = rf"(?i:.*(?:{'|'.join(map(re.escape, decoding.SUFFIXES))}))"
_PATH_AND_LABEL = re.compile(rf'"?({_PATH})"?(?:[\s,;|]+(.+?))?[\s,;|]*')
_ENCODINGS = "utf-8", "utf-8-sig", "utf-16", "cp1252"
_HEAD_LINES = 60


def read(path: Path, data: Data, head: bool = False, as_text: bool = False) -> TableFile:
    """Read all its rows, or with `head` the first few.

    `as_text` leaves each cell as it is written, and keeps a row whose cells are all empty.
    """
    import chardet
    import clevercsv

    with reading(path):
        check_memory(path, 8 * path.stat().st_size, "Save it as Parquet, or as .npy files.")
        content = path.read_bytes()
        searched = 2**20 if head else len(content) + 1
        found = chardet.detect(content, max_bytes=searched, include_encodings=_ENCODINGS)
        errors = "replace" if head else "strict"
        encoding = data.encoding or found["encoding"] or "utf-8"
        text = io.TextIOWrapper(io.BytesIO(content), encoding, errors)
        try:
            lines = list(itertools.islice(text, _HEAD_LINES if head else None))
        except UnicodeError as error:
            raise InputError(
                f"{path} is not in {data.encoding or 'UTF-8'}, or is damaged ({error}). Save it "
                "as UTF-8, or set data.encoding."
            ) from error
        top = lines[:_HEAD_LINES]
        sample = "\n".join(line.rstrip("\n")[:2000] for line in top)
        dialect = clevercsv.Detector().detect(sample, ",;\t|", method="consistency")
        separator = (dialect and dialect.delimiter) or ("," if as_text else " ")
        rows = [[cell.strip() for cell in _cells(line, separator)] for line in top]
    if not any(map(any, rows)):
        raise InputError(f"{path} is empty.")
    rows = _uncommented(rows, separator, data)
    start = _first_row(rows, data)
    if start is None and (max(map(len, rows)) == 1 or any(map(_match_path, top))):
        return _paths_and_labels(path, data, lines)
    if start is None:  # `TableFile.label_column` will show this line, and ask for the column.
        start = max(range(len(rows)), key=lambda line: sum(map(bool, rows[line])))
    lines = lines[: start + 1] + _records(path, lines, start + 1, separator, head)
    table = _parse(path, data, lines, rows, start, separator, as_text)
    _check_quotes(table, lines, separator)
    is_known = bool(data.encoding) or encoding.lower().startswith("utf")
    return dataclasses.replace(table, encoding_is_known=is_known)


def _uncommented(rows: list[list[str]], separator: str, data: Data) -> list[list[str]]:
    """Drop the "# " that NumPy writes before a header, where it would shift or hide a name."""
    widest = max((len(row) for row in rows if row[:1] != ["#"]), default=0)
    hidden = [f"# {name}" for name in (*label_names(data), *IDS, "split")]

    def uncommented(row: list[str]) -> list[str]:
        if separator == " " and row[:1] == ["#"] and len(row) > widest:  # Or else it is a column.
            return row[1:]
        return [row[0][2:], *row[1:]] if row and row[0].lower() in hidden else row

    return list(map(uncommented, rows))


def _records(path: Path, lines: list[str], start: int, separator: str, head: bool) -> list[str]:
    """Join the lines from `start` on that quotes span. Blank ones keep the later lines' numbers."""
    records: list[str] = []
    while (first := start + len(records)) < len(lines):
        line = lines[first]
        count = 1
        if '"' in line and "\n" in _cells(f"{line.rstrip()}\n", separator)[-1]:
            rest = (lines[i] for i in range(first, len(lines)))
            reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
            try:
                next(reader)
            except csv.Error:
                if head:
                    break
                raise _open_quote(path, first + 1) from None
            count = reader.line_num
        records += ["".join(lines[first : first + count])] + ["\n"] * (count - 1)
    return records


def _check_quotes(table: TableFile, lines: Sequence[str], separator: str) -> None:
    """Refuse a cell of several lines if those are rows: two stray quotes have taken them in."""
    spanning = [line for line in table.frame.index if "\n" in lines[line - 1].rstrip("\n")]
    if not (spanning and table.label_columns()):
        return
    label = table.label_columns()[0]
    labels = set(table.frame[label].astype(str).str.strip())
    width = len(table.spelling)
    place = list(table.spelling).index(label)
    for line in spanning:
        rows = (text.replace('"', "").split(separator) for text in lines[line - 1].splitlines())
        ends = (
            {row[place].strip(), row[place - width].strip()} for row in rows if row[width - 1 :]
        )
        if sum(bool(labels & cells) for cells in ends) > 1:
            raise _open_quote(table.path, line)


def _open_quote(path: Path, line: int) -> InputError:
    return InputError(f"{path}, line {line} opens a quote that it does not close.")


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def _first_row(rows: Sequence[list[str]], data: Data) -> int | None:
    """Find the header by a name in it, or else the first row that is no title."""
    wanted = {*label_names(data), *FILE_COLUMNS, "split"}
    usual = np.median([sum(map(bool, row)) for row in rows if any(row)])
    for line, row in enumerate(rows):
        names = {cell.lower() for cell in row if cell}
        filled = sum(map(bool, row))
        is_header = names & wanted and not any(name.endswith(decoding.SUFFIXES) for name in names)
        if label_number(data) is not None and filled > usual / 2:
            return line
        if is_header and len(names) > 1 and filled + (not row[0]) >= usual:  # An index has no name.
            return line
    return None


def _parse(
    path: Path,
    data: Data,
    lines: list[str],
    rows: Sequence[list[str]],
    start: int,
    separator: str,
    as_text: bool,
) -> TableFile:
    import pandas

    first = rows[start]
    number = label_number(data)
    has_header = number is None if data.header is None else data.header
    measured = [first] if has_header else list(filter(any, rows))
    width = max(np.flatnonzero(row)[-1] + 1 for row in measured)
    written = first[:width] if has_header else list(map(str, range(width)))
    # Spare columns take the separators that end lines, and any cell beyond the header's.
    written += [""] * (max(map(len, rows)) + 1 - width)
    names = [name.lower() or f"unnamed: {i}" for i, name in enumerate(written)]
    repeated = pandas.Index(names).duplicated()
    if repeated.any():
        name = names[repeated.argmax()]
        raise InputError(f"{path}, line {start + 1} has the column {name} twice.")
    texts = set(filter(names_files, names))
    texts |= {*label_names(data), "split", "id", *IDS, (data.split or "").lower().split("=")[0]}
    if number is not None and str(number) not in names:
        texts.update(names[:width][number:][:1])
    texts |= {*filter(splits.suggests_split, names), (data.text_column or "").strip().lower()}
    skipped = start + has_header
    with reading(path), warnings.catch_warnings(action="ignore"):
        frame = pandas.read_csv(
            io.StringIO("\n" * skipped + "".join(lines[skipped:])),
            sep=separator,
            names=names,
            index_col=False,
            dtype=dict.fromkeys(names if as_text else texts, object),  # NA and 007 may be labels.
            keep_default_na=False,
            na_values=[""],
            skip_blank_lines=False,
            skipinitialspace=True,
            decimal="," if data.decimal == "comma" else ".",
        )
    frame.index = pandas.RangeIndex(1, len(frame) + 1, name="line")
    frame = frame.copy()  # A copy has its columns in a few blocks, for speed.
    written_lines = [n for n, line in enumerate(lines[skipped:], skipped + 1) if line.strip()]
    frame = frame.loc[written_lines] if as_text else frame.dropna(how="all")
    long = frame.index[frame[names[width:]].notna().any(axis=1)]
    if len(long):
        raise InputError(f"{path}, line {long[0]} has more cells than the header. Quote its text.")
    notes = _note_titles(path, lines[:start])
    again = [line for line in frame.index if has_header and lines[line - 1] == lines[start]]
    if again:
        notes.append(f"In {path}, {len(again):,} lines such as line {again[0]} repeat the header.")
    frame = frame.drop(index=again, columns=names[width:])
    spelling = {name: text or name for name, text in zip(names[:width], written, strict=False)}
    table = TableFile(path, data, frame, spelling, notes)
    if data.header is None and table.label_columns():
        _check_first_row(table, first, start)
    return table


def _check_first_row(table: TableFile, first: list[str], start: int) -> None:
    """Refuse a first row that may be a header or an example."""
    label = table.label_columns()[0]
    found = table.frame[label].astype(str).str.strip().str.lower()
    if label_number(table.data) is None:
        in_doubt = (found == label).any()  # As where the classes are y and n.
    else:
        cells = [cell for cell in first if cell]
        is_alone = (found == found.iloc[0]).sum() == 1 and len(found) > _HEAD_LINES
        in_doubt = is_alone or cells == list(map(str, range(len(cells))))
    if in_doubt:
        raise InputError(
            f"{table.path} is ambiguous: line {start + 1} may be a header or an example. If it "
            "is a header, set data.header=true. If not, set data.header=false, and "
            f"data.label_column={list(table.spelling).index(label)}."
        )


def _match_path(line: str) -> re.Match[str] | None:
    return _PATH_AND_LABEL.fullmatch(line.strip())


def _paths_and_labels(path: Path, data: Data, lines: list[str]) -> TableFile:
    """Read lines that each have an image's path, and maybe its label."""
    import pandas

    start = next((i for i, line in enumerate(lines) if _match_path(line)), None)
    found = {}
    for number, line in enumerate(map(str.strip, lines[start:]), (start or 0) + 1):
        match = _match_path(line)
        if match:
            found[number] = match[1], match[2] and _label(path, number, match[2])
        elif line.strip(",;|") and start is not None:
            raise InputError(f"{path}, line {number} is not an image's path and a label: {line!r}.")
        elif line.strip(",;|"):  # No path in this file has an extension.
            found[number] = line, None
    frame = pandas.DataFrame.from_dict(found, "index", object, ["filename", "label"])
    frame = frame.dropna(axis=1, how="all").rename_axis("line")
    spelling = {name: name for name in frame.columns}
    return TableFile(path, data, frame, spelling, _note_titles(path, lines[: start or 0]))


def _label(path: Path, line: int, text: str) -> str:
    quoted = re.fullmatch(r'"([^"]+)"', text)
    if quoted:
        return quoted[1]
    first, *others = re.split(r"[\s,;|]+", text)
    if path.name == "val_annotations.txt":  # Tiny-ImageNet's has a bounding box after each label.
        return first
    more = any(re.fullmatch(r"[-\d.]+", value) or splits.is_split(value) for value in others)
    if more or re.search(r"[\t,;|]", text):
        raise InputError(
            f"{path}, line {line} has several values after the path: {text!r}. If they are one "
            "label, quote it. If not, add a header that names them, with filename and label."
        )
    return text


def _note_titles(path: Path, above: Sequence[str]) -> list[str]:
    titles = [line.strip() for line in above if line.strip(",;|\t \n")]
    note = "In {}, the lines above the table were skipped: {:,}, from {!r}."
    return [note.format(path, len(titles), titles[0][:60])] if titles else []
