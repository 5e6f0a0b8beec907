"""The supervised losses."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxcl.methods import Forward, Part, Terms, bounds, masked, static


def cross_entropy(logits: Array, y: Array, classes: Array) -> Array:
    """Compute −log softmax(logits)[y], [rows], with the softmax over the mask `classes` only."""
    return optax.softmax_cross_entropy_with_integer_labels(masked(logits, classes), y)


def _one_mean(forward: Forward, losses: Array) -> Terms:
    """Split the mean of `losses[rows]` into the shares of the new and the replayed rows."""
    return Terms(
        plasticity=forward.weighted_mean(jnp.where(forward.replayed, 0, losses)),
        stability=forward.weighted_mean(jnp.where(forward.replayed, losses, 0)),
    )


class CrossEntropy(Part):
    """CE(z, y) over the classes seen, as one mean over new and replayed rows."""

    def loss(self, forward: Forward, own: Any) -> Terms:
        """Split that mean into the new and the replayed examples' shares."""
        return _one_mean(forward, cross_entropy(forward.logits, forward.y, forward.seen))


class SmoothedCrossEntropy(Part):
    """`CrossEntropy` with label smoothing (Szegedy et al., 2016), over the classes seen.

    Its loss has a finite minimum, so rows that are replayed again and again stop pushing the
    features outwards.

    Attributes:
        smoothing: The share of the target that is spread evenly.
    """

    name = "cross_entropy"
    smoothing: bounds.Fraction = 0.1

    def loss(self, forward: Forward, own: Any) -> Terms:
        """Split the mean into the new and the replayed examples' shares."""
        log_p = jax.nn.log_softmax(masked(forward.logits, forward.seen))
        even = -jnp.where(forward.seen, log_p, 0).sum(1) / forward.seen.sum()
        hard = cross_entropy(forward.logits, forward.y, forward.seen)
        return _one_mean(forward, hard + self.smoothing * (even - hard))


class SeparateCrossEntropy(Part):
    """CE(new rows) + β · CE(replayed rows), each a mean of its own.

    Attributes:
        replay_weight: β.
    """

    name = "cross_entropy"
    replay_weight: bounds.NonNegative = 1.0

    def loss(self, forward: Forward, own: Any) -> Terms:
        """Return the first term as plasticity, and the second as stability."""
        losses = cross_entropy(forward.logits, forward.y, forward.seen)
        return Terms(
            plasticity=forward.weighted_mean(losses, ~forward.replayed),
            stability=self.replay_weight * forward.weighted_mean(losses, forward.replayed),
        )


class AsymmetricCrossEntropy(Part, kw_only=True):
    """α · CE(new rows, over their own classes) + β · CE(replayed rows) (Caccia et al., 2022).

    New rows then push no old class down. With nothing to replay, the first term has weight 1.

    Attributes:
        new_weight: α.
        replay_weight: β.
        keep_unseen: Keep the classes not yet seen in the new rows' softmax, as the authors do.
    """

    name = "cross_entropy"
    new_weight: bounds.NonNegative = 0.5
    replay_weight: bounds.NonNegative = 0.5
    keep_unseen: bool = static(default=False)

    def loss(self, forward: Forward, own: Any) -> Terms:
        """Return the first term as plasticity, and the second as stability."""
        new = forward.valid & ~forward.replayed
        old = forward.valid & forward.replayed
        present = jnp.zeros_like(forward.seen).at[forward.y].max(new)
        if self.keep_unseen:
            present |= ~forward.seen
        classes = jnp.where(forward.replayed[:, None], forward.seen, present)
        losses = cross_entropy(forward.logits, forward.y, classes)
        new_weight = jnp.where(old.any(), self.new_weight, 1)
        return Terms(
            plasticity=new_weight * forward.weighted_mean(losses, new),
            stability=self.replay_weight * forward.weighted_mean(losses, old),
        )
