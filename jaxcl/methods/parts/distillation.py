"""Distillation from a teacher. S is the classes seen, and O ⊆ S those that the teacher knows."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl import InputError
from jaxcl.methods import (
    Forward,
    Part,
    Terms,
    bounds,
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
        """The classes over which the student's softmax is taken."""
        return forward.known

    def loss(self, forward: Forward, own: Any) -> Terms:
        """The distillation loss, as stability. The method must have a teacher."""
        if forward.teacher_logits is None:
            raise InputError("Distillation needs a teacher, as in Method(..., teacher=Snapshot()).")
        z, u = forward.logits / self.temperature, forward.teacher_logits / self.temperature
        q = jax.nn.softmax(masked(u, forward.known))
        log_p = jax.nn.log_softmax(masked(z, self.support(forward)))
        losses = -jnp.where(forward.known, q * log_p, 0).sum(-1)
        return Terms(stability=self.weight * forward.mean(losses))


class ElasticDistillation(Distillation):
    """`Distillation` with p = softmax_S(z/T), which also holds down the logits of new classes.

    L_ED = L_LwF − λ · mean(log Σ_O p)
    """

    def support(self, forward: Forward) -> Array:
        """S: all the classes seen so far."""
        return forward.seen
