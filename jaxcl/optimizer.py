"""The optimiser's settings. They are leaves, so that they change without a new compilation."""

from typing import Any, Literal

import jax.numpy as jnp
import optax
from jax import Array

from jaxcl.bounds import Fraction, NonNegative, Positive
from jaxcl.pytree import Node, static


class Optimizer(Node, kw_only=True):
    """SGD as PyTorch has it: v ← momentum · v + g + weight_decay · θ, then θ ← θ − rate · v."""

    learning_rate: Positive = 0.1
    later_learning_rate: Positive | None = None  # After the first task. None keeps the rate.
    momentum: Fraction = 0.9
    weight_decay: NonNegative = 0.0
    # Clear v at each task's end, or "once", at the first's. Never in an online stream.
    reset: bool | Literal["once"] = static(default=True)


def sgd(settings: Optimizer, task: Array | None = None) -> optax.GradientTransformation:
    rate: Any = settings.learning_rate
    if settings.later_learning_rate is not None and task is not None:
        rate = jnp.where(task > 0, settings.later_learning_rate, rate)
    # Named, because the names are stored in checkpoints.
    return optax.named_chain(
        ("decay", optax.add_decayed_weights(settings.weight_decay)),
        ("momentum", optax.trace(settings.momentum)),
        ("rate", optax.scale(-rate)),
    )
