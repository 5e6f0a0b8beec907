"""Labelled rows from outside: checked, encoded by frozen layers, and given units of the head."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jaxcl.core.state import Weights
from jaxcl.data import labels
from jaxcl.data.column_names import Names
from jaxcl.data.readers import arrays
from jaxcl.errors import InputError
from jaxcl.evaluation.accuracy import block_size
from jaxcl.prepare.blueprint import Blueprint
from jaxcl.prepare.latent_cache import encode
from jaxcl.serving.inputs import rows
from jaxcl.serving.predictor import are_numbers, in_fixed_blocks

_FURTHEST = 1000  # Standard deviations.


class Labelled(NamedTuple):
    x: np.ndarray  # As the trained layers take it.
    y: np.ndarray  # Places among `names`.
    names: tuple[str, ...]

    @classmethod
    def from_batch(
        cls,
        x: Any,
        y: Any,
        blueprint: Blueprint,
        frozen: Weights | None,
        columns: Names,
        whose: str = "",
    ) -> Self:
        x = rows(x, blueprint.shape, blueprint.dtype, columns, f"{whose}x")
        y = arrays.as_array(f"{whose}y", y, may_be_empty=True)
        if y.shape not in ((len(x),), (len(x), 1)):
            raise InputError(
                f"{whose}y has shape {y.shape}, and needs a label for each of {len(x)} rows."
            )
        names, (places,) = labels.encode({f"{whose}y": y}, whole=True)
        if blueprint.dtype == "float32" and not whose:
            _refuse_outliers(x, blueprint)
        if blueprint.encoder and len(x):
            function = functools.partial(encode, blueprint.encoder, frozen)
            x = in_fixed_blocks(function, x, block_size(blueprint.encoder, 64))
        return cls(x, places, names)

    def units(self, class_names: Sequence[str]) -> np.ndarray:
        """[rows] Each one's place among `class_names`, or -1."""
        place = {name: unit for unit, name in enumerate(class_names)}
        return np.array([place.get(name, -1) for name in self.names], np.int32)[self.y]

    def only(self, chosen: np.ndarray) -> "Labelled":
        """The rows of this mask, and only their names."""
        present, y = np.unique(self.y[chosen], return_inverse=True)
        return Labelled(self.x[chosen], y.astype(np.int32), tuple(self.names[i] for i in present))

    def joined(self, other: "Labelled") -> "Labelled":
        """These rows, and then the other's."""
        if not (len(self.y) and len(other.y)):
            return other if len(other.y) else self
        names = tuple(dict.fromkeys(self.names + other.names))
        return Labelled(np.vstack([self.x, other.x]), np.append(self.y, other.units(names)), names)


NO_ROWS = Labelled(np.zeros(0), np.zeros(0, np.int32), ())


def _refuse_outliers(x: np.ndarray, blueprint: Blueprint) -> None:
    """One finite step on such a row wrecks the weights, and the memory would replay it."""
    distance = np.abs(x - np.array(blueprint.mean)) / blueprint.std
    if distance.max(initial=0) > _FURTHEST:
        place = np.unravel_index(distance.argmax(), x.shape)
        raise InputError(
            f"x has {x[place]:.4g} in row {place[0]}, which is {distance.max():.3g} standard "
            "deviations from the mean of the first data. Drop or clip it."
        )


def named_so_far(known: tuple[str, ...], batch: Labelled, y: Any, most: int) -> tuple[str, ...]:
    """A class that is new takes the next unit of the head."""
    new = [name for name in batch.names if name not in known]
    words, new_words = ([n for n in names if not are_numbers([n])] for names in (known, new))
    if new and words and np.asarray(y).dtype.kind in "iuf":
        raise InputError(
            f"y has numbers, and the classes so far have names such as {words[0]!r}. "
            "For places among them, pass np.array(learner.class_names)[y]."
        )
    if known and new_words and not words and np.asarray(y).dtype.kind == "b":
        raise InputError("y has True and False, and the classes so far are numbers.")
    if len(known) + len(new) > most:
        raise InputError(
            f"The class {new[most - len(known)]!r} is one too many: the learner has room for "
            f"{most}. Save it, and give Learner.load more as classes=."
        )
    if known and new_words and not words:
        warnings.warn(
            f"The classes so far are numbers, and {new_words[0]!r} is a name. It becomes a class "
            "of its own, and predict then returns text.",
            stacklevel=1,
        )
    return (*known, *new)
