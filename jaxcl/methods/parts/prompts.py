"""The losses of L2P (Wang et al., 2022). The prompts themselves are in the network."""

import jax.numpy as jnp
from jax import Array

from jaxcl import InputError
from jaxcl.methods import Context, Forward, Part, Setup, Terms, bounds, cross_entropy


class TaskCrossEntropy(Part):
    """Cross-entropy with the softmax over the task's own classes, which pushes no old one down."""

    name = "cross_entropy"

    def init(self, setup: Setup) -> Array:
        """Start the mask of the task's classes empty."""
        return jnp.zeros(setup.classes, bool)

    def start_task(self, context: Context, counts: Array, own: Array) -> Array:
        """Mark the classes that the task has examples of."""
        return counts > 0

    def loss(self, forward: Forward, own: Array) -> Terms:
        """Compute the loss. Any replayed rows have the softmax over all classes seen."""
        classes = jnp.where(forward.replayed[:, None], forward.seen, own)
        losses = cross_entropy(forward.logits, forward.y, classes)
        return Terms(
            plasticity=forward.weighted_mean(losses * ~forward.replayed),
            stability=forward.weighted_mean(losses * forward.replayed),
        )


class KeyPull(Part):
    """λ · Σ (1 − cosine) between an image's query and the keys that it has chosen.

    Attributes:
        weight: λ.
    """

    weight: bounds.NonNegative = 0.1

    def loss(self, forward: Forward, own: None) -> Terms:
        """Return the pull, as plasticity. It trains the keys alone."""
        if "key_cosines" not in (forward.exposed or {}):
            raise InputError("KeyPull needs model.tuning=prompts.")
        return Terms(self.weight * forward.mean((1 - forward.exposed["key_cosines"]).sum(1)))
