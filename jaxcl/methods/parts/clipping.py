"""Gradient clipping that slows the new task alone."""

import jax.numpy as jnp
import optax

from jaxcl.methods import (
    Part,
    Terms,
    bounds,
)


class PlasticityClipping(Part):
    """g_plasticity ← g_plasticity · min(1, max_norm / ‖g_plasticity‖)

    Attributes:
        max_norm: The longest that the new examples' gradient may be.
    """

    name = "clipping"
    max_norm: bounds.Positive = 0.3

    def gradients(self, gradients: Terms, own: None) -> Terms:
        """Clip the plasticity gradient, and leave the other as it is."""
        norm = optax.tree.norm(gradients.plasticity)
        factor = self.max_norm / jnp.maximum(norm, self.max_norm)
        return gradients.replace(plasticity=optax.tree.scale(factor, gradients.plasticity))
