"""Losses that hold the student's logits near a teacher's, or near stored ones.

S is the classes seen, and O ⊆ S those that the teacher knows.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl import InputError
from jaxcl.methods import (
    Context,
    Forward,
    Output,
    Part,
    SecondView,
    Terms,
    Weights,
    bounds,
    cross_entropy,
    masked,
)


class Distillation(Part):
    """λ · mean(−Σ_O q log p), with q = softmax_O(u/T) and p = softmax_O(z/T).

    z and u are the student's and the teacher's logits, and O the classes that the teacher knows.
    This is Learning without Forgetting (Li and Hoiem, 2016). There is no T² factor.

    Attributes:
        weight: λ.
        temperature: T.
    """

    weight: bounds.NonNegative = 1.0
    temperature: bounds.Positive = 1.0

    def support(self, forward: Forward) -> Array:
        """Mark the classes over which the student's softmax is taken."""
        return forward.known

    def loss(self, forward: Forward, own: Any) -> Terms:
        """Return the distillation loss, as stability. The method must have a teacher."""
        if forward.teacher_logits is None:
            raise InputError("Distillation needs a teacher, as in Method(..., teacher=Snapshot()).")
        z = forward.logits / self.temperature
        u = forward.teacher_logits / self.temperature
        q = jax.nn.softmax(masked(u, forward.known))
        log_p = jax.nn.log_softmax(masked(z, self.support(forward)))
        losses = -jnp.where(forward.known, q * log_p, 0).sum(-1)
        return Terms(stability=self.weight * forward.mean(losses))


class ElasticDistillation(Distillation):
    """`Distillation` with p = softmax_S(z/T), which also holds down the logits of new classes.

    L_ED = L_LwF − λ · mean(log Σ_O p)
    """

    def support(self, forward: Forward) -> Array:
        """Mark S, all the classes seen so far."""
        return forward.seen


class DarkReplay(Part):
    """α · mean over replayed rows and all classes of (z − z_stored)² (Buzzega et al., 2020).

    Attributes:
        weight: α.
    """

    weight: bounds.NonNegative = 0.1

    def note(self, output: Output) -> Array:
        """Store the logits as z_stored."""
        return output.logits

    def loss(self, forward: Forward, own: None) -> Terms:
        """Return the penalty, as stability. It is zero without a memory."""
        if forward.note is None:  # There is no memory.
            return Terms()
        error = jnp.square(forward.logits - forward.note).mean(-1)
        return Terms(stability=self.weight * forward.mean(error, forward.replayed))


class MomentumDistillation(SecondView):
    """CE(S(x̃), y) + λ/2 · [D(T(x̃), S(x̃)) + D(T(x̃), S(x))], where x̃ is the second view.

    D(t, s) = τ² KL(softmax(t/τ) ‖ softmax(s/τ)), and the teacher T uses the batch's statistics.
    This is momentum knowledge distillation (Michel et al., 2024).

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
