"""Find the images that a list names, though a name may lack its folders or its extension."""

import collections
import functools
import posixpath
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from jaxcl.data.files import drop_excluded, first_file, relative_name, walk
from jaxcl.data.labels import normalise_accents
from jaxcl.data.readers import splits
from jaxcl.data.readers.images import decoding
from jaxcl.data.readers.tables.table import TableFile
from jaxcl.errors import InputError

_DEPTH = 3  # A list may lie in a home folder, all of which would take long to search.


class ImageFinder:
    """Finds listed images among `files`, or else in the few levels of folders under `root`."""

    def __init__(self, root: Path, exclude: Sequence[str] | None, files: Sequence[Path] = ()):
        self._root = root
        self._exclude = exclude
        self._files = files

    def images(
        self, table: TableFile, labels: Sequence[str], in_splits: Sequence[str]
    ) -> list[Path]:
        """Return the one file that each row of a list names."""
        column = table.file_column() or "filename"
        images = []
        for row, name in enumerate(table.texts(column)):
            found = self.candidates(table.path.parent, name, labels[row], in_splits[row])
            if len(found) > 1:
                raise InputError(
                    f"{table.where(row)}: {name} could be {found[0]} or {found[1]}. Give its whole "
                    "path, or name the folder that has no examples in data.exclude."
                )
            if not found:
                hint = f" If the other columns are the features, set data.exclude={column}."
                raise InputError(
                    f"{table.where(row)}: there is no file {table.path.parent / name}."
                    + (hint if len(table.frame.select_dtypes("number").columns) > 1 else "")
                )
            images.append(found[0])
        return images

    def candidates(self, folder: Path, name: str, label: str = "", split: str = "") -> list[Path]:
        """Return the files that fit a name in a list in `folder`, however it spells a slash."""
        name = name.replace("\\", "/")
        spellings = (unicodedata.normalize(form, name) for form in ("NFC", "NFD"))
        file = first_file(folder, *spellings, f"images/{name}")
        if not file and "/" in name:  # As from lists/train.txt.
            file = first_file(folder.parent, name)
        if file:
            return [file]
        name = posixpath.normpath(normalise_accents(name))
        found = self._by_ending.get(f"{label}/{name}") or self._by_ending.get(name, [])
        above = {file: self._split_above(file, label) for file in found}
        # A file that is missing from train/ must not be made up for by its namesake in test/.
        rest = [file for file in found if split != "train" or not above[file]]
        return [file for file in found if above[file] == split] or rest

    def _split_above(self, file: Path, label: str) -> str | None:
        above = (part for part in file.parts[len(self._root.parts) : -1] if part != label)
        return next(filter(None, map(splits.named_in, above)), None)

    @functools.cached_property
    def _by_ending(self) -> dict[str, list[Path]]:
        files = self._files or list(walk(self._root, _DEPTH))
        kept = drop_excluded(self._root, files, self._exclude)
        found = collections.defaultdict(list)
        for file in filter(decoding.is_image, kept):
            parts = normalise_accents(relative_name(self._root, file)).split("/")
            for ending in ("/".join(parts[start:]) for start in range(len(parts))):
                found[ending].append(file)
                found[ending.removesuffix(file.suffix)].append(file)
        return found


def check_listed_once(listed: Sequence[tuple[TableFile, Sequence[Path | str]]]) -> None:
    """Refuse an image that has two rows. Each table comes with its rows' images."""
    seen: dict[Path | str, tuple[TableFile, int]] = {}
    for table, images in listed:
        for row, image in enumerate(images):
            if image in seen:
                other, earlier = seen[image]
                raise InputError(
                    f"{table.where(row)}: {image} is already listed in {other.where(earlier)}."
                )
            seen[image] = table, row
