"""Match a DataFrame's features to the training data's by column name, whatever their order."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcl.errors import InputError, some

Names = tuple[str, ...] | None


def from_table(x: Any) -> Names:
    """The column names of a pandas, Polars or Arrow table. None for an array."""
    return tuple(map(str, getattr(x, "column_names", getattr(x, "columns", ())))) or None


def reorder(array: np.ndarray, given: Names, wanted: Names, where: str) -> np.ndarray:
    """Reorder the columns of `array` from the `given` names to the `wanted` ones."""
    if given is None or given == wanted:
        return array
    place, known = {name: i for i, name in enumerate(given)}, set(wanted or ())
    if known.isdisjoint(given) and _are_places(given):
        return array
    if wanted is None or (known.isdisjoint(given) and _are_places(wanted)):
        warnings.warn(
            f"{where} has named columns, and the first data had none, so they are taken in the "
            "order that they have.",
            stacklevel=1,
        )
        return array
    missing, extra = [n for n in wanted if n not in place], [n for n in given if n not in known]
    if missing or extra:
        faults = [f"lacks {some(missing)}"] if missing else []
        faults += [f"has {some(extra)} besides"] if extra else []
        raise InputError(
            f"{where} must have the columns of the first data, but {' and '.join(faults)}."
        )
    if len(place) < max(len(given), len(wanted)):
        raise InputError(
            f"{where} differs from the first data in its columns, and some have the same name, so "
            "they cannot be matched. Give each its own."
        )
    return array[:, [place[name] for name in wanted]]


def _are_places(names: Sequence[str]) -> bool:
    """Whether they are 0, 1, 2 and so on, as pandas names the columns of an array."""
    return all(name == str(place) for place, name in enumerate(names))
