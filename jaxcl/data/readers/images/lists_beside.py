"""Take test labels and splits from lists beside folders of classes, and check that they agree."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxcl.data import labels
from jaxcl.data.dataset import Notes
from jaxcl.data.readers import inventory, names
from jaxcl.data.readers.images import decoding, image_lists
from jaxcl.data.readers.images.folder_levels import two_readings
from jaxcl.data.readers.images.folder_tree import Folder, some
from jaxcl.data.readers.images.image_finder import Finder
from jaxcl.data.readers.tables import csv_files, table_columns
from jaxcl.data.readers.tables.csv_files import Row
from jaxcl.data.settings import Data
from jaxcl.errors import InputError


class Contradiction(InputError):
    """The folders and the lists each give a whole data set with a split, so neither wins."""


class _List(NamedTuple):
    path: Path
    rows: list[Row]
    files: dict[str, Path]  # By `Row.where`, for the rows that fit one image.
    error: InputError | None  # That of the first bad row.


class Lists:
    def __init__(self, root: Path, files: Sequence[Path], data: Data):
        self._root, self._data, self._finder = root, data, Finder(root, files)
        texts = [file for file in files if file.suffix.lower() in csv_files.SUFFIXES]
        # A file that is named after an image describes that one, as its bounding boxes do.
        stems = {file.stem for file in files if decoding.is_image(file)} if texts else set()
        self._texts = [file for file in texts if file.parent == root or file.stem not in stems]
        self._on_top = [
            file
            for file in self._texts
            if file.parent == root or (file.parent.parent == root and file.suffix != ".txt")
        ]
        self._parquets = [f for f in files if csv_files.is_parquet(f) and root in f.parents[:2]]
        self._others = [file for file in files if file.suffix.lower() in (".json", ".mat")]
        self.used: list[Path] = []

    def advice(self) -> str:
        """A remedy for a message about folders that give no classes."""
        found = [f for f in self._on_top if f.suffix.lower() != ".txt" or self._is_list(f)]
        found = [file for file in found if "submission" not in file.name.lower()]
        found.sort(key=lambda file: (names.split_of(file.stem) != "train", not self._is_list(file)))
        if found:
            return f"If {found[0].name} has the labels, name it: data.source={found[0]}."
        return "A CSV file with the columns filename and label can be the source instead."

    def labels_in(self, heap: Folder, classes: set[str]) -> dict[Path, str]:
        """Label a flat folder from a list within it, or one beside it named for the same split."""
        split, inside = names.split_of(heap.name) or "test", set(heap.every_image())
        for path in self._texts:
            beside = path.parent == heap.path.parent and names.split_of(path.stem) == split
            if (beside or path.parent == heap.path) and self._is_list(path):
                rows = image_lists.rows(path, self._data)
                given = [labels.normalise_accents(row.cells["label"]) for row in rows]
                if classes.intersection(given):
                    files = [image_lists.find_image(path, row, self._finder, split) for row in rows]
                    seen: dict[Path, Row] = {}
                    for row, file in zip(rows, files, strict=True):
                        image_lists.check_listed_once(seen, file, row, file.name)
                    self.used.append(path)
                    return {f: label for f, label in zip(files, given, strict=True) if f in inside}
        return {}

    def check_agreement(self, classes: Mapping[Path, str], own_test_set: bool) -> None:
        """Refuse lists with other classes: the folders may be only the shards of a download."""
        for path, rows, files, _ in self._lists:
            both = ((files[row.where], row.cells["label"]) for row in rows if row.where in files)
            pairs = {(classes[file], label) for file, label in both if label and file in classes}
            ours, theirs = ({pair[i] for pair in pairs} for i in (0, 1))
            if len(theirs) > 1 and len(pairs) > min(len(ours), len(theirs)):
                error = two_readings(
                    self._root,
                    f"{path.name} has the classes ({some(sorted(theirs))}): "
                    f"{self._to_read(path, own_test_set)}",
                    f"the folders are the classes ({some(sorted(ours))}): set data.layout=class",
                )
                is_open = own_test_set and not self._data.label_column
                raise Contradiction(str(error)) if is_open else error

    def check_none_tested(self, train: Mapping[Path, object]) -> None:
        """Where the folders have a test set, refuse a test list that names training images."""
        for path in (path for path in self._texts if names.split_of(path.stem) == "test"):
            for _, _, files in self._named_in(path):
                if files and all(file in train for file in files):
                    raise two_readings(
                        self._root,
                        f"{files[0]} is a test image, as {path.name} says: name a list of all "
                        "the images with a column split",
                        f"it is a training image, as its folder says: set data.exclude={path.name}",
                    )

    def split(self, files: list[Path]) -> tuple[list[Path], list[Path], Notes]:
        """The training and the test files, where lists set some of `files` apart."""
        known = set(files)
        listed = self._by_split(known, guess=False)
        if set(listed) <= {"train"}:
            listed = self._by_split(known, guess=True)
        if not (tests := [split for split in table_columns.TEST_NAMES if split in listed]):
            return files, [], self._unread_splits()
        test, held = listed[tests[0]], {file for split in tests for file in listed[split]}
        for file in (file for file in listed.get("train", ()) if file in test):
            raise InputError(
                f"{file} is a training image in {listed['train'][file]} and a test image in "
                f"{test[file]}. Name the lists that do not apply in data.exclude."
            )
        self.used += sorted({path for sources in listed.values() for path in sources.values()})
        train = [file for file in files if file in listed.get("train", known) and file not in held]
        lists = some(inventory.relative_name(self._root, path) for path in self.used)
        note = f"The images in {self._root} are split as these lists say: {lists}."
        return train, [file for file in files if file in test], {note: ()}

    def _to_read(self, path: Path, own_test_set: bool) -> str:
        """How to take the classes from a list, and keep the split."""
        if csv_files.is_parquet(path):
            return "save it as a CSV file, and name that"
        splits = {names.split_of(each.path.stem) for each in self._lists} - {None}
        if names.split_of(path.stem) and "train" in splits and len(splits) > 1:
            header = csv_files.find_header(path, wanted := table_columns.label_names(self._data))
            column = next((name for name in wanted if header and name in header.names), "label")
            return f"set data.label_column={column}"
        return f"set data.source={path}" + (", with a column split in it" if own_test_set else "")

    def _by_split(self, known: set[Path], guess: bool) -> dict[str, dict[Path, Path]]:
        """Each split's images, with the list that has each."""
        listed: dict[str, dict[Path, Path]] = {}
        for path, file, split in self._splits(guess):
            if file in known:
                listed.setdefault(split, {})[file] = path
        return listed

    def _splits(self, guess: bool) -> Iterator[tuple[Path, Path, str]]:
        """A list, an image and its split: from a column, or else from the list's name.

        With `guess`, the column may have any name.
        """
        with_column = set()
        for path, rows, files, error in self._lists:
            listed = image_lists.with_split(path, rows) if guess else rows
            matters = not listed or any(r.cells["label"] or "split" in r.cells for r in listed)
            if error and matters:
                raise InputError(f"{error} To do without it, set data.exclude={path.name}.")
            for row in (row for row in listed if "split" in row.cells):
                with_column.add(path)
                split = table_columns.parse_split(row.where, row.need("split"))
                yield path, files[row.where], split
        has_train = any(names.split_of(path.stem) == "train" for path in self._texts)
        for path in self._texts:
            if path in with_column or not (named := names.split_of(path.stem)):
                continue
            if names.is_loose(path.stem) and not (has_train or names.is_split(path.stem)):
                continue  # Such as eval_results.csv.
            for where, name, found in self._named_in(path):
                if len(found) > 1:
                    raise InputError(
                        f"{where}: {name} could be {found[0]} or {found[1]}. Give its whole path, "
                        f"or if this lists no split, set data.exclude={path.name}."
                    )
                yield path, found[0], named

    def _named_in(self, path: Path) -> Iterator[tuple[str, str, list[Path]]]:
        """Each line that names an image, with or without a label, and the files that fit."""
        for number, line in enumerate(csv_files.text_of(path).split("\n"), 1):
            cells = [cell.strip() for cell in re.split(r'[,;\t|"]', line)]
            found = [match[0] for cell in cells if (match := re.match(image_lists.PATH, cell))]
            if not found and path.suffix.lower() == ".txt":  # Some leave the extension out.
                found = line.split()[:1]
            if found and (files := self._finder.ending_in(found[0])):
                labelled = [f for f in files if f.parent.name in (*cells, *line.split())]
                yield f"{path}, line {number}", found[0], labelled or files

    def _unread_splits(self) -> Notes:
        words = {"split", "splits", "test", "val"}
        found = [f for f in (*self._texts, *self._others) if words & set(names.words(f.stem))]
        note = (
            "If {} holds your split, it was not understood. Set data.label_column, "
            "or give the split as a column in a list."
        )
        return {note.format(found[0]): ()} if found else {}

    @functools.cached_property
    def _lists(self) -> list[_List]:
        """The lists of these images. A list of which hardly a row fits is of other images."""
        paths = (p for p in (*self._on_top, *self._parquets) if "submission" not in p.name.lower())
        return [found for path in paths if (found := self._list(path))]

    def _list(self, path: Path) -> _List | None:
        try:
            rows = image_lists.rows_beside(path, self._data)
        except InputError as error:
            return _List(path, [], {}, error) if self._is_broken_list(path) else None
        files, errors, fitting = {}, [], 0
        split = names.split_of(path.stem) or "train"
        for row in rows:
            try:
                files[row.where] = image_lists.find_image(path, row, self._finder, split)
            except InputError as error:
                errors.append(error)
                fitting += bool(self._finder.ending_in(row.cells["filename"]))
        if not _is_enough(len(files) + fitting, len(rows)):
            return None
        return _List(path, rows, files, next(iter(errors), None))

    def _is_broken_list(self, path: Path) -> bool:
        """False of lines of a path and a bounding box, with neither a header nor a split."""
        if not self._is_list(path):
            return False
        text = csv_files.text_of(path)
        has_split = any(map(names.is_split, set(re.split(r'[\s,;|"]+', text))))
        header = csv_files.find_header(path, (*table_columns.label_names(self._data), "split"))
        fitting = len(list(self._named_in(path)))
        return bool(has_split or header) and _is_enough(fitting, text.count("\n"))

    def _is_list(self, path: Path) -> bool:
        try:
            return image_lists.is_list(path, self._data)
        except InputError:  # Not every file with such a name holds text.
            return False


def _is_enough(fitting: int, rows: int) -> bool:
    return 10 * fitting > rows
