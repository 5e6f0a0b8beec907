"""Losses that hold the student's logits near a teacher's, or near stored ones.

S is the classes seen, and O ⊆ S those that the teacher knows.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl import InputError
from jaxcl.methods import Forward, Output, Part, Terms, bounds, masked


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
