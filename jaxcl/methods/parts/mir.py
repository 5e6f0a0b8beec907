"""Maximally interfered retrieval (Aljundi et al., 2019)."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxcl.methods import Batch, Context, Part, bounds, cross_entropy, static


class Interference(Part):
    """Replay the candidates whose loss rises most under θ′ = θ − rate · ∇CE(new rows).

    Attributes:
        candidates: For each example that is replayed.
        other_classes: Online, draw no candidate of the new rows' classes, unless that leaves none.
            The authors draw none of the current task, which an online stream does not name.
    """

    candidates: bounds.PositiveCount = static(default=5)
    other_classes: bool = static(default=False, kw_only=True)

    def choose(self, context: Context, new: Batch, count: int, own: None) -> tuple[Array, Array]:
        """Draw `candidates` × `count` slots, and keep the `count` whose loss rises most."""
        among = None
        if self.other_classes and context.task_step is None:
            stored = context.stored(jnp.arange(context.capacity), context.used)
            among = ~jnp.zeros_like(context.seen).at[new.y].max(new.valid)[stored.y]
            among |= ~(among & stored.valid).any()
        slots, valid = context.draw(min(self.candidates * count, context.capacity), among)
        old = context.stored(slots, valid)
        params = context.student.params

        def losses(params: Any, rows: Batch) -> Array:
            output = context.apply(context.student.replace(params=params), rows.x, rows.valid)
            return jnp.where(rows.valid, cross_entropy(output.logits, rows.y, context.seen), 0)

        gradient = jax.grad(lambda p: losses(p, new).sum() / new.valid.sum())(params)
        virtual = optax.tree.add_scale(params, -context.learning_rate, gradient)
        rise = losses(virtual, old) - losses(params, old)
        # In the order of the draw, so that with one candidate a row this is plain replay.
        best = jnp.sort(lax.top_k(jnp.where(valid, rise, -jnp.inf), count)[1])
        return slots[best], valid[best]
