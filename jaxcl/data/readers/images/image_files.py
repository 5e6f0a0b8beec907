"""Make a data set from image files with their labels and ids."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxcl.data.dataset import Dataset
from jaxcl.data.readers.assembly import assemble
from jaxcl.data.readers.images import decoding


def dataset(
    place: Path,
    files: Mapping[str, Sequence[decoding.File]],
    columns: Mapping[str, np.ndarray],
    side: int | None,
) -> Dataset:
    """`files` has each split's images, and `columns` is as `assemble` takes it."""
    shape, notes = decoding.common_shape([f for images in files.values() for f in images], side)
    x = {split: decoding.decode_lazily(images, shape) for split, images in files.items()}
    return assemble(str(place), x, columns).with_notes(*notes)
