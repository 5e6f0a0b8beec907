"""What a method is made of: a memory, a teacher and a few parts."""

import dataclasses
import inspect
import re
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl.core.replay_buffer import ReplayBuffer
from jaxcl.core.state import Batch, Head, Output, Renorm, Weights
from jaxcl.methods import hooks
from jaxcl.methods.arguments import Census, Context, Forward, Setup, Task, Terms, Update
from jaxcl.methods.teachers import Ema, Teacher
from jaxcl.streams.stream import Batches, Stream
from jaxcl.utils.bounds import Steps
from jaxcl.utils.pytree import Node, Tree, static

_AT_BOUNDARIES = "keep", "batches", "start_task", "consolidate", "end_task", "admit"


class Part(Node):
    """One idea. Its fields are its hyperparameters, and it overrides only the hooks it needs.

    They stand here in the order of their calls. Those that docs/extending.md lists are public.
    Call one only on the parts that `Method.using` gives: in others, its name may mean anything.
    """

    # Its place in a config: recipes.<method>.<name>.<field>. By default the class's, in snake case.
    name: ClassVar[str] = ""
    # Whether `init`, `after_step` and `head` have another `own` for each model that is evaluated.
    _own_per_model: ClassVar[bool] = False

    def __init_subclass__(cls, kw_only: bool = False) -> None:
        for field in inspect.get_annotations(cls).keys() - vars(cls).keys():
            if inspect.isfunction(getattr(cls, field, None)):  # It would become the default.
                setattr(cls, field, dataclasses.field())
        super().__init_subclass__(kw_only)
        cls.name = cls.name or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()

    def doubts(self, stream: Stream, capacity: int) -> list[str]:
        """Warnings about this stream and this size of memory, each to follow the method's name."""
        return []

    def keep(self, task: Task, rows: np.ndarray) -> np.ndarray:
        """The rows of the data to train on. The memory is still offered the task's own."""
        return rows

    def batches(self, task: Task, rows: np.ndarray) -> Batches | None:
        """The task's steps, in place of the stream's epochs and the random replay draw."""
        return None

    def params(self, setup: Setup) -> Tree:
        """Parameters that the optimiser trains with the student's: `Forward.own_params`."""
        return None

    def init(self, setup: Setup) -> Tree:
        """What the part keeps for itself. The other hooks get it as `own`."""
        return None

    def start_task(self, student: Weights, task: Census, own: Tree) -> tuple[Weights, Tree]:
        return student, own

    def choose(self, context: Context, new: Batch, count: int, own: Tree) -> tuple[Array, Array]:
        """The `count` slots of the memory to replay, and which of them are real."""
        return context.draw(count)

    def renorm(self, own: Tree) -> Renorm | None:
        """To renormalise where the network would normalise."""
        return None

    def weigh(self, y: Array, own: Tree) -> Array:
        """[rows] A factor of `Forward.weight`."""
        return jnp.ones(len(y))

    def loss(self, forward: Forward, own: Tree) -> Terms:
        """Added to the other parts' losses."""
        return Terms()

    def log(self, forward: Forward, own: Tree) -> dict[str, Array]:
        """Scalars for the trace, which has them as "<part>.<key>"."""
        return {}

    def gradients(self, gradients: Terms, own: Tree) -> Terms:
        """Change the two gradients before they are summed. Costs a second backward pass."""
        return gradients

    def after_step(self, update: Update, own: Tree) -> Tree:
        """The new `own`."""
        return own

    def note(self, output: Output) -> Tree:
        """[rows, ...] To store with each new row, and to get back as `Forward.note`."""
        return None

    def served(self, student: Weights, own: Tree) -> Weights:
        """The weights to evaluate within a task."""
        return student

    def head(self, context: Context, weights: Weights, own: Tree) -> Head | None:
        """To classify the features with, wherever `weights` are evaluated."""
        return None

    def consolidate(self, student: Weights, own: Tree) -> tuple[Weights, Tree]:
        """At a task's end, before it is evaluated."""
        return student, own

    def end_task(self, context: Context, rows: Batch, own: Tree) -> Tree:
        """The new `own`. It is handed the whole task, so the data must fit on the device."""
        return own

    def admit(
        self, memory: ReplayBuffer, key: Array, rows: Tree, valid: Array, task: Array
    ) -> ReplayBuffer:
        """The memory after a task, in place of `memory.policy`. It must not look at inputs."""
        return memory


class Method(Node):
    """Parts, whose losses are added, and the switches that any method has."""

    parts: tuple[Part, ...]
    replay: bool = static(default=True)
    teacher: Teacher = Teacher()
    ema: Ema = Ema()  # Serves the mean teacher, and `evaluation.ema` for any method.
    serve_ema: bool = static(default=False)  # Evaluate the moving average, and nothing else.
    nearest_mean: bool = static(default=False)  # Classify by the memory's mean features.
    augment: bool = static(default=False)  # By `Augmentation.suiting`, if the config has none.
    repeats: Steps = static(default=1)  # Of each of the stream's steps.
    store_early: bool = static(default=False)  # After each step, also where tasks have ends.

    @property
    def distils(self) -> bool:
        return type(self.teacher) is not Teacher

    @property
    def needs_boundaries(self) -> bool:
        return self.uses(*_AT_BOUNDARIES)

    @property
    def stores_each_step(self) -> bool:
        return self.store_early or self.uses("note")

    def using(self, hook: str) -> list[Part]:
        """The parts that override this hook."""
        return [part for part in self.parts if hooks.has(type(part), hook)]

    def uses(self, *names: str) -> bool:
        return any(self.using(hook) for hook in names)
