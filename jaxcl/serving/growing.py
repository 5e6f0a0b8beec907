"""Room for more classes, in a state that was stored with fewer."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxcl.core.state import State
from jaxcl.prepare.blueprint import Blueprint
from jaxcl.serving import bundles, steps
from jaxcl.serving.standalone import NO_WEIGHTS, Standalone, at_least
from jaxcl.utils.pytree import named, stored_leaf


def widened(blueprint: Blueprint, classes: int | None) -> Blueprint:
    """With so many classes, which must be no fewer. None keeps them."""
    if classes is None:
        return blueprint
    return dataclasses.replace(blueprint, classes=at_least(classes, blueprint.classes))


def grown(setup: Standalone, stored: Mapping[str, Any], source: object) -> State:
    """A state for `setup`, in which what `stored` lacks is as in a new learner.

    No method needs code for this, since each keeps its classes in order along an axis.
    """
    fresh = steps.init(setup.run, setup.example, NO_WEIGHTS)
    arrays = {name: _pasted(stored_leaf(stored, name), a) for name, a in named(fresh).items()}
    return bundles.filled(fresh, arrays, source)


def _pasted(stored: Any, fresh: jax.Array) -> Any:
    """An array with more classes or slots begins with the stored ones."""
    if stored is None or stored.ndim != fresh.ndim or np.greater(stored.shape, fresh.shape).any():
        return stored
    whole = np.array(fresh, stored.dtype)
    whole[tuple(map(slice, stored.shape))] = stored
    return whole
