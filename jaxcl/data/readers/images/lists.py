"""Read the lists that lie beside folders of images, for the labels and the splits in them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxcl.data.readers import splits
from jaxcl.data.readers.images import decoding
from jaxcl.data.readers.images.finder import Finder
from jaxcl.data.readers.tables import examples
from jaxcl.data.settings import Data
from jaxcl.errors import InputError


class ImageList(NamedTuple):
    path: Path
    labels: dict[Path, str]  # Empty if it has none, and so is `splits`.
    splits: dict[Path, str]
    signs: list[str]


def beside(root: Path, files: Sequence[Path], data: Data) -> Iterator[ImageList]:
    """Read each table near the top that names some of the images."""
    finder = Finder(root, None, files)
    tables = list(filter(examples.is_table, files))
    # A file that is named after an image describes that one, as its bounding boxes do.
    stems = {file.stem for file in files if decoding.is_image(file)} if tables else set()
    for path in tables:
        is_near = root in path.parents[: 1 if path.suffix.lower() == ".txt" else 2]
        is_named = splits.named_in(path.stem) and path.stem not in stems
        if (is_near or is_named) and "submission" not in path.name.lower():
            try:
                yield from _read(path, finder, data)
            except InputError as error:
                if is_named or path.suffix.lower() != ".txt":  # Any other may be no table at all.
                    remedy = f"To do without it, set data.exclude={path.name}."
                    raise InputError(f"{error} {remedy}") from error


def _read(path: Path, finder: Finder, data: Data) -> Iterator[ImageList]:
    named = splits.named_in(path.stem)
    if named in splits.LOOSE_NAMES and not splits.is_split(path.stem):  # As eval_results.csv is.
        named = None
    table = examples.read_table(path, data, head=True)
    column = table.file_column()
    names = table.frame[column].dropna().astype(str) if column else ()
    if not any(finder.candidates(path.parent, name) for name in names):
        return
    table = examples.read_table(path, data)
    found, rows = table.label_columns(), len(table.frame)
    labels = table.texts(found[0]) if len(found) == 1 else []
    in_splits = table.row_splits() or ([named] * rows if named else [])
    images = []
    if labels or in_splits:
        images = finder.images(table, labels or [""] * rows, in_splits or [""] * rows)
    pairs = (dict(zip(images, values, strict=False)) for values in (labels, in_splits))
    yield ImageList(path, next(pairs), next(pairs), [] if in_splits else table.signs())
