"""What keeps a student from running away from its mean teacher.

Where the teacher is right, distillation repeats the cross-entropy's gradient, so the rate is in
effect 1 + λ times the one that was set. In a small batch, one mistaken row then throws the student
far enough to cause more mistakes, and its weights and gradients grow together until its units die.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxcl import InputError
from jaxcl.methods import (
    Forward,
    Part,
    bounds,
    masked,
)


class StepLimit(Part):
    """If the teacher is right on every row, a step has nothing new to teach, and g is shortened to

        rate · ‖g‖ / (1 − momentum) ≤ share · ‖θ‖

    A method that serves its mean teacher has this part by itself, unless its optimiser is not SGD.

    Attributes:
        share: The digits and Split-MNIST stay within the default by themselves.
        momentum: That of SGD.
    """

    share: bounds.Positive = 0.05
    momentum: bounds.Fraction = 0.9

    def transform_gradient(self, gradient: Any, forward: Forward, own: None) -> tuple[Any, None]:
        """g, shortened if the limit applies. The method must have a teacher."""
        if forward.teacher_logits is None:
            raise InputError("StepLimit needs a teacher, as in Method(..., teacher=MeanTeacher()).")
        right = masked(forward.teacher_logits, forward.known).argmax(-1) == forward.y
        settled = forward.known.any() & (right | ~forward.valid).all()
        length = forward.context.learning_rate / (1 - self.momentum) * optax.tree.norm(gradient)
        factor = self.share * optax.tree.norm(forward.params) / length
        return jax.tree.map(
            lambda g: jnp.where(settled & (factor < 1), factor * g, g), gradient
        ), own
