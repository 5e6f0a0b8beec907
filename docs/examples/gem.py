"""Gradient episodic memory (Lopez-Paz and Ranzato, 2017): a gradient for each stored task."""

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxcl.methods import Method, Needs, Part, SeparateCrossEntropy, cross_entropy, static


class Constraints(Part):
    """If g would harm a task: g ← g + Gᵀv, v = argmin over v ≥ margin of ½ vᵀGGᵀv + (Gg)ᵀv."""

    needs = Needs(task_ids=True)
    margin: float = 0.5
    tasks: int = static(default=20)  # At most.

    def warnings_for(self, task_sizes, batch_size, memory_size):
        return [f"protects only {self.tasks} tasks."] if len(task_sizes) > self.tasks + 1 else []

    def transform_gradient(self, gradient, forward, own):
        context, (g, unravel) = forward.context, ravel_pytree(gradient)
        stored = context.stored(jnp.arange(context.capacity), context.used)
        members = stored.valid & (stored.task == jnp.arange(self.tasks)[:, None])

        def loss(params, member):
            logits = forward.apply(stored.x, params, member).logits
            losses = jnp.where(member, cross_entropy(logits, stored.y, forward.seen), 0)
            return losses.sum() / member.sum()

        def add_task(task, rows):
            row = ravel_pytree(jax.grad(loss)(forward.params, members[task]))[0]
            return rows.at[task].set(jnp.where(members[task].any(), row, 0))

        G = jax.lax.fori_loop(0, context.task, add_task, jnp.zeros((self.tasks, len(g))))
        gram, slopes = G @ G.T + 1e-3 * jnp.eye(self.tasks), G @ g

        def descend(turn, v):  # On one coordinate at a time.
            i = turn % context.task
            return v.at[i].set(
                jnp.maximum(v[i] - (gram[i] @ v + slopes[i]) / gram[i, i], self.margin)
            )

        v = jax.lax.fori_loop(0, 200 * context.task, descend, jnp.zeros(self.tasks))
        return unravel(jnp.where((slopes < 0).any(), g + v @ G, g)), own


METHOD = Method([SeparateCrossEntropy(replay_weight=0), Constraints()])
