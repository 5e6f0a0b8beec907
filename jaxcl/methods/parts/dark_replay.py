"""Dark experience replay (Buzzega et al., 2020)."""

import jax.numpy as jnp
from jax import Array

from jaxcl.methods import (
    Forward,
    Output,
    Part,
    Terms,
    bounds,
)


class DarkReplay(Part):
    """α · mean over replayed rows and all classes of (z − z_stored)²

    Attributes:
        weight: α.
    """

    weight: bounds.NonNegative = 0.1

    def note(self, output: Output) -> Array:
        """The logits, to store as z_stored."""
        return output.logits

    def loss(self, forward: Forward, own: None) -> Terms:
        """The penalty, as stability. It is zero without a memory."""
        if forward.note is None:  # There is no memory.
            return Terms()
        error = jnp.square(forward.logits - forward.note).mean(-1)
        return Terms(stability=self.weight * forward.mean(error, forward.replayed))
