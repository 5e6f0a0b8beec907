"""Synaptic intelligence (Zenke et al., 2017), in the form that AR1* gives it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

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
)

_DAMPING = 1e-7


class Paths(NamedTuple):
    anchor: list[Array]  # θ*: the kernels at the task's start.
    omega: list[Array]  # Σ gradient · step, within this task.
    total: list[Array]  # Ω = Σ over tasks of ω / ((θ − θ*)² + 1e-7)


class SynapticIntelligence(Part):
    """(λ/2) · Σ F (θ − θ*)² over the kernels below the head, with F = clip(−Ω, 0, max_importance).

    The authors' code has no lower clip, but a negative F pushes a weight away without bound.

    Attributes:
        weight: λ. With None, the part keeps and costs nothing.
        max_importance: The most that F can be.
    """

    name = "si"
    needs = Needs(inputs=False)
    weight: bounds.NonNegative | None = None
    max_importance: bounds.Ceiling = 0.001

    def init(self, setup: Setup) -> Paths | None:
        """θ*, the path integral ω and Ω, at zero."""
        if self.weight is None:
            return None
        return Paths(*[optax.tree.zeros_like(_kernels(setup.student.params))] * 3)

    def start_task(self, context: Context, counts: Array, own: Paths | None) -> Paths | None:
        """Take the student's kernels as θ*, and clear ω."""
        if own is None:
            return None
        return Paths(_kernels(context.student.params), optax.tree.zeros_like(own.omega), own.total)

    def loss(self, forward: Forward, own: Paths | None) -> Terms:
        """The penalty, as stability."""
        if own is None or self.weight is None:
            return Terms()
        penalty = sum(
            (jnp.clip(-total, 0, self.max_importance) * jnp.square(theta - anchor)).sum()
            for total, theta, anchor in zip(
                own.total, _kernels(forward.params), own.anchor, strict=True
            )
        )
        return Terms(stability=self.weight / 2 * penalty)

    def after_step(self, update: Update, own: Paths | None) -> Paths | None:
        """ω ← ω + gradient · step."""
        if own is None:
            return None
        moved = map(_kernels, (update.gradient, update.after, update.forward.params))
        return own._replace(
            omega=jax.tree.map(lambda w, g, a, b: w + g * (a - b), own.omega, *moved)
        )

    def end_task(self, context: Context, rows: Batch, own: Paths | None) -> Paths | None:
        """Ω ← Ω + ω / ((θ − θ*)² + 1e-7)."""
        if own is None:
            return None
        distance = optax.tree.sub(_kernels(context.student.params), own.anchor)
        gained = jax.tree.map(lambda w, d: w / (d * d + _DAMPING), own.omega, distance)
        return own._replace(total=optax.tree.add(own.total, gained))


def _kernels(params: Any) -> list[Array]:
    below = {name: layer for name, layer in params.items() if name != "head"}
    return [leaf for leaf in jax.tree.leaves(below) if leaf.ndim > 1]
