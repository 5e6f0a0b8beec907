"""Labels come back in the type that they were given in. Within a learner, they are names."""

import functools
import re
from typing import Any

import numpy as np

LabelType = str | None  # NumPy's name for it. None is numbers if all are, and else text.

_FITS = {"b": "True|False", **dict.fromkeys("iuf", r"0|-?[1-9][0-9]{0,18}")}


def type_of(y: Any) -> LabelType:
    array = np.asarray(y)
    if array.dtype == object:
        array = np.array(array.tolist())
    return array.dtype.name if array.dtype.kind in _FITS else "str"


@functools.lru_cache(16)
def label_array(names: tuple[str, ...], label_type: LabelType = None) -> np.ndarray:
    """Convert class names to [names] labels, or leave them as text if the type cannot hold all."""
    dtype = np.dtype(label_type or "int64")
    if not all(re.fullmatch(_FITS.get(dtype.kind, "(?!)"), name) for name in names):
        return np.array(names, str)
    if dtype.kind == "b":
        return np.array(names, str) == "True"
    if not all(-(2**63) <= int(name) < 2**63 for name in names):
        return np.array(names, str)
    numbers = np.array(names, np.int64)
    return numbers.astype(dtype) if (numbers.astype(dtype) == numbers).all() else numbers


def is_number(name: str) -> bool:
    return bool(re.fullmatch(_FITS["i"], name))
