"""The supervised loss."""

import jax.numpy as jnp
import optax

from jaxcl.evaluation import masked
from jaxcl.methods.base import Forward, Part, Terms
from jaxcl.pytree import Tree


class CrossEntropy(Part):
    """CE(z, y) over the classes seen, as one mean over new and replayed rows."""

    name = "cross_entropy"

    def loss(self, forward: Forward, own: Tree) -> Terms:
        logits = masked(forward.logits, forward.seen)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, forward.y)
        return Terms(
            plasticity=forward.weighted_mean(jnp.where(forward.replayed, 0, losses)),
            stability=forward.weighted_mean(jnp.where(forward.replayed, losses, 0)),
        )
