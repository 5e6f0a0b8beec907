"""What a step takes in and carries on. The field names of `State` are the checkpoint format."""

import jax.numpy as jnp
from jax import Array

from jaxcl.core.replay_buffer import ReplayBuffer
from jaxcl.utils.pytree import Node, Tree

# Entries of `Weights.params` that are not the module's.
PARTS = "_parts"  # What the method's parts train, by their names.
HEAD = "_head"  # Of a model that is being evaluated: a `Head` in place of the module's last layer.


class Weights(Node):
    params: Tree
    statistics: Tree  # Of the normalisation layers: moved by training passes, not by gradients.

    def overlaid(self, given: "Weights") -> "Weights":
        """With the top-level subtrees that `given` has."""
        return Weights(self.params | given.params, self.statistics | given.statistics)


def unit(vectors: Array) -> Array:
    return vectors / jnp.maximum(jnp.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


class Head(Node):
    """A linear classifier of unit features."""

    kernel: Array  # [features, classes]
    bias: Array  # [classes]

    def logits(self, features: Array) -> Array:
        return unit(features) @ self.kernel + self.bias

    def only(self, classes: Array) -> "Head":
        """The others lose to these, but not to a class that is masked."""
        return self.replace(bias=jnp.where(classes, self.bias, -1e20))


class Output(Node):
    logits: Array  # [rows, classes]
    features: Array | None  # [rows, features] What the last layer was given, if the network says.


class Renorm(Node):
    """What turns batch normalisation into batch renormalisation, for one training pass."""

    r_max: Array
    d_max: Array
    rate: Array  # The weight of this batch in the moving averages.


class Batch(Node):
    x: Array  # [rows, ...] As stored: the network normalises its own input.
    y: Array  # [rows]
    valid: Array  # [rows] False for padding.
    # [rows] Where a method composes its own batches: the slot of the memory that takes a row's
    # place, or -1.
    slot: Array | None = None


class State(Node):
    """All that a run has learnt. A slot that its method does not use is None."""

    student: Weights
    optimizer: Tree
    snapshot: Weights | None  # A frozen copy of the student.
    ema: Weights | None
    memory: ReplayBuffer | None
    parts: dict[str, Tree]  # What each part of the method keeps for itself.
    seen: Array  # [classes] S: the classes that the student has been trained on.
    known: Array  # [classes] O: the classes that the teacher knows.
    step: Array  # Updates made so far.
    task: Array | None = None  # Boundaries crossed so far.
