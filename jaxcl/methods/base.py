"""`Part`, one idea of a method, with the hooks through which it acts."""

import dataclasses
import inspect
import re
from typing import ClassVar

import numpy as np
from jax import Array

from jaxcl.core.state import Batch, Output, Weights
from jaxcl.methods.arguments import Admission, Context, Forward, Setup, Task, Terms, Update
from jaxcl.streams.stream import Batches
from jaxcl.utils.pytree import Node, Tree


class Needs(Node, kw_only=True):
    """What a part declares in its class, as `needs = Needs(...)`, where its hooks cannot show it.

    Attributes:
        boundaries: It cannot run in an online stream. That follows by itself from `start_task`,
            `end_task`, `task_rows`, `task_batches` and `task_ids`.
        task_ids: It reads `Context.task`, or the task of a stored example.
        inputs: Its `end_task` or `admit` reads `rows.x`, so all data must fit on the device.
            With False that is None, as stored inputs are, and `admit` gets no weights, `seen` or
            state.
        all_data: It trains on examples of other tasks, by `Task.task_of_row`.
        state_per_model: It fits a head, so it has one state for the student and another for the
            moving average. `start_task` and `end_task` get each in turn as `context.student`.
        memory_pass: Its `eval_weights` runs the network on the whole memory. For the estimates.
        new_classes: It is undefined on a stream that trains on a class in several tasks.
    """

    boundaries: bool = False
    task_ids: bool = False
    inputs: bool = True
    all_data: bool = False
    state_per_model: bool = False
    memory_pass: bool = False
    new_classes: bool = False


class Part(Node):
    """One component of a method, such as a loss term. It overrides only the hooks that it needs.

    A subclass is a frozen dataclass of hyperparameters: annotate each, and write no `__init__`. The
    hooks stand here in the order of their calls. The first three run on the host, and the others
    are pure JAX functions. `own` is the part's state, whose shapes and types must stay as `init`
    made them.

    Attributes:
        name: Its place in a config, recipes.<method>.<name>.<field>. By default that of the part
            that it subclasses, or its class's in snake case.
        needs: Its `Needs`, if any.
    """

    name: ClassVar[str] = ""

    def __init_subclass__(cls, kw_only: bool = False) -> None:
        for field in inspect.get_annotations(cls).keys() - vars(cls).keys():
            if inspect.isfunction(getattr(cls, field, None)):  # It would become the default.
                setattr(cls, field, dataclasses.field())
        super().__init_subclass__(kw_only)
        cls.name = cls.name or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()

    def warnings_for(self, task_sizes: np.ndarray, batch_size: int, memory_size: int) -> list[str]:
        """Warn about a stream with `task_sizes[tasks]`. Each warning follows the method's name."""
        return []

    def task_rows(self, task: Task, rows: np.ndarray) -> np.ndarray:
        """Choose the rows to train on, given the task's. The memory is still offered those."""
        return rows

    def task_batches(self, task: Task, rows: np.ndarray) -> Batches:
        """Plan the task's steps over `rows`, in place of the stream's epochs. One part at most."""
        return task.epochs_over(rows)

    def params(self, setup: Setup) -> Tree:
        """Create parameters that are trained, averaged and saved with the student's."""
        return None

    def init(self, setup: Setup) -> Tree:
        """Create the part's state: any pytree of arrays but random keys."""
        return None

    def start_task(self, context: Context, counts: Array, own: Tree) -> Tree:
        """Return the new `own`, or `WithStudent`, before a task of `counts[classes]` rows."""
        return own

    def choose(self, context: Context, new: Batch, count: int, own: Tree) -> tuple[Array, Array]:
        """Choose `count` slots to replay beside `new`, and mark the real ones. One part at most."""
        return context.draw(count)

    def transform_batch(self, context: Context, batch: Batch, own: Tree) -> Batch:
        """Change, mix or weight the step's new and replayed rows, after `augmentation`.

        Their number must stay. `context.key` is the `Forward.key` of this step, so a loss can
        repeat a random choice. The memory is offered the rows as they were, while `note` gets
        the output for the changed ones.
        """
        return batch

    def one_pass_view(self, context: Context, x: Array, own: Tree) -> Array | None:
        """Make another view of the step's inputs `x[rows, ...]`, to join them in one batch.

        Both then share the batch's statistics, and move the running ones. The view's features come
        back as `forward.exposed[self.name]`. `context.key` is the `Forward.key` of this step.
        """
        return None

    def loss(self, forward: Forward, own: Tree) -> Terms:
        """Compute a loss, which is added to the other parts'."""
        return Terms()

    def gradients(self, gradients: Terms, own: Tree) -> Terms:
        """Change the two gradients before they are summed. It costs a second backward pass."""
        return gradients

    def log(self, forward: Forward, own: Tree) -> dict[str, Array]:
        """Record scalars at each step, as `trace.scalars["<part>.<key>"]`."""
        return {}

    def transform_gradient(self, gradient: Tree, forward: Forward, own: Tree) -> tuple[Tree, Tree]:
        """Return the summed gradient as the optimiser is to get it, and the new `own`."""
        return gradient, own

    def after_step(self, update: Update, own: Tree) -> Tree:
        """Return the new `own`, or `WithStudent` to change weights or the optimiser's state."""
        return own

    def note(self, output: Output) -> Tree:
        """Store [rows, ...] with the new rows, as `Forward.note`. It implies `store_early`."""
        return None

    def eval_weights(self, context: Context, weights: Weights, own: Tree) -> Weights:
        """Return what to evaluate, serve and export in place of `weights`. It is not trained."""
        return weights

    def end_task(self, context: Context, rows: Batch, own: Tree) -> Tree:
        """Return the new `own`, or `WithStudent`, given the whole task. Evaluation follows."""
        return own

    def admit(self, context: Context, rows: Batch, own: Tree) -> Admission:
        """Decide what the memory keeps of `rows`. One part at most.

        They are the whole task at its end or, online and with `store_early`, a step's new rows.
        """
        return Admission()


HOOKS = [name for name, member in vars(Part).items() if callable(member) and name[0] != "_"]


def has_hook(part: Part, hook: str) -> bool:
    """Tell whether the part overrides the hook. A field of that name is a hyperparameter."""
    if hook in vars(part):
        return all(field.name != hook for field in dataclasses.fields(type(part)))
    return getattr(type(part), hook) is not getattr(Part, hook)


def needs_of(part: Part) -> Needs:
    needs = getattr(part, "needs", None)
    return needs if isinstance(needs, Needs) else Needs()
