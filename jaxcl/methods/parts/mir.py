"""Maximally interfered retrieval (Aljundi et al., 2019)."""

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxcl.core.state import Batch
from jaxcl.methods.arguments import Context
from jaxcl.methods.base import Part
from jaxcl.methods.parts.cross_entropy import cross_entropy
from jaxcl.utils.bounds import PositiveCount
from jaxcl.utils.pytree import Tree, static


class Interference(Part):
    """Replay the candidates whose loss rises most under θ′ = θ − rate · ∇CE(new rows)."""

    candidates: PositiveCount = static(default=5)  # For each row that is replayed.

    def choose(self, context: Context, new: Batch, count: int, own: Tree) -> tuple[Array, Array]:
        assert context.memory is not None
        slots, valid = context.draw(min(self.candidates * count, len(context.memory.group)))
        old, params = context.stored(slots, valid), context.student.params

        def losses(params: Tree, rows: Batch) -> Array:
            weights = context.student.replace(params=params)
            output, _ = context.network.train(weights, rows.x, rows.valid, key=context.key)
            return jnp.where(rows.valid, cross_entropy(output.logits, rows.y, context.seen), 0)

        gradient = jax.grad(lambda p: losses(p, new).sum() / new.valid.sum())(params)
        virtual = optax.tree.add_scale(params, -context.learning_rate, gradient)
        rise = losses(virtual, old) - losses(params, old)
        # In the order of the draw, so that with one candidate a row this is plain replay.
        best = jnp.sort(lax.top_k(jnp.where(valid, rise, -jnp.inf), count)[1])
        return slots[best], valid[best]
