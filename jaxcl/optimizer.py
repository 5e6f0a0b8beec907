"""The optimiser's settings. They are leaves, so that they change without a new compilation."""

import optax

from jaxcl.bounds import Fraction, NonNegative, Positive
from jaxcl.pytree import Node, static


class Optimizer(Node, kw_only=True):
    """SGD as PyTorch has it: v ← momentum · v + g + weight_decay · θ, then θ ← θ − rate · v."""

    learning_rate: Positive = 0.1
    momentum: Fraction = 0.9
    weight_decay: NonNegative = 0.0
    reset: bool = static(default=True)  # Clear v at a task's end. Never in an online stream.


def sgd(settings: Optimizer) -> optax.GradientTransformation:
    # Named, because the names are stored in checkpoints.
    return optax.named_chain(
        ("decay", optax.add_decayed_weights(settings.weight_decay)),
        ("momentum", optax.trace(settings.momentum)),
        ("rate", optax.scale(-settings.learning_rate)),
    )
