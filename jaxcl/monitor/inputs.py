"""Turn a caller's arrays and numbers into NumPy's, without importing the caller's framework."""

import contextlib
import operator
from collections.abc import Iterator, Set
from typing import Any

import numpy as np

from jaxcl.errors import InputError


def as_array(given: Any, what: str) -> np.ndarray:
    """Convert an array of any framework. `what` names the argument in an error."""
    if hasattr(given, "detach"):  # PyTorch's, which may have a gradient or lie on a GPU.
        given = given.detach().cpu()
        if given.is_floating_point() and given.element_size() < 4:
            given = given.float()  # NumPy has no bfloat16.
    elif isinstance(given, Set | Iterator):
        given = list(given)
    try:
        array = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{what} cannot be read as an array: {error}") from error
    if array.dtype.kind == "V" and "float" in array.dtype.name:  # JAX's bfloat16.
        return array.astype(np.float32)
    return array


def as_labels(given: Any, what: str) -> np.ndarray:
    """Convert labels to [rows] whole numbers or names."""
    array = as_array(given, what)
    if array.ndim != 1 or not len(array):
        raise InputError(f"{what} must be a list of labels, and not of shape {array.shape}.")
    kind = array.dtype.kind
    if kind in "iuU":
        return array
    is_exact = kind == "f" and (np.abs(array) < np.float64(2**53)).all()
    if kind == "b" or (is_exact and (array == array.round()).all()):
        return array.astype(np.int64)
    if kind in "OST":  # As from pandas or HDF5, or numbers beyond 64 bits.
        items = array.tolist()
        items = [i.decode(errors="backslashreplace") if isinstance(i, bytes) else i for i in items]
        if all(isinstance(item, str) for item in items):
            return np.array(items)
        if all(isinstance(item, int | np.integer) for item in items):
            return np.array(list(map(int, items)), object)
    raise InputError(
        f"{what} must be all whole numbers or all names, and has {array[:3].tolist()} "
        f"of type {array.dtype}."
    )


def categories_of(given: Any) -> list[Any] | None:
    """Return the labels of a pandas categorical in the order of its codes, or else None."""
    categories = getattr(getattr(given, "cat", given), "categories", None)
    return None if categories is None else as_label_list(categories, "The categories")


def as_label_list(given: Any, what: str) -> list[Any]:
    """Convert one label or several to a list."""
    return as_labels(np.atleast_1d(as_array(given, what)), what).tolist()


def as_number(given: Any, what: str) -> float:
    array = as_array(given, what)
    if array.size != 1 or array.dtype.kind not in "fiu":
        raise InputError(f"{what} must be one number, not {array.dtype} of shape {array.shape}.")
    return float(array.item())


def as_loss(given: Any) -> float:
    with np.errstate(over="ignore"):  # Traces hold float32.
        return float(np.float32(as_number(given, "loss")))


def as_count(given: Any, what: str, least: int, most: int) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(given, bool) and least <= operator.index(given) <= most:
            return operator.index(given)
    raise InputError(f"{what} must be a whole number from {least} to {most:,}, not {given!r}.")
