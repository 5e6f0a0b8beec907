"""Limits on the length of a gradient."""

from typing import Any

import jax.numpy as jnp
import optax

from jaxcl import InputError
from jaxcl.methods import Forward, Part, Terms, bounds, masked


class PlasticityClipping(Part):
    """g_plasticity ← g_plasticity · min(1, max_norm / ‖g_plasticity‖), to slow the new task alone.

    Attributes:
        max_norm: The longest that the new examples' gradient may be.
    """

    name = "clipping"
    max_norm: bounds.Positive = 0.3

    def gradients(self, gradients: Terms, own: None) -> Terms:
        """Clip the plasticity gradient, and leave the other as it is."""
        norm = optax.tree.norm(gradients.plasticity)
        factor = self.max_norm / jnp.maximum(norm, self.max_norm)
        return gradients.replace(plasticity=optax.tree.scale(factor, gradients.plasticity))


class StepLimit(Part):
    """If the teacher is right on every row, a step has nothing new to teach, and g is shortened to

        rate · ‖g‖ / (1 − momentum) ≤ share · ‖θ‖

    Distillation then repeats the cross-entropy's gradient, so the rate is in effect 1 + λ times the
    one that was set. In a small batch, one mistaken row would throw the student far enough to cause
    more mistakes, and its weights and gradients would grow together until its units die.

    A method that serves its mean teacher has this part by itself, unless its optimiser is not SGD.

    Attributes:
        share: The digits and Split-MNIST stay within the default by themselves.
        momentum: That of SGD.
    """

    share: bounds.Positive = 0.05
    momentum: bounds.Fraction = 0.9

    def transform_gradient(self, gradient: Any, forward: Forward, own: None) -> tuple[Any, None]:
        """Shorten g if the limit applies. The method must have a teacher."""
        if forward.teacher_logits is None:
            raise InputError("StepLimit needs a teacher, as in Method(..., teacher=MeanTeacher()).")
        right = masked(forward.teacher_logits, forward.known).argmax(-1) == forward.y
        settled = forward.known.any() & (right | ~forward.valid).all()
        length = forward.context.learning_rate / (1 - self.momentum) * optax.tree.norm(gradient)
        factor = self.share * optax.tree.norm(forward.params) / length
        shortened = optax.tree.scale(factor, gradient)
        return optax.tree.where(settled & (factor < 1), shortened, gradient), own
