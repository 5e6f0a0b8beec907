"""A-GEM (Chaudhry et al., 2019): the memory is not trained on, and only constrains the step."""

import jax.numpy as jnp
import optax

from jaxcl.methods import (
    Part,
    Terms,
)


class Projection(Part):
    """g ← g − (min(0, g·r) / r·r) r, where g is the plasticity and r the stability gradient."""

    def gradients(self, gradients: Terms, own: None) -> Terms:
        """The projected g, with r left out of the step."""
        g, r = gradients.plasticity, gradients.stability
        square = optax.tree.vdot(r, r)
        conflict = jnp.minimum(optax.tree.vdot(g, r), 0)
        factor = jnp.where(square > 0, -conflict / square, 0)
        return Terms(optax.tree.add_scale(g, factor, r), optax.tree.zeros_like(r))
