"""The folders that hold images, as a tree."""

import dataclasses
import functools
from collections.abc import Iterable
from pathlib import Path

from jaxcl.data import labels
from jaxcl.data.readers import names


@dataclasses.dataclass(eq=False)
class Folder:
    path: Path
    images: list[Path] = dataclasses.field(default_factory=list)  # Directly in it.
    inner: list["Folder"] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def name(self) -> str:
        return labels.normalise_accents(self.path.name).strip()

    @functools.cached_property
    def height(self) -> int:
        """The levels of folders below it, without those such as images/ and masks/."""
        inner = (folder for folder in self.inner if not names.is_masks(folder.name))
        return max((f.height + (not names.is_container(f.name)) for f in inner), default=0)

    def every_image(self) -> list[Path]:
        return [*self.images, *(file for folder in self.inner for file in folder.every_image())]


def tree(root: Path, images: Iterable[Path]) -> Folder:
    found = {root: Folder(root)}

    def folder(path: Path) -> Folder:
        if path not in found:
            found[path] = Folder(path)
            folder(path.parent).inner.append(found[path])
        return found[path]

    for file in images:
        folder(file.parent).images.append(file)
    return found[root]


def some(names: Iterable[str]) -> str:
    """The first few, for a message."""
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct[:4]) + (", ..." if len(distinct) > 4 else "")
