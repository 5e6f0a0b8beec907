"""What the hooks of a part are given, and what some of them return."""

import contextlib
from collections.abc import Callable
from typing import Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcl.core import replay_buffer
from jaxcl.core.state import Batch, FrozenParams, Output, Renorm, Weights
from jaxcl.errors import InputError
from jaxcl.evaluation.accuracy import block_size
from jaxcl.kernels import normalisation
from jaxcl.models.layer_matrices import tapped
from jaxcl.models.network import Network
from jaxcl.streams import settings
from jaxcl.streams.purposes import StreamPurpose, generator
from jaxcl.streams.stream import Batches, passes
from jaxcl.utils.pytree import Node, Tree, static


class Task(NamedTuple):
    """A task that the host plans before any training. Examples go by their row in the data.

    Attributes:
        number: From 0.
        seed: The run's.
        epochs: How many this task has.
        batch_size: The rows of a step.
        y: [rows of the data] The labels.
        stored: [slots in use] The labels that the memory will hold as the task starts.
        stream: The config's section.
        task_of_row: [rows of the data] The task that trains on each, or -1. It needs
            `Needs(all_data=True)`, since a `Learner` has no such table.
        drop_last: Whether an epoch leaves out a short last batch. A `Learner`'s never does.
    """

    number: int
    seed: int
    epochs: int
    batch_size: int
    y: np.ndarray
    stored: np.ndarray
    stream: settings.Stream
    task_of_row: np.ndarray = np.zeros(0, int)
    drop_last: bool = False

    def generator(
        self, purpose: Literal["order", "choice"], number: int | None = None
    ) -> np.random.Generator:
        """Seed a generator from the run's seed, `purpose`, and `number` or else the task's."""
        kind = StreamPurpose.ORDER if purpose == "order" else StreamPurpose.KEPT
        return generator(self.seed, kind, self.number if number is None else number)

    def epochs_over(self, rows: np.ndarray, shuffle: bool = True) -> Batches:
        """Plan the usual steps: this task's epochs over `rows`, each in a new order."""
        random = self.generator("order") if shuffle else None
        online = self.stream.online
        return passes(rows, self.batch_size, self.epochs, online, random, self.drop_last)


class Setup(NamedTuple):
    """What `params` and `init` are given, as a run starts.

    Attributes:
        student: Its first weights.
        classes: The units of the head.
        features: How many the network returns, or None.
        key: A random key for this part.
    """

    student: Weights
    classes: int
    features: int | None
    key: Array

    def feature_count(self, reader: str) -> int:
        """Return `features`, or raise an error saying that `reader` needs them."""
        if self.features is None:
            raise InputError(f"{reader} needs a network that returns (logits, features).")
        return self.features


