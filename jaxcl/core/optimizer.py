"""The optimiser's settings. Its numbers are leaves, so they change without a new compilation."""

from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp
import optax
from jax import Array

from jaxcl.core.muon import muon
from jaxcl.utils.bounds import Fraction, NonNegative, Positive, PositiveCount
from jaxcl.utils.pytree import Node, static

_NAMED: dict[str, Callable[[Any], Any]] = {"adam": optax.adam, "muon": muon}


class Optimizer(Node, kw_only=True):
    """SGD as PyTorch has it: v ← momentum · v + g + weight_decay · θ, then θ ← θ − rate · v.

    Attributes:
        learning_rate: The rate.
        later_learning_rate: The rate after the first task, if it differs.
        momentum: SGD's.
        weight_decay: Added to the gradient, for every parameter.
        reset: Clear the optimiser's state at each task's end, or with "once" at the first's.
            An online stream never does.
        transform: "adam", "muon", or a function from the rate to an optax optimiser, such as
            `optax.lion`, in place of SGD and its momentum.
        schedule: A factor of the rate within each task: "cosine", or a function of the updates
            made in the task and of all that it will have.
        base_batch_size: The `stream.batch_size` that the rates are for. With another, they change
            in proportion. None leaves them as they are.
    """

    learning_rate: Positive = 0.1
    later_learning_rate: Positive | None = None
    momentum: Fraction = 0.9
    weight_decay: NonNegative = 0.0
    reset: bool | Literal["once"] = static(default=True)
    transform: Literal["adam", "muon"] | Callable[[Any], optax.GradientTransformation] | None = (
        static(default=None)
    )
    schedule: Literal["cosine"] | Callable[[Any, Any], Any] | None = static(default=None)
    base_batch_size: PositiveCount | None = static(default=None)


def for_batch(settings: Optimizer, batch_size: int) -> Optimizer:
    """Scale the rates from `base_batch_size` to this one."""
    if settings.base_batch_size is None:
        return settings
    factor = batch_size / settings.base_batch_size
    later = settings.later_learning_rate
    return settings.replace(
        learning_rate=factor * settings.learning_rate,
        later_learning_rate=later and factor * later,
        base_batch_size=None,
    )


def learning_rate(settings: Optimizer, task: Array | None, position: Array | None) -> Any:
    """`position` is the updates made in this task, and all that it will have."""
    rate: Any = settings.learning_rate
    if settings.later_learning_rate is not None and task is not None:
        rate = jnp.where(task > 0, settings.later_learning_rate, rate)
    if settings.schedule is None or position is None:
        return rate
    schedule = _cosine if settings.schedule == "cosine" else settings.schedule
    return rate * schedule(*position)


def build(settings: Optimizer, rate: Any = None) -> optax.GradientTransformation:
    decay = optax.add_decayed_weights(settings.weight_decay)
    rate = settings.learning_rate if rate is None else rate
    # Named, because the names are stored in checkpoints.
    if settings.transform is not None:
        transform = settings.transform
        transform = _NAMED[transform] if isinstance(transform, str) else transform
        return optax.named_chain(("decay", decay), ("transform", transform(rate)))
    momentum = optax.trace(settings.momentum)
    return optax.named_chain(("decay", decay), ("momentum", momentum), ("rate", optax.scale(-rate)))


def _cosine(step: Array, steps: Array) -> Array:
    return (1 + jnp.cos(jnp.pi * step / steps)) / 2
