"""Elastic weight consolidation (Kirkpatrick et al., 2017), online (Schwarz et al., 2018)."""

from typing import Annotated

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from pydantic import Field

from jaxcl.core.state import Batch
from jaxcl.methods.arguments import Context, Forward, Setup, Terms
from jaxcl.methods.base import Part
from jaxcl.methods.parts.cross_entropy import cross_entropy
from jaxcl.utils.bounds import NonNegative, PositiveCount
from jaxcl.utils.pytree import Node, Tree


class Importance(Node):
    anchor: Tree  # θ*: the parameters at the latest boundary.
    fisher: Tree


class FisherPenalty(Part):
    """λ · Σ F (θ − θ*)², with no ½. At a task's end, F ← γ F + mean((∇ log p(y | x))²).

    The mean is over single rows with their true labels, in inference mode.
    """

    name = "fisher"
    weight: NonNegative = 10.0
    decay: Annotated[float, Field(ge=0, le=1)] = 1.0
    rows: PositiveCount = 1000  # At most, drawn from the task. Each takes a backward pass.

    def init(self, setup: Setup) -> Importance:
        return Importance(setup.student.params, optax.tree.zeros_like(setup.student.params))

    def loss(self, forward: Forward, own: Importance) -> Terms:
        moved = optax.tree.sub(forward.params, own.anchor)
        penalty = jax.tree.map(lambda f, d: f * d * d, own.fisher, moved)
        return Terms(stability=self.weight * optax.tree.sum(penalty))

    def end_task(self, context: Context, rows: Batch, own: Importance) -> Importance:
        student, count = context.student, jnp.minimum(rows.valid.sum(), self.rows)
        order = jnp.lexsort((jax.random.bits(context.key, rows.valid.shape), ~rows.valid))

        def loss(params: Tree, row: Array) -> Array:
            logits = context.predict(student.replace(params=params), rows.x[row][None]).logits
            return cross_entropy(logits[0], rows.y[row], context.seen)

        def add_row(i: Array, fisher: Tree) -> Tree:
            gradient = jax.grad(loss)(student.params, order[i])
            return jax.tree.map(lambda f, g: f + g * g / count, fisher, gradient)

        earlier = optax.tree.scale(self.decay, own.fisher)
        return Importance(student.params, lax.fori_loop(0, count, add_row, earlier))
