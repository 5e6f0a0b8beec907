"""Momentum knowledge distillation (Michel et al., 2024): a mean teacher, and two views."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl import InputError
from jaxcl.methods import (
    Context,
    Forward,
    SecondView,
    Terms,
    Weights,
    bounds,
    cross_entropy,
    masked,
)


class MomentumDistillation(SecondView):
    """CE(S(x̃), y) + λ/2 · [D(T(x̃), S(x̃)) + D(T(x̃), S(x))], where x̃ is the second view.

    D(t, s) = τ² KL(softmax(t/τ) ‖ softmax(s/τ)), and the teacher T uses the batch's statistics.

    Attributes:
        weight: λ.
        temperature: τ.
    """

    name = "distillation"
    weight: bounds.NonNegative = 5.5
    temperature: bounds.Positive = 4.0

    def loss(self, forward: Forward, own: None) -> Terms:
        """Return the cross-entropy as plasticity, and the rest as stability."""
        teacher = forward.context.teacher
        if teacher is None:
            raise InputError("MKD needs a teacher, as in Method(..., teacher=MeanTeacher()).")

        def softened(logits: Array) -> Array:
            return jax.nn.log_softmax(masked(logits / self.temperature, forward.seen))

        view = self.view(forward)
        logits = forward.apply(view, first_order=True).logits
        log_q = softened(forward.apply(view, teacher, first_order=True).logits)
        log_p = (softened(logits) + softened(forward.logits)) / 2
        divergence = jnp.where(forward.seen, jnp.exp(log_q) * (log_q - log_p), 0).sum(1)
        return Terms(
            forward.weighted_mean(cross_entropy(logits, forward.y, forward.seen)),
            self.weight * self.temperature**2 * forward.mean(divergence),
        )

    def eval_weights(self, context: Context, weights: Weights, own: None) -> Weights:
        """Evaluate the student halfway to its teacher, with its own statistics."""
        assert context.teacher is not None
        halfway = jax.tree.map(lambda a, b: (a + b) / 2, weights.params, context.teacher.params)
        return weights.replace(params=halfway)
