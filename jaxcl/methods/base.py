"""What a method is made of: a memory, a teacher and a few parts."""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from jaxcl.pytree import Node, Tree, static
from jaxcl.state import Batch, State, Weights
from jaxcl.teachers import Ema, Teacher


class Terms(Node):
    """A loss or a gradient, split into what serves the new rows and what serves the past."""

    plasticity: Tree = 0.0
    stability: Tree = 0.0


class Forward(Node):
    """One training pass over the new rows and then the replayed ones."""

    params: Tree
    logits: Array  # [rows, classes]
    teacher_logits: Array | None
    y: Array  # [rows]
    valid: Array  # [rows]
    replayed: Array  # [rows]
    seen: Array  # [classes] S, or all classes if the head is not masked.
    known: Array  # [classes] O

    def mean(self, values: Array) -> Array:
        """The mean of one value per row over the valid rows."""
        return jnp.where(self.valid, values, 0).sum() / jnp.maximum(self.valid.sum(), 1)


class Part(Node):
    """One idea. Its fields are its hyperparameters, and it overrides only the hooks it needs."""

    name: ClassVar[str]  # Its place in a config: recipes.<method>.<name>.<field>

    def init(self, student: Weights) -> Tree:
        """What the part keeps for itself. The other hooks get it as `own`."""
        return None

    def loss(self, forward: Forward, own: Tree) -> Terms:
        """Added to the other parts' losses."""
        return Terms()

    def gradients(self, gradients: Terms, own: Tree) -> Terms:
        """Change the two gradients before they are summed. Costs a second backward pass."""
        return gradients

    def end_task(self, state: State, rows: Batch, own: Tree) -> Tree:
        """The new `own`. A part that has this hook is refused in an online stream."""
        return own


class Method(Node):
    parts: tuple[Part, ...]
    replay: bool = static(default=True)
    teacher: Teacher = Teacher()
    ema: Ema = Ema()  # Serves the mean teacher, and `evaluation.ema` for any method.

    @property
    def distils(self) -> bool:
        return type(self.teacher) is not Teacher

    def uses(self, hook: str) -> bool:
        """Whether any part overrides this hook."""
        return any(getattr(type(part), hook) is not getattr(Part, hook) for part in self.parts)
