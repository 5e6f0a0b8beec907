"""A table as it was read: what each of its columns holds, and the numeric ones as features."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxcl.data.files import matches
from jaxcl.data.readers import splits
from jaxcl.data.readers.images import decoding
from jaxcl.data.settings import Data
from jaxcl.errors import InputError

Frame = Any  # Of pandas, which takes long to import.

IDS = "group", "domain", "task"
_LABELS = "label", "labels", "class", "target", "category", "y"
FILE_COLUMNS = {"filename", "file", "path", "filepath", "image", "img", "fname"}
FILE_COLUMNS |= {a + b for a in ("image", "img", "file") for b in ("id", "name", "path", "file")}
_SPREADSHEET_ERRORS = "#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!"
_MISSING = "NA", "N/A", "n/a", "<NA>", "nan", "NaN", "NULL", "null", "\\N", "?"
_ID = re.compile(r"id|.*[_ ]id")
_ROW_NUMBERS = re.compile(rf"{_ID.pattern}|idx|index|row|unnamed: \d+|__index_level_\d+__")
_WORD = re.compile(r"[^\W\d_eE]")
_WITH_COMMA = r"[-+\d.]*,[-+\d.,eE]+\s*"
_GROUPED = r"[-+]?[1-9]\d?\d?({}\d\d\d)+([.,]\d*)?\s*"  # In thousands, by the mark given.


def label_names(data: Data) -> tuple[str, ...]:
    """Return the names that the label column may have, in lower case like all column names."""
    return (data.label_column.strip().lower(),) if data.label_column else _LABELS


def label_number(data: Data) -> int | None:
    return int(label_names(data)[0]) if re.fullmatch(r"-?\d+", label_names(data)[0]) else None


def names_files(column: str) -> bool:
    return re.sub(r"[\W_]", "", column) in FILE_COLUMNS


@dataclasses.dataclass(frozen=True)
class TableFile:
    path: Path
    data: Data
    frame: Frame  # Its index, named "line" or "row", says where each row is. It has no images.
    spelling: Mapping[str, str]  # Each column's name as it is written, by that in lower case.
    notes: Sequence[str] = ()
    images: Sequence[str] = ()  # The columns that hold encoded images.
    class_names: Mapping[str, list[str]] = dataclasses.field(default_factory=dict)
    encoding_is_known: bool = True

    @functools.cached_property
    def kept(self) -> list[str]:
        return [name for name in self.spelling if not matches(name, self.data.exclude)]

    def where(self, row: int) -> str:
        return f"{self.path}, {self.frame.index.name} {self.frame.index[row]}"

    def cells(self, column: str) -> np.ndarray:
        """Return a column in which each row needs a value."""
        values = self.frame[column]
        missing = values.isna() | values.isin(_SPREADSHEET_ERRORS)
        if column in self.class_names:
            missing |= ~values.isin(range(len(self.class_names[column])))
        if missing.any():
            row = missing.argmax()
            only = "" if values.isna().iloc[row] else f", only {values.iloc[row]}"
            raise InputError(f"{self.where(row)} has no value in the column {column}{only}.")
        return values.to_numpy(object)

    def labels(self) -> np.ndarray:
        """Return each row's label, unless one may stand for a missing value."""
        column = self.label_column()
        in_doubt = self.frame[column].isin(_MISSING)
        if in_doubt.any() and not matches("labels", self.data.trust):
            row = in_doubt.argmax()
            raise InputError(
                f"{self.where(row)} has the label {self.frame[column].iloc[row]}, which may mean "
                f"that it has none. Delete such rows ({in_doubt.sum():,} in all) or, if that is a "
                "class, set data.trust=labels."
            )
        return self.cells(column)

    def check_encoding(self, columns: Sequence[str], remedy: str) -> None:
        """Refuse inputs whose letters depend on an encoding that the bytes do not tell."""
        for column in () if self.encoding_is_known else columns:
            for row, cell in enumerate(self.frame[column]):
                if not str(cell).isascii():
                    raise InputError(
                        f"{self.where(row)} is not in UTF-8, so its letters are in doubt: in "
                        f"cp1252 it has {cell!r:.60}. Save it as UTF-8, or {remedy}."
                    )

    def texts(self, column: str) -> list[str]:
        """Return such a column as text, with a ClassLabel's names in place of its numbers."""
        names = self.class_names.get(column)
        return [names[int(cell)] if names else str(cell).strip() for cell in self.cells(column)]

    def label_columns(self) -> list[str]:
        """Return the columns that could hold the classes."""
        found = [name for name in label_names(self.data) if name in self.kept]
        if self.data.label_column:
            number = label_number(self.data)
            every = list(self.spelling)
            fits = number is not None and -len(every) <= number < len(every)
            return found or ([every[number or 0]] if fits else [])
        coded = [n for n in self.kept if n in self.class_names and n not in ("split", *IDS)]
        if "label" in found and (coded or self.file_column()):
            return ["label"]
        return coded or [name for name in found if name != "y" or "x" not in self.kept]

    def label_column(self) -> str:
        found = self.label_columns()
        every = list(self.spelling.values())
        if len(found) > 1:
            raise InputError(
                f"{self.path} is ambiguous: its labels could be in the column {found[0]} or "
                f"{found[1]}. Set data.label_column to one."
            )
        if not found:
            shown = [*every[:6], "...", *every[-3:]] if len(every) > 10 else every
            raise InputError(
                f"{self.path} has no column named {label_names(self.data)[0]}, only: "
                f"{', '.join(shown)}. Set data.label_column to the one with the classes or, if "
                "that line is no header, to its number: 0 is the first, and -1 the last."
            )
        return found[0]

    def file_column(self) -> str | None:
        """Return the column that names each row's image file, if the table is a list of images."""
        others = "split", *IDS, *label_names(self.data)
        rest = [name for name in self.kept if name not in others]
        if self.images or self.frame.empty or self.data.text_column:
            return None
        first = dict(zip(self.frame.columns, self.frame.iloc[:1].to_numpy(object)[0], strict=True))
        found = [name for name in rest if name == "filename"]
        found += [name for name in rest if str(first[name]).lower().endswith(decoding.SUFFIXES)]
        found += filter(names_files, rest)
        return next(iter(found), "id" if rest == ["id"] else None)

    def split_columns(self) -> list[str]:
        """Return the columns that may hold a split, by their names or by their values."""
        labels = self.label_columns()
        texts = {*self.frame.select_dtypes(exclude=["number", "bool"]), *self.class_names}
        rest = (name for name in self.kept if name in texts or splits.suggests_split(name))
        rest = (name for name in rest if name not in (*labels, *self.images))
        rest = (name for name in rest if not matches(name, self.data.trust))
        return [name for name in rest if name == "split" or self._may_be_split(name)]

    def row_splits(self) -> list[str] | None:
        """Return each row's split, if a column says which it is beyond doubt."""
        column, _, value = (self.data.split or "").lower().partition("=")
        if value and column in self.kept:
            is_blank = self.frame[column].isna().any()  # As where only the test rows are marked.
            cells = self.frame[column].fillna("").astype(str) if is_blank else self.texts(column)
            if value not in map(str.lower, cells):
                raise InputError(f"data.split={column}={value} fits no row of {self.path}.")
            # Rows of a second test set are not trained on either.
            rest = {c: "holdout" if splits.divide([c, "train"]) else "train" for c in set(cells)}
            return ["test" if cell.lower() == value else rest[cell] for cell in cells]
        found = self.split_columns()
        found = ["split"] if "split" in found else found
        if len(found) != 1 or (found != ["split"] and self.frame[found[0]].isna().any()):
            return None
        cells = [cell.lower() for cell in self.texts(found[0])]
        if not set(cells) <= {*splits.TRAIN_NAMES, *splits.TEST_NAMES}:
            return None
        return ["train" if cell in splits.TRAIN_NAMES else cell for cell in cells]

    def signs(self) -> list[str]:
        """Describe each column that may hold a split or groups, with the settings that decide."""
        signs = []
        for name in self.split_columns():
            values = self.class_names.get(name) or sorted(set(map(str, self.frame[name])))
            if len(values) > 1:
                signs.append(
                    f"The column {name} of {self.path} has {', '.join(values[:6])}. Name the value "
                    f"of the test rows, as data.split={name}=VALUE, or if it is a "
                    f"feature, set data.trust={name}."
                )
        return signs + [
            f"The column {name} repeats, so its rows may belong together. To keep them on one side "
            f"of every split, rename it group, with {self.path} as the source."
            for name in self._possible_groups()
        ]

    def _possible_groups(self) -> list[str]:
        """Return the ids that rows share, as those of one patient do, unless groups are given."""
        labels = self.label_columns()
        if "group" in self.kept or not labels:
            return []
        classes = self.frame[labels[0]].nunique()
        ids = (name for name in self.kept if _ID.fullmatch(name) and name not in self.images)
        ids = (name for name in ids if not matches(name, self.data.trust))
        counts = {name: self.frame[name].dropna().astype(str).value_counts() for name in ids}
        return [name for name, own in counts.items() if classes < len(own) < 0.9 * own.sum()]

    def _may_be_split(self, name: str) -> bool:
        """Tell a split from a test_score of many values, valid and invalid, or bus and train."""
        column = self.frame[name].dropna()
        named = splits.suggests_split(name)
        if column.empty or isinstance(column.iloc[0], np.ndarray | dict):
            return False
        values = self.class_names.get(name) or list(map(str, column.unique()))
        has_fractions = any(re.search(r"\.\d*[1-9]", value) for value in values)
        if has_fractions or len(values) > splits.MOST_FOLDS:
            return False
        return splits.divide(values) or (named and 2 * len(values) <= len(self.frame))


