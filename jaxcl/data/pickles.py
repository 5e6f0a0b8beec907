"""Unpickling that builds NumPy arrays and built-in values, and calls nothing else."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np


def _latin1(text: str, encoding: str) -> bytes:
    """How Python 3 writes bytes in protocol 2."""
    if encoding != "latin1":
        raise pickle.UnpicklingError(f"it asks for the codec {encoding!r}")
    return text.encode("latin1")


_ALLOWED: dict[tuple[str, str], Any] = {
    ("numpy", "ndarray"): np.ndarray,
    ("numpy", "dtype"): np.dtype,
    # NumPy's own builders are private and have moved between versions, so ask it for them.
    ("numpy.core.multiarray", "_reconstruct"): np.zeros(1).__reduce_ex__(2)[0],
    ("numpy.core.multiarray", "scalar"): np.int64(0).__reduce_ex__(2)[0],
    ("numpy.core.numeric", "_frombuffer"): np.zeros(1).__reduce_ex__(5)[0],
    ("_codecs", "encode"): _latin1,
}


class _Restricted(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        try:
            return _ALLOWED[module.replace("numpy._core", "numpy.core"), name]
        except KeyError:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}") from None


def load_dict(path: Path) -> dict[str, Any]:
    """A pickled dict, written by Python 2 or 3."""
    with path.open("rb") as file:
        content = _Restricted(file, encoding="bytes").load()
    if not isinstance(content, dict):
        raise ValueError(f"it holds a {type(content).__name__}, not a dict")
    return {text(key): value for key, value in content.items()}


def text(value: bytes | str) -> str:
    return value.decode() if isinstance(value, bytes) else value
