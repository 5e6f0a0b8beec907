"""Paths and PIL images as inputs, decoded by the readers that decode a data set's."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from jaxcl.data.files import reading
from jaxcl.data.readers.images import decoding
from jaxcl.errors import InputError

_KINDS = str, os.PathLike, Image.Image


def files_in(x: Any, where: str) -> list[decoding.File] | None:
    """The images that `x` lists, or None if it is anything else, such as an array of pixels."""
    if isinstance(x, _KINDS):
        raise InputError(f"{where} is one image or path. Pass a list, with one for each row.")
    is_column = getattr(x, "ndim", 0) == 1 and getattr(x.dtype, "kind", "") in ("O", "U", "T")
    items = list(x) if is_column or isinstance(x, list | tuple) else []
    if not any(isinstance(item, _KINDS) for item in items):
        return None
    if all(isinstance(item, Image.Image) and item.mode == "F" for item in items):
        return None  # The readers take no floats, and NumPy does.
    return [_file(item, f"Row {row} of {where}") for row, item in enumerate(items)]


def decoded(files: Sequence[decoding.File], shape: tuple[int, ...]) -> np.ndarray:
    """[rows, height, width, channels] Bytes."""
    return decoding.decode_lazily(files, decoding.Shape(*shape))[:]


def can_decode_to(shape: tuple[int, ...], dtype: str) -> bool:
    return dtype == "uint8" and len(shape) == 3 and shape[-1] in (1, 3)


def are_loaded(files: Sequence[decoding.File]) -> bool:
    return all(isinstance(file, decoding.Loaded) for file in files)


def common_shape(
    files: Sequence[decoding.File], image_size: int | None, side: int | None
) -> tuple[int, ...]:
    """Choose it as the readers do, with their warnings. `side` is what the network takes."""
    sizes = set(map(decoding.size_as_seen, files)) if are_loaded(files) else set()
    if len(sizes) == 1:  # As good as an array, which is kept however large it is.
        side = max(*sizes.pop())
    shape, notes = decoding.common_shape(files, image_size, side)
    for note in notes:
        warnings.warn(note, stacklevel=1)
    return tuple(shape)


def _file(item: Any, where: str) -> decoding.File:
    if isinstance(item, Image.Image):
        with reading(where):
            item.load()  # Now, since threads must not share an open file.
        return decoding.Loaded(where, item)
    if not isinstance(item, str | os.PathLike):
        raise InputError(
            f"{where} is of type {type(item).__name__}, and other rows are paths or PIL images."
        )
    return Path(os.path.expanduser(item))
