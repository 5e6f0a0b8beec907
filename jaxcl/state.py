"""What a step takes in and carries on. The field names of `State` are the checkpoint format."""

from jax import Array

from jaxcl.memory import Memory
from jaxcl.pytree import Node, Tree


class Weights(Node):
    params: Tree
    statistics: Tree  # Of the normalisation layers: moved by training passes, not by gradients.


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
    memory: Memory | None
    parts: dict[str, Tree]  # What each part of the method keeps for itself.
    seen: Array  # [classes] S: the classes that the student has been trained on.
    known: Array  # [classes] O: the classes that the teacher knows.
    step: Array  # Updates made so far.
    task: Array | None = None  # Boundaries crossed so far.
