"""Distillation from a teacher. S is the classes seen, and O ⊆ S those that the teacher knows."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl.errors import InputError
from jaxcl.evaluation.accuracy import masked
from jaxcl.methods.arguments import Forward, Terms
from jaxcl.methods.base import Part
from jaxcl.utils.bounds import NonNegative, Positive
from jaxcl.utils.pytree import Tree


class Distillation(Part):
    """λ · mean(−Σ_O q log p), with q = softmax_O(u/T) and p = softmax_O(z/T).

    This is Learning without Forgetting (Li and Hoiem, 2016). There is no T² factor.
    """

    weight: NonNegative = 1.0
    temperature: Positive = 1.0

    def support(self, forward: Forward) -> Array:
        """The classes over which the student's softmax is taken."""
        return forward.known

    def loss(self, forward: Forward, own: Tree) -> Terms:
        if forward.teacher_logits is None:
            raise InputError("Distillation needs a teacher, as in Method(..., teacher=Snapshot()).")
        z, u = forward.logits / self.temperature, forward.teacher_logits / self.temperature
        q = jax.nn.softmax(masked(u, forward.known))
        log_p = jax.nn.log_softmax(masked(z, self.support(forward)))
        losses = -jnp.where(forward.known, q * log_p, 0).sum(-1)
        return Terms(stability=self.weight * forward.mean(losses))


class ElasticDistillation(Distillation):
    """The same with p = softmax_S(z/T), which also holds down the logits of new classes.

    L_ED = L_LwF − λ · mean(log Σ_O p)
    """

    def support(self, forward: Forward) -> Array:
        return forward.seen
