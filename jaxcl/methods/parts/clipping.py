"""Gradient clipping that slows the new task alone."""

import jax.numpy as jnp
import optax

from jaxcl.methods.arguments import Terms
from jaxcl.methods.base import Part
from jaxcl.utils.bounds import Positive
from jaxcl.utils.pytree import Tree


class PlasticityClipping(Part):
    """g_plasticity ← g_plasticity · min(1, max_norm / ‖g_plasticity‖)"""

    name = "clipping"
    max_norm: Positive

    def gradients(self, gradients: Terms, own: Tree) -> Terms:
        norm = optax.tree.norm(gradients.plasticity)
        factor = self.max_norm / jnp.maximum(norm, self.max_norm)
        return gradients.replace(plasticity=optax.tree.scale(factor, gradients.plasticity))
