"""The optimiser's settings. They are leaves, so that they change without a new compilation."""

from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp
import optax
from jax import Array

from jaxcl.utils.bounds import Fraction, NonNegative, Positive
from jaxcl.utils.pytree import Node, static


class Optimizer(Node, kw_only=True):
    """SGD as PyTorch has it: v ← momentum · v + g + weight_decay · θ, then θ ← θ − rate · v."""

    learning_rate: Positive = 0.1
    later_learning_rate: Positive | None = None  # After the first task. None keeps the rate.
    momentum: Fraction = 0.9
    weight_decay: NonNegative = 0.0
    # Clear v at each task's end, or "once", at the first's. Never in an online stream.
    reset: bool | Literal["once"] = static(default=True)
    # From the rate to an optax optimiser, such as `optax.adam`, in place of SGD and its momentum.
    transform: Callable[[Any], optax.GradientTransformation] | None = static(default=None)

    def rate(self, task: Array | None) -> Any:
        if self.later_learning_rate is None or task is None:
            return self.learning_rate
        return jnp.where(task > 0, self.later_learning_rate, self.learning_rate)


def build(settings: Optimizer, task: Array | None = None) -> optax.GradientTransformation:
    decay, rate = optax.add_decayed_weights(settings.weight_decay), settings.rate(task)
    # Named, because the names are stored in checkpoints.
    if settings.transform is not None:
        return optax.named_chain(("decay", decay), ("transform", settings.transform(rate)))
    momentum = optax.trace(settings.momentum)
    return optax.named_chain(("decay", decay), ("momentum", momentum), ("rate", optax.scale(-rate)))
