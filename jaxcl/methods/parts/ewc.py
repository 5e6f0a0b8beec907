"""Elastic weight consolidation (Kirkpatrick et al., 2017), online (Schwarz et al., 2018)."""

from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from pydantic import Field

from jaxcl.methods import (
    Batch,
    Context,
    Forward,
    Part,
    Setup,
    Terms,
    bounds,
    cross_entropy,
)


class Importance(NamedTuple):
    anchor: Any  # θ*: the parameters at the latest boundary.
    fisher: Any


class FisherPenalty(Part):
    """λ · Σ F (θ − θ*)², with no ½. At a task's end, F ← γ F + mean((∇ log p(y | x))²).

    The mean is over single rows with their true labels, in inference mode.

    Attributes:
        weight: λ.
        decay: γ.
        rows: The most examples to draw from the task. Each takes a backward pass.
    """

    name = "fisher"
    weight: bounds.NonNegative = 10.0
    decay: Annotated[float, Field(ge=0, le=1)] = 1.0
    rows: bounds.PositiveCount = 1000

    def init(self, setup: Setup) -> Importance:
        """The first weights as θ*, and F = 0."""
        return Importance(setup.student.params, optax.tree.zeros_like(setup.student.params))

    def loss(self, forward: Forward, own: Importance) -> Terms:
        """The penalty, as stability."""
        moved = optax.tree.sub(forward.params, own.anchor)
        penalty = jax.tree.map(lambda f, d: f * d * d, own.fisher, moved)
        return Terms(stability=self.weight * optax.tree.sum(penalty))

    def end_task(self, context: Context, rows: Batch, own: Importance) -> Importance:
        """Update F, and take the student's weights as θ*."""
        student, count = context.student, jnp.minimum(rows.valid.sum(), self.rows)
        order = jnp.lexsort((jax.random.bits(context.key, rows.valid.shape), ~rows.valid))

        def loss(params: Any, row: Array) -> Array:
            logits = context.predict(student.replace(params=params), rows.x[row][None]).logits
            return cross_entropy(logits[0], rows.y[row], context.seen)

        def add_row(i: Array, fisher: Any) -> Any:
            gradient = jax.grad(loss)(student.params, order[i])
            return jax.tree.map(lambda f, g: f + g * g / count, fisher, gradient)

        earlier = optax.tree.scale(self.decay, own.fisher)
        return Importance(student.params, lax.fori_loop(0, count, add_row, earlier))
