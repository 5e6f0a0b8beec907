"""Dark experience replay (Buzzega et al., 2020)."""

import jax.numpy as jnp
from jax import Array

from jaxcl.core.state import Output
from jaxcl.methods.arguments import Forward, Terms
from jaxcl.methods.base import Part
from jaxcl.utils.bounds import NonNegative
from jaxcl.utils.pytree import Tree


class DarkReplay(Part):
    """α · mean over replayed rows and all classes of (z − z_stored)²"""

    weight: NonNegative = 0.1

    def note(self, output: Output) -> Array:
        return output.logits

    def loss(self, forward: Forward, own: Tree) -> Terms:
        if forward.note is None:  # There is no memory.
            return Terms()
        error = jnp.square(forward.logits - forward.note).mean(-1)
        return Terms(stability=self.weight * forward.mean(error, forward.replayed))
