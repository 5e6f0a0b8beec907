"""The supervised losses."""

from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from jaxcl.methods import (
    Forward,
    Part,
    Terms,
    bounds,
    masked,
)


def cross_entropy(logits: Array, y: Array, classes: Array) -> Array:
    """[rows] −log softmax(logits)[y], with the softmax over the mask `classes` only."""
    return optax.softmax_cross_entropy_with_integer_labels(masked(logits, classes), y)


def _one_mean(forward: Forward, losses: Array) -> Terms:
    """The shares of the new and the replayed rows in the mean over both."""
    return Terms(
        plasticity=forward.weighted_mean(jnp.where(forward.replayed, 0, losses)),
        stability=forward.weighted_mean(jnp.where(forward.replayed, losses, 0)),
    )


class CrossEntropy(Part):
    """CE(z, y) over the classes seen, as one mean over new and replayed rows."""

    def loss(self, forward: Forward, own: Any) -> Terms:
        """The new and the replayed examples' shares of that mean."""
        return _one_mean(forward, cross_entropy(forward.logits, forward.y, forward.seen))


class SeparateCrossEntropy(Part):
    """CE(new rows) + β · CE(replayed rows), each a mean of its own.

    Attributes:
        replay_weight: β.
    """

    name = "cross_entropy"
    replay_weight: bounds.NonNegative = 1.0

    def loss(self, forward: Forward, own: Any) -> Terms:
        """The first term as plasticity, and the second as stability."""
        losses = cross_entropy(forward.logits, forward.y, forward.seen)
        return Terms(
            plasticity=forward.weighted_mean(losses, ~forward.replayed),
            stability=self.replay_weight * forward.weighted_mean(losses, forward.replayed),
        )


class AsymmetricCrossEntropy(Part):
    """½ [CE(new rows, over their own classes) + CE(replayed rows)] (Caccia et al., 2022).

    New rows then push no old class down. With nothing to replay, the first term stands alone.
    """

    name = "cross_entropy"

    def loss(self, forward: Forward, own: Any) -> Terms:
        """The first term as plasticity, and the second as stability."""
        new, old = forward.valid & ~forward.replayed, forward.valid & forward.replayed
        present = jnp.zeros_like(forward.seen).at[forward.y].max(new)
        classes = jnp.where(forward.replayed[:, None], forward.seen, present)
        losses = cross_entropy(forward.logits, forward.y, classes) / (1 + old.any())
        return Terms(forward.weighted_mean(losses, new), forward.weighted_mean(losses, old))
