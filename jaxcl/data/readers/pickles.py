"""Unpickle safely: build NumPy arrays and built-in values, and call nothing else."""

import collections
import math
import pickle
from typing import IO, Any

import numpy as np


class _Array(np.ndarray):
    """Takes no more room than its content in the file does, whatever shape it claims."""

    def __setstate__(self, state: Any) -> None:
        shape, dtype, _, content = state[-4:]
        item_size = 1 if dtype.hasobject else dtype.itemsize
        if dtype.fields or len(content) != math.prod(shape) * item_size:
            raise pickle.UnpicklingError(f"an array's content does not fit its shape {shape}")
        super().__setstate__(state)


def _latin1(text: str, encoding: str) -> bytes:
    """Decode bytes as Python 3 writes them in protocol 2."""
    if encoding != "latin1":
        raise pickle.UnpicklingError(f"it asks for the codec {encoding!r}")
    return text.encode("latin1")


_ALLOWED: dict[tuple[str, str], Any] = {
    ("numpy", "ndarray"): None,  # Only ever an argument of _reconstruct.
    ("numpy", "dtype"): np.dtype,
    ("numpy.core.multiarray", "_reconstruct"): lambda *_: _Array(0),
    # NumPy's own builders are private and have moved between versions, so ask it for them.
    ("numpy.core.multiarray", "scalar"): np.int64(0).__reduce_ex__(2)[0],
    ("numpy.core.numeric", "_frombuffer"): np.zeros(1).__reduce_ex__(5)[0],
    ("_codecs", "encode"): _latin1,
    ("collections", "OrderedDict"): collections.OrderedDict,
}


class _Restricted(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        try:
            return _ALLOWED[module.replace("numpy._core", "numpy.core"), name]
        except KeyError:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}") from None


def load(file: IO[bytes]) -> Any:
    """Load a pickle that Python 2 or 3 wrote."""
    return _Restricted(file, encoding="bytes").load()


def entries(file: IO[bytes], *keys: str) -> list[Any]:
    """Return these values of a pickled dict."""
    content = load(file)
    if not isinstance(content, dict):
        raise ValueError(f"it holds a {type(content).__name__}, not a dict")
    content = {text(key): value for key, value in content.items()}
    for key in keys:
        if key not in content:
            raise ValueError(f"it has no entry {key!r}")
    return [content[key] for key in keys]


def text(value: bytes | str) -> str:
    return value.decode() if isinstance(value, bytes) else value
