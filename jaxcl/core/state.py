"""What a step takes in and carries on. The field names of `State` are the checkpoint format."""

from typing import Self

import jax.numpy as jnp
from jax import Array

from jaxcl.core.replay_buffer import ReplayBuffer
from jaxcl.errors import InputError
from jaxcl.utils.pytree import Node, Tree, dotted, merged

# Entries of `Weights.params` that are not the module's.
PARTS = "_parts"  # What the method's parts train, by their names.
HEAD = "_head"  # Of a model that is being evaluated: a `Head` in place of the module's last layer.


def unit(vectors: Array) -> Array:
    """Scale `vectors[..., size]` to length 1. A zero vector stays zero."""
    # Bounded within the root, whose gradient at zero is not finite.
    return vectors / jnp.sqrt(jnp.maximum(jnp.square(vectors).sum(-1, keepdims=True), 1e-24))


class Head(Node):
    """A linear classifier of unit-length features, to evaluate in place of the last layer.

    For another kind, write a subclass with fields and a `logits` of its own.

    Attributes:
        kernel: [features, classes]
        bias: [classes]
    """

    kernel: Array
    bias: Array

    def logits(self, features: Array) -> Array:
        """Score `features[rows, features]`, as [rows, classes]."""
        return unit(features) @ self.kernel + self.bias

    def only(self, classes: Array) -> Self:
        """Restrict the head's predictions to the `classes` of this mask."""
        # The others lose to these, but not to a class that is masked.
        return self.replace(bias=jnp.where(classes, self.bias, -1e20))


class FrozenParams(Node):
    """Frozen parameters. A device holds them once, however many runs and models it has."""

    params: Tree


class Weights(Node):
    """One model: the student, a teacher or the moving average. `replace` gives a changed copy.

    Attributes:
        params: Nested dicts of what is trained, named as the network's layers are.
        statistics: Those of the normalisation layers, which training passes move.
        frozen: For jaxcl's own use. Parameters that are frozen are not among `params`.
    """

    params: Tree
    statistics: Tree
    frozen: FrozenParams | None = None  # Only while the network is called, and never in a `State`.

    def with_head(self, head: Head) -> "Weights":
        """Let `head` classify the features of these weights. It is for `Part.eval_weights`."""
        if HEAD in self.params:
            raise InputError("Only one part of a method can fit the head.")
        return self.replace(params=self.params | {HEAD: head})


def by_name(weights: Weights) -> dict[str, Tree]:
    """Name parameters and statistics as a file of weights does, without Linen's collections."""
    statistics = weights.statistics.get("batch_stats", weights.statistics)
    return dotted(weights.params) | dotted(statistics)


def overlaid(weights: Weights, given: Weights) -> Weights:
    """Replace the leaves of `weights` that `given` has."""
    return Weights(
        merged(weights.params, given.params), merged(weights.statistics, given.statistics)
    )


class Output(Node):
    """What the network makes of a batch.

    Attributes:
        logits: [rows, classes]
        features: [rows, features] The last layer's input, or None if the network gives none.
        exposed: [rows, size] by name: whatever else the network returns, or None.
    """

    logits: Array
    features: Array | None
    exposed: dict[str, Array] | None = None


class Renorm(Node):
    """The settings of batch renormalisation (Ioffe, 2017) for one training pass.

    Attributes:
        r_max: The limit on the correction of the scale.
        d_max: The limit on the correction of the mean.
        rate: The weight of this batch in the moving averages.
    """

    r_max: Array
    d_max: Array
    rate: Array


class Batch(Node):
    """Labelled examples, one a row. `replace` gives a changed copy.

    Attributes:
        x: [rows, ...] The inputs, not yet normalised.
        y: [rows] The labels.
        valid: [rows] False for padding.
        slot: For jaxcl's own use.
        task: [rows] From `Context.stored`, if a part `Needs(task_ids=True)`: each one's task.
        replayed: [rows] In `Part.transform_batch`: whether each came from the memory.
        weight: [rows] Set by `Part.transform_batch`: each one's weight in `Forward.weighted_mean`.
        renorm: Set by `Part.transform_batch`: renormalise where a built-in network would normalise.
    """

    x: Array
    y: Array
    valid: Array
    slot: Array | None = None  # [rows] As in `Batches`.
    task: Array | None = None
    replayed: Array | None = None
    weight: Array | None = None
    renorm: Renorm | None = None


class State(Node):
    """All that a run has learnt. A field that its method does not use is None."""

    student: Weights
    optimizer: Tree
    snapshot: Weights | None  # A frozen copy of the student.
    ema: Weights | None  # Its exponential moving average.
    memory: ReplayBuffer | None
    parts: dict[str, Tree]  # What each part of the method keeps for itself.
    seen: Array  # [classes] S: the classes that the student has been trained on.
    known: Array  # [classes] O: the classes that the teacher knows.
    step: Array  # Updates made so far.
    task: Array | None = None  # Boundaries crossed so far.