def choose_features(table: TableFile, columns: Sequence[str]) -> list[str]:
    """Leave out row numbers, columns with nothing or one word all down, and the labels renamed."""
    labels = table.frame[table.label_column()].astype(str).str.strip().factorize()[0]
    # With one class, or one row of each, many a column pairs with the labels.
    can_tell = 2 <= labels.max() + 1 <= len(labels) / 2

    # Numbers that vary within a class are none of these. pandas is slow to hand out columns singly.
    by_class = table.frame[list(columns)].select_dtypes(["integer", "floating"]).groupby(labels)
    varies = (by_class.max() > by_class.min()).any()
    plain = set(varies.index[varies]) - set(table.class_names)

    def is_feature(name: str) -> bool:
        if name in plain:
            return matches(name, table.data.trust) or not _ROW_NUMBERS.fullmatch(name)
        column = table.frame[name]
        if name in table.class_names or column.first_valid_index() is None:
            return False
        if matches(name, table.data.trust) or isinstance(column.iloc[0], np.ndarray):
            return True
        # Both are numbered in order of appearance, so one differs unless it is the other renamed.
        codes = column.factorize()[0]
        repeats_labels = can_tell and np.array_equal(codes, labels)
        is_remark = not codes.any() and re.fullmatch(r"(?!True|False)\D+", str(column.iloc[0]))
        return not (_ROW_NUMBERS.fullmatch(name) or repeats_labels or is_remark)

    return list(filter(is_feature, columns))