class Context(Node):
    """The learner as it stands. Passes that a hook makes through it change nothing.

    `network` and `memory` are not public. Reach them through the methods below.

    Attributes:
        student: The weights that are trained.
        teacher: The teacher's, or None.
        seen: [classes] Those trained on so far, or all of them if the head is not masked.
        learning_rate: That of the next update.
        key: A random key.
        step: The updates made so far.
        task: The boundaries crossed so far. In a method with `start_task`, `admit` or
            `Needs(task_ids=True)`, unless the stream is online.
        task_step: Within a step, the updates made in this task. None online.
        task_steps: Within a step, all the updates that this task will have. None online.
        model: In `eval_weights`, which one is evaluated: "student" or "ema".
        task_ended: In `eval_weights`, whether that is at a task's end.
    """

    network: Network = static()
    _quantization: replay_buffer.Quantization = static()
    student: Weights
    memory: replay_buffer.ReplayBuffer | None
    seen: Array
    learning_rate: Array | float
    key: Array
    teacher: Weights | None
    step: Array
    task: Tree
    task_step: Tree = None
    task_steps: Tree = None
    model: str = static(default="student")
    task_ended: bool = static(default=False)
    _renorm: Renorm | None = None
    _frozen: FrozenParams | None = None

    def predict(self, weights: Weights, x: Array) -> Output:
        """Run the network on the inputs `x[rows, ...]`, in inference mode."""
        return self.network.infer(weights.replace(frozen=self._frozen), x)

    def apply(self, weights: Weights, x: Array, valid: Array) -> Output:
        """Run the network in training mode, with batch statistics from the `valid` rows."""
        weights = weights.replace(frozen=self._frozen)
        return self.network.train(weights, x, valid, self._renorm, self.key)[0]

    def layer_inputs(self, weights: Weights, x: Array) -> dict[str, Array]:
        """Record what each dense or convolutional layer is given for `x`, in inference mode.

        Returns:
            [rows, positions, inputs] by the names of `layer_matrices`, such that a layer's output
            is its inputs times its matrix. A convolution has a patch for each position, and a
            layer with a bias has a 1 appended. Grouped convolutions are left out, and so are
            layers within `jit`, `remat` or `scan`.
        """
        return tapped(lambda p: self.predict(weights.replace(params=p), x).logits, weights.params)[
            0
        ]

    def layer_gradients(
        self, weights: Weights, x: Array, valid: Array
    ) -> tuple[dict[str, Array], Callable[[Array], dict[str, Array]]]:
        """Make a pass in training mode, as `apply` does, and open it at each layer.

        Returns:
            The layers' inputs, as in `layer_inputs`, and a function. That takes a gradient at the
            logits, [rows, classes], to those at the layers' outputs, [rows, positions, outputs].
        """
        return tapped(
            lambda p: self.apply(weights.replace(params=p), x, valid).logits, weights.params
        )

    @property
    def capacity(self) -> int:
        """Count the slots of the memory, which are 0 if there is none."""
        return 0 if self.memory is None else len(self.memory.group)

    @property
    def used(self) -> Array:
        """Mark the slots that hold an example, [capacity]."""
        return jnp.arange(self.capacity) < (0 if self.memory is None else self.memory.size)

    @property
    def stored_counts(self) -> Array:
        """Count the stored examples of each class, [classes]."""
        none = jnp.zeros(self.network.classes, jnp.int32)
        return none if self.memory is None else none.at[self.memory.rows["y"]].add(self.used)

    def draw(self, count: int, among: Array | None = None) -> tuple[Array, Array]:
        """Draw `count` slots of the memory without replacement, and mark the real ones.

        `among[capacity]` marks those that may be drawn, where not all may.
        """
        if among is None:
            return replay_buffer.draw(self._buffer, self.key, count)
        luck = jnp.where(among & self.used, jax.random.uniform(self.key, among.shape), -1)
        luck, slots = lax.top_k(luck, count)
        return slots, luck >= 0

    def stored(self, slots: Array, valid: Array) -> Batch:
        """Read the examples in these slots of the memory."""
        rows = jax.tree.map(lambda a: a[slots], self._buffer.rows)
        return Batch(self._quantization.unpack(rows["x"]), rows["y"], valid, task=rows.get("task"))

    def fold_memory(
        self, add: Callable[[Tree, Batch], Tree], total: Tree, count: int | None = None
    ) -> Tree:
        """Repeat `total = add(total, batch)` over the stored examples, or a draw of `count`.

        The batches have a size that suits the device.
        """
        size = self._buffer.size
        block = block_size(self.network, count or self.capacity)
        order = None
        if count:
            order, _ = self.draw(count)
            size = jnp.minimum(size, count)

        def add_block(i: Array, total: Tree) -> Tree:
            turns = i * block + jnp.arange(block)
            return add(total, self.stored(turns if order is None else order[turns], turns < size))

        return lax.fori_loop(0, -(-size // block), add_block, total)

    @property
    def _buffer(self) -> replay_buffer.ReplayBuffer:
        if self.memory is None:
            raise InputError("A part reads the memory, and there is none. Raise memory.size.")
        return self.memory


class Forward(Node, kw_only=True):
    """One training pass over new and replayed examples, which share its rows.

    Attributes:
        params: The student's, with those of all parts under "_parts".
        logits: [rows, classes]
        teacher_logits: [rows, classes] Zero until the teacher knows a class. None without one.
        y: [rows] The labels.
        valid: [rows] False for padding, as the replayed rows are until the memory has some.
        replayed: [rows] Whether each came from the memory.
        seen: [classes] Those trained on so far, or all of them if the head is not masked.
        known: [classes] Those that the teacher knows.
        weight: [rows] As `transform_batch` set it. None is equal weights.
        features: [rows, features] None if the network returns none.
        teacher_features: [rows, features] Zero or None where `teacher_logits` is.
        own_params: What this part's `params` made.
        note: [rows, ...] What this part's `note` stored. Zero for new rows.
        key: A random key for this part and this step.
        x: [rows, ...] The inputs, augmented and not yet normalised.
        step: The updates made so far.
        context: The rest of the learner. Its student has `params`, so gradients pass through it.
        exposed: [rows, size] by name: what the network returns after its logits and features.
    """

    params: Tree
    logits: Array
    teacher_logits: Array | None
    y: Array
    valid: Array
    replayed: Array
    seen: Array
    known: Array
    weight: Array | None
    features: Array | None
    teacher_features: Array | None
    own_params: Tree
    note: Tree
    key: Array
    x: Array
    step: Array
    context: Context
    exposed: Tree
    _loss_at: Callable[[Tree, bool], Array] | None = static(default=None)  # None within `loss`.

    def loss_at(self, params: Tree, *, first_order: bool = False) -> Array:
        """Compute the method's whole loss on this step's rows, at other parameters.

        All else is as in the step: the augmented inputs, the dropout, the teacher's outputs and
        the parts' states. So at `forward.params` it is the step's loss, and its gradient is the
        step's before any part changed that. Each call is a pass of the network, whose statistics
        stay. Any hook but `loss` may call it.

        Args:
            params: Like `forward.params`.
            first_order: As in `apply`.
        """
        if self._loss_at is None:
            raise InputError(
                "A part's loss calls forward.loss_at, which would call that loss again. Call it "
                "from transform_gradient, after_step or log, or use forward.apply."
            )
        try:
            chex.assert_trees_all_equal_shapes(params, self.params)
        except (AssertionError, AttributeError) as error:
            raise InputError("forward.loss_at takes a tree shaped like forward.params.") from error
        return self._loss_at(params, first_order)

    def apply(
        self,
        x: Array,
        weights: Tree = None,
        valid: Array | None = None,
        *,
        first_order: bool = False,
    ) -> Output:
        """Run the network again, in training mode and with gradients. Its statistics stay.

        Args:
            x: [rows, ...] Other inputs, not yet normalised.
            weights: Other `Weights`, or only their params, in place of the student's.
            valid: [rows] Those that are no padding. By default as in this pass, if `x` has as many
                rows or a multiple of them, and otherwise all.
            first_order: Use a faster batch normalisation, which can be differentiated only once
                and in reverse mode. That is all that an ordinary loss needs.
        """
        student = self.context.student
        if not isinstance(weights, Weights):
            weights = student if weights is None else student.replace(params=weights)
        if valid is None:
            views, rest = divmod(len(x), len(self.valid))
            valid = jnp.ones(len(x), bool) if rest else jnp.tile(self.valid, views)
        with normalisation.first_order() if first_order else contextlib.nullcontext():
            return self.context.apply(weights, x, valid)

    def mean(self, values: Array, where: Array | bool = True) -> Array:
        """Average `values[rows]` over the valid rows that `where` marks. With none, it is 0."""
        for array in values, where:  # A column would broadcast to rows × rows.
            if jnp.shape(array) not in ((), self.valid.shape):
                raise ValueError(
                    f"mean takes one value for each row, {self.valid.shape}, not {jnp.shape(array)}"
                )
        rows = self.valid & where
        return jnp.where(rows, values, 0).sum() / jnp.maximum(rows.sum(), 1)

    def weighted_mean(self, values: Array, where: Array | bool = True) -> Array:
        """Average as `mean` does, with each row's `weight`. The supervised losses use it."""
        if self.weight is None:
            return self.mean(values, where)
        total = self.mean(self.weight, where)
        return self.mean(self.weight * values, where) / jnp.where(total > 0, total, 1)


class Update(Node):
    """One step of the optimiser.

    Attributes:
        forward: Its training pass.
        student: The new weights and statistics, as any earlier part's `after_step` left them.
        gradient: What the optimiser was given, without weight decay.
        features: [rows, features] With `Needs(state_per_model=True)`, those of the model whose
            state this is. Otherwise the student's.
    """

    forward: Forward
    student: Weights
    gradient: Tree
    features: Array | None

    @property
    def after(self) -> Tree:
        """Return the new parameters, `student.params`, which were `forward.params`."""
        return self.student.params


class Terms(Node):
    """A loss or a gradient in two shares, either of which may be left out.

    Attributes:
        plasticity: What serves the new examples.
        stability: What serves the past.
    """

    plasticity: Tree = 0.0
    stability: Tree = 0.0


class WithStudent(NamedTuple):
    """What `after_step`, `start_task` or `end_task` returns in order to change the student too.

    Attributes:
        own: The part's new state.
        student: The new weights, of the same shapes and types: `update.student.replace(params=...)`
            or, at a boundary, `context.student.replace(params=...)`. After a step, the moving
            average and the teacher follow these, and statistics that are taken unchanged from
            `forward.context.student` keep the step's update.
        reset: Only after a step. A tree like the params, with a boolean mask for each, or one bool
            for a whole array. Where it is True, the optimiser's state starts afresh. What many
            entries share stays, such as Adam's count of steps or Adafactor's factored moments.
    """

    own: Tree
    student: Weights
    reset: Tree = None


class Admission(NamedTuple):
    """What `admit` returns, with one of its two fields set.

    Attributes:
        rank: [rows] The memory keeps the examples of lowest rank, old and new, within the shares
            that `memory.policy` gives the classes.
        slots: [rows] The stored example that each is to replace, or -1. The memory fills from its
            first slot on, so any slot that is not `Context.used` stands for the next free one.
            For a ring buffer of each class, give newer examples a lower `rank` instead.
    """

    rank: Array | None = None
    slots: Array | None = None
