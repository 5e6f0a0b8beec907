"""Find the image that a list names, though the name may lack its folders or its extension."""

import collections
import functools
import posixpath
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from jaxcl.data import labels
from jaxcl.data.files import first
from jaxcl.data.readers import inventory, names
from jaxcl.data.readers.images import decoding
from jaxcl.errors import InputError

_DEPTH = 3  # A list may lie in a home folder, all of which would take long to search.


class Finder:
    def __init__(self, root: Path, files: Sequence[Path] | None = None):
        self._root, self._files = root, files

    def ending_in(self, name: str) -> list[Path]:
        """The images whose paths end in `name`."""
        name = posixpath.normpath(labels.normalise_accents(name.replace("\\", "/")))
        if not decoding.is_image(path := Path(name)):
            return self._by_ending.get(name, [])
        found = self._by_ending.get(name.removesuffix(path.suffix), [])
        return [file for file in found if file.suffix == path.suffix]

    def find(self, where: str, folder: Path, name: str, label: str, split: str) -> Path:
        """Find a file of a list in `folder`, which may spell slashes and accents differently."""
        forward = name.replace("\\", "/")
        spellings = name, *(unicodedata.normalize(form, forward) for form in ("NFC", "NFD"))
        if file := first(folder, *spellings, f"images/{forward}"):
            return file
        if "/" in forward and (file := first(folder.parent, forward)):  # As from lists/train.txt.
            return file
        found = self.ending_in(f"{label}/{name}") or self.ending_in(name)
        splits = {file: self._split_above(file, label) for file in found}
        # A file that is missing from train/ must not be made up for by its namesake in test/.
        found = [f for f in found if splits[f] == split] or [
            f for f in found if split != "train" or splits[f] is None
        ]
        found = [f for f in found if not names.suggests_masks(f.parent.name)] or found
        if len(found) > 1:
            raise InputError(
                f"{where}: {name} could be {found[0]} or {found[1]}. Give its whole path."
            )
        if not found:
            raise InputError(f"{where}: there is no file {folder / name}.")
        return found[0]

    def _split_above(self, file: Path, label: str) -> str | None:
        above = file.parts[len(self._root.parts) : -1]
        return next(filter(None, (names.split_of(part) for part in above if part != label)), None)

    @functools.cached_property
    def _by_ending(self) -> dict[str, list[Path]]:
        files = inventory.walk(self._root, _DEPTH) if self._files is None else self._files
        found = collections.defaultdict(list)
        for file in filter(decoding.is_image, files):
            name = inventory.relative_name(self._root, file.with_suffix(""))
            parts = labels.normalise_accents(name).split("/")
            for start in range(len(parts)):
                found["/".join(parts[start:])].append(file)
        return found