def has_sentences(table: TableFile, column: str) -> bool:
    """Tell whether most of a column's cells have letters, and so are no numbers in any style."""
    cells = table.frame[column].dropna()
    return 2 * sum(isinstance(c, str) and bool(_WORD.search(c)) for c in cells) > len(cells)


def read_features(table: TableFile, columns: Sequence[str]) -> np.ndarray:
    """Return [rows, features] float32. A cell may hold a vector."""
    frame = _with_decimal_points(table, table.frame[list(columns)])
    if all(dtype.kind in "biuf" for dtype in frame.dtypes):
        with np.errstate(over="ignore"):
            values = frame.to_numpy(np.float32, na_value=np.nan)
        if np.isfinite(values).all():
            return np.ascontiguousarray(values)
    return np.hstack([_numbers(table, frame[name]) for name in columns])


def _with_decimal_points(table: TableFile, frame: Frame) -> Frame:
    """Read 1,5 as 1.5. Where a comma may mark thousands instead, `data.decimal` must say."""
    unparsed = frame.select_dtypes(exclude=["number", "bool", "datetime"])
    cells = {n: own.astype(str) for n, own in unparsed.items() if type(own.iloc[0]) in (str, float)}
    if table.data.decimal:
        mark = {"point": ",", "comma": "."}[table.data.decimal]
        for name, own in cells.items():
            is_grouped = own.str.fullmatch(_GROUPED.format(re.escape(mark)), na=False)
            cells[name] = own.str.replace(mark, "").where(is_grouped, own.str.replace(mark, "?"))
    commas = [own[own.str.fullmatch(_WITH_COMMA, na=False)] for own in cells.values()]
    commas = [own for own in commas if len(own)]
    if commas and not table.data.decimal:
        has_points = any(own.str.contains(".", regex=False).any() for own in cells.values())
        has_points |= (frame.select_dtypes(float) % 1 > 0).any(axis=None)
        if has_points or all(own.str.fullmatch(_GROUPED.format(",")).all() for own in commas):
            raise InputError(
                f"{table.path}, line {commas[0].index[0]} has {commas[0].iloc[0]!r} in the column "
                f"{commas[0].name}, where a comma may be decimal or mark thousands. Set "
                "data.decimal=comma or data.decimal=point."
            )
    return frame.assign(**{name: own.str.replace(",", ".") for name, own in cells.items()})


def _numbers(table: TableFile, column: Frame) -> np.ndarray:
    import pandas

    with np.errstate(over="ignore"):
        if isinstance(column.iloc[0], np.ndarray):
            values = _vectors(table, column)
        elif column.dtype.kind in "mM":
            values = np.full((len(column), 1), np.nan, np.float32)
        else:
            numeric = pandas.to_numeric(column, errors="coerce")
            values = numeric.to_numpy(np.float32, na_value=np.nan)[:, None]
    faulty = np.flatnonzero(~np.isfinite(values).all(1))
    if len(faulty):
        row = int(faulty[0])
        cell = table.frame[column.name].iloc[row]
        what = "no value" if pandas.isna(cell) is True else repr(str(cell)[:40])
        may_be_header = row == 0 and "0" in table.spelling
        header = " If that line is a header, set data.header=true." if may_be_header else ""
        raise InputError(
            f"{table.where(row)} has {what} in the column {column.name}, which needs a finite "
            f"number such as 1234.5. Fill or delete such rows ({len(faulty):,} in all) or, if that "
            f"is no feature, set data.exclude={column.name}. To learn from its sentences alone, "
            f"set data.text_column={column.name}.{header}"
        )
    return values


def _vectors(table: TableFile, column: Frame) -> np.ndarray:
    first = column.iloc[0]
    for row, cell in enumerate(column):
        if np.shape(cell) != first.shape or first.dtype.kind not in "biuf":
            raise InputError(
                f"{table.where(row)}: the column {column.name} needs flat lists of numbers, all of "
                f"one length. If that is no feature, set data.exclude={column.name}."
            )
    return np.stack(column.to_list()).astype(np.float32)
