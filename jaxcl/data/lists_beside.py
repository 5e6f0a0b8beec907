"""What the lists that lie beside folders of classes add to them, or say against them."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from jaxcl.data import image_lists, images, inventory, labels, names, table_columns, tables
from jaxcl.data.dataset import Notes
from jaxcl.data.folder_levels import two_readings
from jaxcl.data.folder_tree import Folder, some
from jaxcl.data.image_finder import Finder
from jaxcl.data.settings import Data
from jaxcl.data.tables import Row
from jaxcl.errors import InputError


class Lists:
    def __init__(self, root: Path, files: Sequence[Path], data: Data):
        self._root, self._data, self._finder = root, data, Finder(root, files)
        texts = [file for file in files if file.suffix.lower() in tables.SUFFIXES]
        # A file that is named after an image describes that one, as its bounding boxes do.
        stems = {file.stem for file in files if images.is_image(file)} if texts else set()
        self._texts = [file for file in texts if file.parent == root or file.stem not in stems]
        self._on_top = [
            file
            for file in self._texts
            if file.parent == root or (file.parent.parent == root and file.suffix != ".txt")
        ]
        self._others = [file for file in files if file.suffix.lower() in (".json", ".mat")]
        self.used: list[Path] = []

    def advice(self) -> str:
        """For a message on folders that give no classes."""
        found = [file for file in self._on_top if file.suffix.lower() != ".txt" or self._is(file)]
        found = [file for file in found if "submission" not in file.name.lower()]
        found.sort(key=lambda file: (names.split_of(file.stem) != "train", not self._is(file)))
        if found:
            return f"If {found[0].name} has the labels, name it: data.source={found[0]}."
        return "A CSV file with the columns filename and label can be the source instead."

    def labels_in(self, heap: Folder, classes: set[str]) -> dict[Path, str]:
        """From a list in that folder, or one beside it that is named for the same split."""
        split, inside = names.split_of(heap.name) or "test", set(heap.every_image())
        for path in self._texts:
            beside = path.parent == heap.path.parent and names.split_of(path.stem) == split
            if (beside or path.parent == heap.path) and self._is(path):
                rows = image_lists.rows(path, self._data)
                given = [labels.composed(row.cells["label"]) for row in rows]
                if classes.intersection(given):
                    files = image_lists.files_of(path, rows, self._finder, split)
                    _check_once(rows, files)
                    self.used.append(path)
                    return {f: own for f, own in zip(files, given, strict=True) if f in inside}
        return {}

    def check_agreement(self, classes: Mapping[Path, str]) -> None:
        """Folders may only be shards of a download, whose labels are in a list."""
        for path, rows, files in self._labelled():
            both = zip(files, rows, strict=True)
            pairs = {(classes[file], row.cells["label"]) for file, row in both if file in classes}
            ours, theirs = ({pair[i] for pair in pairs} for i in (0, 1))
            if len(theirs) > 1 and len(pairs) > min(len(ours), len(theirs)):
                raise two_readings(
                    self._root,
                    f"{path.name} has the classes ({some(sorted(theirs))}): set data.source={path}",
                    f"the folders are the classes ({some(sorted(ours))}): set data.layout=class",
                )

    def check_none_tested(self, train: Mapping[Path, object]) -> None:
        """For folders that have a test set of their own."""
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
        listed: dict[str, dict[Path, Path]] = {}  # By split: each image, and the list that has it.
        known = set(files)
        for path, file, split in self._splits():
            if file in known:
                listed.setdefault(split, {})[file] = path
        if not (tests := [split for split in table_columns.TEST_NAMES if split in listed]):
            return files, [], self._unread_splits()
        test, held = listed[tests[0]], {file for split in tests for file in listed[split]}
        for file in (file for file in listed.get("train", ()) if file in test):
            raise InputError(
                f"{file} is a training image in {listed['train'][file]} and a test image in "
                f"{test[file]}. Name the lists that do not apply in data.exclude."
            )
        self.used += sorted({path for own in listed.values() for path in own.values()})
        train = [file for file in files if file in listed.get("train", known) and file not in held]
        lists = some(inventory.within(self._root, path) for path in self.used)
        note = f"The images in {self._root} are split as these lists say: {lists}."
        return train, [file for file in files if file in test], {note: ()}

    def _splits(self) -> Iterator[tuple[Path, Path, str]]:
        """A list, an image and its split: from a column, or else from the list's name."""
        with_column = set()
        for path, rows, files in self._labelled():
            for row, file in zip(rows, files, strict=True):
                if "split" in row.cells:
                    with_column.add(path)
                    yield path, file, table_columns.split_named(row.where, row.need("split"))
        for path in self._texts:
            if path in with_column or not (split := names.split_of(path.stem)):
                continue
            for where, name, files in self._named_in(path):
                if len(files) > 1:
                    raise InputError(
                        f"{where}: {name} could be {files[0]} or {files[1]}. Give its whole path, "
                        f"or if this lists no split, set data.exclude={path.name}."
                    )
                yield path, files[0], split

    def _named_in(self, path: Path) -> Iterator[tuple[str, str, list[Path]]]:
        """Each line that names an image, with or without a label, and the files that fit."""
        for number, line in enumerate(tables.text_of(path).split("\n"), 1):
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

    def _labelled(self) -> Iterator[tuple[Path, list[Row], list[Path]]]:
        for path in filter(self._is, self._on_top):
            with contextlib.suppress(InputError):  # It is of other images, or no list after all.
                rows, split = image_lists.rows(path, self._data), names.split_of(path.stem)
                yield path, rows, image_lists.files_of(path, rows, self._finder, split or "train")

    def _is(self, path: Path) -> bool:
        try:
            return image_lists.is_list(path, self._data)
        except InputError:  # Not every file with such a name holds text.
            return False


def _check_once(rows: Sequence[Row], files: Sequence[Path]) -> None:
    seen: dict[Path, Row] = {}
    for row, file in zip(rows, files, strict=True):
        if seen.setdefault(file, row) is not row:
            raise InputError(f"{row.where}: {file.name} is already listed in {seen[file].where}.")
