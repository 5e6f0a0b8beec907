"""Penalties on moving the weights that earlier tasks depend on."""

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
    Needs,
    Part,
    Setup,
    Terms,
    Update,
    bounds,
    cross_entropy,
)


class Importance(NamedTuple):
    anchor: Any  # θ*: the parameters at the latest boundary.
    fisher: Any


class FisherPenalty(Part):
    """λ · Σ F (θ − θ*)², with no ½. At a task's end, F ← γ F + mean((∇ log p(y | x))²).

    This is elastic weight consolidation (Kirkpatrick et al., 2017), online (Schwarz et al., 2018).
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
        """Take the first weights as θ*, with F = 0."""
        return Importance(setup.student.params, optax.tree.zeros_like(setup.student.params))

    def loss(self, forward: Forward, own: Importance) -> Terms:
        """Return the penalty, as stability."""
        moved = optax.tree.sub(forward.params, own.anchor)
        penalty = jax.tree.map(lambda f, d: f * d * d, own.fisher, moved)
        return Terms(stability=self.weight * optax.tree.sum(penalty))

    def end_task(self, context: Context, rows: Batch, own: Importance) -> Importance:
        """Update F, and take the student's weights as θ*."""
        student = context.student
        count = jnp.minimum(rows.valid.sum(), self.rows)
        order = jnp.lexsort((jax.random.bits(context.key, rows.valid.shape), ~rows.valid))

        def loss(params: Any, row: Array) -> Array:
            logits = context.predict(student.replace(params=params), rows.x[row][None]).logits
            return cross_entropy(logits[0], rows.y[row], context.seen)

        def add_row(i: Array, fisher: Any) -> Any:
            gradient = jax.grad(loss)(student.params, order[i])
            return jax.tree.map(lambda f, g: f + g * g / count, fisher, gradient)

        earlier = optax.tree.scale(self.decay, own.fisher)
        return Importance(student.params, lax.fori_loop(0, count, add_row, earlier))


class Paths(NamedTuple):
    anchor: list[Array]  # θ*: the kernels at the task's start.
    omega: list[Array]  # Σ gradient · step, within this task.
    total: list[Array]  # Ω = Σ over tasks of ω / ((θ − θ*)² + 1e-7)


class SynapticIntelligence(Part):
    """(λ/2) · Σ F (θ − θ*)² over the kernels below the head, with F = clip(−Ω, 0, max_importance).

    This is synaptic intelligence (Zenke et al., 2017), in the form that AR1* gives it. The authors'
    code has no lower clip, but a negative F pushes a weight away without bound.

    Attributes:
        weight: λ. With None, the part keeps and costs nothing.
        max_importance: The most that F can be.
    """

    name = "si"
    needs = Needs(inputs=False)
    weight: bounds.NonNegative | None = None
    max_importance: bounds.Ceiling = 0.001

    def init(self, setup: Setup) -> Paths:
        """Start θ*, the path integral ω and Ω at zero."""
        return Paths(*[optax.tree.zeros_like(self._kernels(setup.student.params))] * 3)

    def start_task(self, context: Context, counts: Array, own: Paths) -> Paths:
        """Take the student's kernels as θ*, and clear ω."""
        anchor = self._kernels(context.student.params)
        return Paths(anchor, optax.tree.zeros_like(own.omega), own.total)

    def loss(self, forward: Forward, own: Paths) -> Terms:
        """Return the penalty, as stability."""
        if self.weight is None:
            return Terms()
        layers = zip(own.total, self._kernels(forward.params), own.anchor, strict=True)
        penalty = sum(
            (jnp.clip(-total, 0, self.max_importance) * jnp.square(theta - anchor)).sum()
            for total, theta, anchor in layers
        )
        return Terms(stability=self.weight / 2 * penalty)

    def after_step(self, update: Update, own: Paths) -> Paths:
        """Add gradient · step to ω."""
        moved = map(self._kernels, (update.gradient, update.after, update.forward.params))
        omega = jax.tree.map(lambda w, g, new, old: w + g * (new - old), own.omega, *moved)
        return own._replace(omega=omega)

    def end_task(self, context: Context, rows: Batch, own: Paths) -> Paths:
        """Add ω / ((θ − θ*)² + 1e-7) to Ω."""
        distance = optax.tree.sub(self._kernels(context.student.params), own.anchor)
        gained = jax.tree.map(lambda w, d: w / (d * d + 1e-7), own.omega, distance)
        return own._replace(total=optax.tree.add(own.total, gained))

    def _kernels(self, params: Any) -> list[Array]:
        """List the kernels that are held in place: none, without a `weight`."""
        below = {name: layer for name, layer in params.items() if name != "head"}
        return [] if self.weight is None else [a for a in jax.tree.leaves(below) if a.ndim > 1]
