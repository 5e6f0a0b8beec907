"""Layerwise proximal replay (Yoo et al., 2024): steps that spare stored rows' activations."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_factor, cho_solve

from jaxcl.methods import (
    Batch,
    Context,
    Forward,
    Part,
    Setup,
    bounds,
    layer_matrices,
    static,
    with_layer_matrices,
)

Matrices = dict[str, Array]  # A square one for each layer.


class Proximal(Part):
    """Damp each layer's gradient along the inputs that stored examples give it:

        ∇W ← Λ⁻¹ ∇W        Λ = I + ω / (n P^β) ZᵀZ

    Z has the layer's inputs at P positions of n examples, in inference mode.

    Attributes:
        omega: ω.
        beta: β.
        every: Updates between two refreshes of Λ. A task's first update has one too.
        rows: n, drawn anew for each refresh. None is the whole memory.
    """

    omega: bounds.NonNegative = 4.0
    beta: bounds.NonNegative = 2.0
    every: bounds.PositiveCount = static(default=30)
    rows: bounds.PositiveCount | None = static(default=None)

    def init(self, setup: Setup) -> Matrices:
        """Start with Λ = I."""
        return {name: jnp.eye(len(w)) for name, w in layer_matrices(setup.student.params).items()}

    def transform_gradient(
        self, gradient: Any, forward: Forward, own: Matrices
    ) -> tuple[Any, Matrices]:
        """Damp the gradient, after a refresh if one is due."""
        if forward.context.capacity:
            # A boundary has just filled the memory.
            due = (forward.step % self.every == 0) | (forward.context.task_step == 0)
            own = lax.cond(due, lambda: self.refreshed(forward.context, own), lambda: own)
        with jax.default_matmul_precision("highest"):
            damped = {name: own[name] @ g for name, g in layer_matrices(gradient).items()}
        return with_layer_matrices(gradient, damped), own

    @jax.default_matmul_precision("highest")
    def refreshed(self, context: Context, own: Matrices) -> Matrices:
        """Compute each Λ⁻¹ from the memory as it is now."""

        def add(sums: Matrices, rows: Batch) -> Matrices:
            sums = dict(sums)
            for name, z in context.layer_inputs(context.student, rows.x).items():
                flat = jnp.where(rows.valid[:, None, None], z, 0).reshape(-1, z.shape[-1])
                sums[name] += flat.T @ flat / z.shape[1] ** self.beta
            return sums

        count = min(self.rows or context.capacity, context.capacity)
        sums = context.fold_memory(add, jax.tree.map(jnp.zeros_like, own), self.rows and count)
        scale = self.omega / jnp.clip(context.used.sum(), 1, count)
        return {name: _inverse(jnp.eye(len(s)) + scale * s) for name, s in sums.items()}


def _inverse(matrix: Array) -> Array:
    return cho_solve(cho_factor(matrix), jnp.eye(len(matrix)))
