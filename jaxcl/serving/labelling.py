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
    """Convert class names to [names] labels. Those that the type cannot hold stay text."""
    dtype = np.dtype(label_type or "int64")
    labels = [_label(name, dtype) for name in names]
    are_text = [isinstance(label, str) for label in labels]
    if any(are_text):
        is_mixed = label_type and not all(are_text)
        return np.array(labels, object) if is_mixed else np.array(names, str)
    values = np.array(labels, np.int64)
    return values.astype(dtype) if (values.astype(dtype) == values).all() else values


def _label(name: str, dtype: np.dtype) -> str | int:
    if not re.fullmatch(_FITS.get(dtype.kind, "(?!)"), name):
        return name
    if dtype.kind == "b":
        return name == "True"
    return int(name) if -(2**63) <= int(name) < 2**63 else name


def is_number(name: str) -> bool:
    return bool(re.fullmatch(_FITS["i"], name))
