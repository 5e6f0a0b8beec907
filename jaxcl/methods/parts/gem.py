"""Gradient episodic memory: the memory is not trained on, and only constrains the step.

GEM is from Lopez-Paz and Ranzato (2017), and A-GEM from Chaudhry et al. (2019).
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxcl.methods import Batch, Context, Forward, Needs, Part, Terms, bounds, cross_entropy, static

_SWEEPS = 200


class Constraints(Part):
    """If the gradient g would harm an old task, with those tasks' gradients as the rows of G:

        g ← g + Gᵀv        v = argmin over v ≥ γ of ½ vᵀ (GGᵀ + 0.001 I) v + (Gg)ᵀ v

    Attributes:
        margin: γ.
        rows: The most stored examples of a task that its gradient is taken on, drawn at each step.
        tasks: How many of the latest tasks are protected. G has a copy of the weights for each.
    """

    needs = Needs(task_ids=True)
    margin: bounds.NonNegative = 0.5
    rows: bounds.PositiveCount = static(default=256)
    tasks: bounds.PositiveCount = static(default=20)

    def warnings_for(self, task_sizes: np.ndarray, batch_size: int, memory_size: int) -> list[str]:
        """Warn if there are more tasks than it protects."""
        if len(task_sizes) <= self.tasks + 1:
            return []
        return [f"protects only the latest {self.tasks} tasks. Raise its constraints.tasks."]

    def choose(self, context: Context, new: Batch, count: int, own: None) -> tuple[Array, Array]:
        """Replay nothing."""
        return jnp.zeros(count, jnp.int32), jnp.zeros(count, bool)

    @jax.default_matmul_precision("highest")
    def transform_gradient(self, gradient: Any, forward: Forward, own: None) -> tuple[Any, None]:
        """Project g if it has to be."""
        context = forward.context
        g, unravel = ravel_pytree(gradient)
        if not context.capacity:
            return gradient, own
        count = jnp.minimum(context.task, self.tasks)

        def add_task(i: Array, table: Array) -> Array:
            return table.at[i].set(self.gradient_of(forward, context.task - 1 - i))

        table = lax.fori_loop(0, count, add_task, jnp.zeros((self.tasks, len(g))))
        gram = table @ table.T + 1e-3 * jnp.eye(self.tasks)
        slopes = table @ g

        def descend(turn: Array, v: Array) -> Array:  # On one coordinate at a time.
            i = turn % count
            best = v[i] - (gram[i] @ v + slopes[i]) / gram[i, i]
            return v.at[i].set(jnp.maximum(best, self.margin))

        # A GPU waits after each turn of a traced count, so only the outer one is traced.
        def many_turns(i: Array, v: Array) -> Array:
            return lax.fori_loop(0, _SWEEPS, lambda j, v: descend(i * _SWEEPS + j, v), v)

        v = lax.fori_loop(0, count, many_turns, jnp.zeros(self.tasks))
        return unravel(jnp.where((slopes < 0).any(), g + v @ table, g)), own

    def gradient_of(self, forward: Forward, task: Array) -> Array:
        """Differentiate the mean loss on a task's stored examples, as [parameters], or give 0."""
        context = forward.context
        everything = context.stored(jnp.arange(context.capacity), context.used)
        member = everything.valid & (everything.task == task)
        rows = context.stored(*context.draw(min(self.rows, context.capacity), member))

        def loss(params: Any) -> Array:
            logits = forward.apply(rows.x, params, rows.valid).logits
            losses = jnp.where(rows.valid, cross_entropy(logits, rows.y, forward.seen), 0)
            return losses.sum() / rows.valid.sum()

        return jnp.where(member.any(), ravel_pytree(jax.grad(loss)(forward.params))[0], 0)


class Projection(Part):
    """g ← g − (min(0, g·r) / r·r) r, where g is the plasticity and r the stability gradient."""

    def gradients(self, gradients: Terms, own: None) -> Terms:
        """Project g, and leave r out of the step."""
        g = gradients.plasticity
        r = gradients.stability
        square = optax.tree.vdot(r, r)
        conflict = jnp.minimum(optax.tree.vdot(g, r), 0)
        factor = jnp.where(square > 0, -conflict / square, 0)
        return Terms(optax.tree.add_scale(g, factor, r), optax.tree.zeros_like(r))
