"""What a method is made of: a memory, a teacher and a few parts."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl.memory import Memory
from jaxcl.pytree import Node, Tree, static
from jaxcl.state import Batch, Renorm, State, Weights
from jaxcl.streams.stream import Batches, Stream
from jaxcl.teachers import Ema, Teacher

_AT_BOUNDARIES = "keep", "batches", "start_task", "consolidate", "end_task", "admit"


class Terms(Node):
    """A loss or a gradient, split into what serves the new rows and what serves the past."""

    plasticity: Tree = 0.0
    stability: Tree = 0.0


class Forward(Node):
    """One training pass over new and replayed rows."""

    params: Tree
    logits: Array  # [rows, classes]
    teacher_logits: Array | None
    y: Array  # [rows]
    valid: Array  # [rows]
    replayed: Array  # [rows]
    seen: Array  # [classes] S, or all classes if the head is not masked.
    known: Array  # [classes] O
    weight: Array | None = None  # [rows] Of each in the supervised loss. None is equal weights.

    def mean(self, values: Array) -> Array:
        """The mean of one value per row over the valid rows."""
        return jnp.where(self.valid, values, 0).sum() / jnp.maximum(self.valid.sum(), 1)

    def weighted_mean(self, values: Array) -> Array:
        if self.weight is None:
            return self.mean(values)
        total = self.mean(self.weight)
        return self.mean(self.weight * values) / jnp.where(total > 0, total, 1)


class Update(Node):
    """One step of the optimiser."""

    before: Tree  # The parameters.
    after: Tree
    gradient: Tree  # Of the loss, without weight decay.
    rows: Array  # How many it was computed from.


class Census(Node):
    """A task that starts."""

    number: Array  # From 0.
    new: Array  # [classes] Rows of the task that will be trained on.
    stored: Array  # [classes] Rows in the memory.


class Task(NamedTuple):
    """A task that is being planned, on the host and before any training."""

    stream: Stream
    number: int
    stored: np.ndarray  # The labels in the memory, by slot.


class Part(Node):
    """One idea. Its fields are its hyperparameters, and it overrides only the hooks it needs.

    They stand here in the order of their calls.
    """

    name: ClassVar[str]  # Its place in a config: recipes.<method>.<name>.<field>

    def doubts(self, stream: Stream, capacity: int) -> list[str]:
        """Warnings about this stream and this size of memory, each to follow the method's name."""
        return []

    def keep(self, task: Task, rows: np.ndarray) -> np.ndarray:
        """The rows of the data to train on. The memory is still offered the task's own."""
        return rows

    def batches(self, task: Task, rows: np.ndarray) -> Batches | None:
        """The task's steps, in place of the stream's epochs and the random replay draw."""
        return None

    def init(self, student: Weights) -> Tree:
        """What the part keeps for itself. The other hooks get it as `own`."""
        return None

    def start_task(self, student: Weights, task: Census, own: Tree) -> tuple[Weights, Tree]:
        return student, own

    def renorm(self, own: Tree) -> Renorm | None:
        """To renormalise where the network would normalise."""
        return None

    def weigh(self, y: Array, own: Tree) -> Array:
        """[rows] A factor of `Forward.weight`."""
        return jnp.ones(len(y))

    def loss(self, forward: Forward, own: Tree) -> Terms:
        """Added to the other parts' losses."""
        return Terms()

    def gradients(self, gradients: Terms, own: Tree) -> Terms:
        """Change the two gradients before they are summed. Costs a second backward pass."""
        return gradients

    def after_step(self, update: Update, own: Tree) -> Tree:
        """The new `own`."""
        return own

    def served(self, student: Weights, own: Tree) -> Weights:
        """The weights to evaluate within a task."""
        return student

    def consolidate(self, student: Weights, own: Tree) -> tuple[Weights, Tree]:
        """At a task's end, before it is evaluated."""
        return student, own

    def end_task(self, state: State, rows: Batch, own: Tree) -> Tree:
        """The new `own`. It is handed the whole task, so the data must fit on the device."""
        return own

    def admit(self, memory: Memory, key: Array, rows: Tree, valid: Array, task: Array) -> Memory:
        """The memory after a task, in place of `memory.policy`. It must not look at inputs."""
        return memory


class Method(Node):
    parts: tuple[Part, ...]
    replay: bool = static(default=True)
    teacher: Teacher = Teacher()
    ema: Ema = Ema()  # Serves the mean teacher, and `evaluation.ema` for any method.

    @property
    def distils(self) -> bool:
        return type(self.teacher) is not Teacher

    @property
    def needs_boundaries(self) -> bool:
        return self.uses(*_AT_BOUNDARIES)

    def using(self, hook: str) -> list[Part]:
        """The parts that override this hook."""
        return [p for p in self.parts if getattr(type(p), hook) is not getattr(Part, hook)]

    def uses(self, *hooks: str) -> bool:
        return any(self.using(hook) for hook in hooks)
