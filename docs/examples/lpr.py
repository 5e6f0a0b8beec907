"""Layerwise proximal replay (Yoo et al., 2024): layers' inputs, and state beside a gradient."""

import jax
import jax.numpy as jnp

from jaxcl.methods import CrossEntropy, Method, Part, layer_matrices, with_layer_matrices


class Proximal(Part):
    """∇W ← Λ⁻¹ ∇W, Λ = I + ω / (n P^β) ZᵀZ. Z has a layer's inputs at P positions of n examples."""

    omega: float = 4.0
    beta: float = 2.0
    every: int = 30  # Updates between two refreshes of Λ⁻¹.

    def init(self, setup):
        return {name: jnp.eye(len(w)) for name, w in layer_matrices(setup.student.params).items()}

    def inverses(self, context, own):
        def add(sums, rows):
            inputs = context.layer_inputs(context.student, rows.x)
            return {
                name: sums[name]
                + jnp.einsum("n,npi,npj->ij", rows.valid, z, z) / z.shape[1] ** self.beta
                for name, z in inputs.items()
            }

        sums = context.fold_memory(add, jax.tree.map(jnp.zeros_like, own))
        scale = self.omega / jnp.maximum(context.used.sum(), 1)
        return {name: jnp.linalg.inv(jnp.eye(len(s)) + scale * s) for name, s in sums.items()}

    def transform_gradient(self, gradient, forward, own):
        due = forward.step % self.every == 0
        own = jax.lax.cond(due, lambda: self.inverses(forward.context, own), lambda: own)
        damped = {name: own[name] @ g for name, g in layer_matrices(gradient).items()}
        return with_layer_matrices(gradient, damped), own


METHOD = Method([CrossEntropy(), Proximal()])
