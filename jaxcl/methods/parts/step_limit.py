"""What keeps a student from running away from its mean teacher.

Where the teacher is right, distillation repeats the cross-entropy's gradient, so the rate is in
effect 1 + λ times the one that was set. In a small batch, one mistaken row then throws the student
far enough to cause more mistakes, and its weights and gradients grow together until its units die.
"""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxcl.evaluation.accuracy import masked
from jaxcl.methods.arguments import Forward
from jaxcl.utils.pytree import Tree

_FURTHEST = 0.05  # Of ‖θ‖. The digits and Split-MNIST stay within it by themselves.


def restrained(gradient: Tree, forward: Forward, rate: Array | float) -> Tree:
    """g, shortened to rate · ‖g‖ ≤ 0.05 ‖θ‖ if the teacher is right on every row of the step.

    Such a step has nothing new to teach. `rate` counts all that momentum will make of g.
    """
    assert forward.teacher_logits is not None
    right = masked(forward.teacher_logits, forward.known).argmax(-1) == forward.y
    settled = forward.known.any() & (right | ~forward.valid).all()
    share = _FURTHEST * optax.tree.norm(forward.params) / (rate * optax.tree.norm(gradient))
    return jax.tree.map(lambda g: jnp.where(settled & (share < 1), share * g, g), gradient)
