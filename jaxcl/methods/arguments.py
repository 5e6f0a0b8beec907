"""What the hooks of a part are given."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl.core import replay_buffer
from jaxcl.core.quantization import Quantization
from jaxcl.core.state import Batch, Output, Weights
from jaxcl.errors import InputError
from jaxcl.models.network import Network
from jaxcl.streams.stream import Stream
from jaxcl.utils.pytree import Node, Tree, static


class Terms(Node):
    """A loss or a gradient, split into what serves the new rows and what serves the past."""

    plasticity: Tree = 0.0
    stability: Tree = 0.0


class Setup(NamedTuple):
    """A run that starts."""

    student: Weights
    classes: int
    features: int | None  # How many the network returns.
    key: Array

    def feature_count(self, reader: str) -> int:
        if self.features is None:
            raise InputError(f"{reader} needs a network that returns (logits, features).")
        return self.features


class Forward(Node):
    """One training pass over new and replayed rows."""

    params: Tree
    logits: Array  # [rows, classes]
    teacher_logits: Array | None  # Zero until the teacher knows a class, as are its features.
    y: Array  # [rows]
    valid: Array  # [rows]
    replayed: Array  # [rows]
    seen: Array  # [classes] S, or all classes if the head is not masked.
    known: Array  # [classes] O
    weight: Array | None = None  # [rows] Of each in the supervised loss. None is equal weights.
    features: Array | None = None  # [rows, features]
    teacher_features: Array | None = None
    own_params: Tree = None  # What this part's `params` made.
    note: Tree = None  # [rows, ...] What this part's `note` stored. Zero for new rows.
    key: Tree = None  # For this part and this step.

    def mean(self, values: Array, where: Array | bool = True) -> Array:
        """The mean of one value per row over the valid rows, or 0 if there are none."""
        for array in values, where:  # A column would broadcast to rows × rows.
            if jnp.shape(array) not in ((), self.valid.shape):
                raise ValueError(
                    f"mean takes one value for each row, {self.valid.shape}, not {jnp.shape(array)}"
                )
        rows = self.valid & where
        return jnp.where(rows, values, 0).sum() / jnp.maximum(rows.sum(), 1)

    def weighted_mean(self, values: Array, where: Array | bool = True) -> Array:
        if self.weight is None:
            return self.mean(values, where)
        total = self.mean(self.weight, where)
        return self.mean(self.weight * values, where) / jnp.where(total > 0, total, 1)


class Update(Node):
    """One step of the optimiser."""

    forward: Forward
    after: Tree  # The parameters, which were `forward.params`.
    gradient: Tree  # Of the loss, without weight decay.
    features: Array | None = None  # For a part that fits a head: those of the model that gets it.


class Context(Node):
    """The learner as it stands, for a hook that makes passes of its own. They change nothing."""

    network: Network = static()
    quantization: Quantization = static()
    student: Weights
    memory: replay_buffer.ReplayBuffer | None
    seen: Array  # [classes] As in `Forward`.
    learning_rate: Array | float
    key: Array

    def predict(self, weights: Weights, x: Array) -> Output:
        """In inference mode."""
        return self.network.infer(weights, x)

    def draw(self, count: int) -> tuple[Array, Array]:
        """Random slots of the memory, and which of them are real."""
        assert self.memory is not None
        return replay_buffer.draw(self.memory, self.key, count)

    def stored(self, slots: Array, valid: Array) -> Batch:
        assert self.memory is not None
        rows = jax.tree.map(lambda a: a[slots], self.memory.rows)
        return Batch(self.quantization.unpack(rows["x"]), rows["y"], valid)


class Census(Node):
    """A task that starts."""

    number: Array  # From 0.
    new: Array  # [classes] Rows of the task that will be trained on.
    stored: Array  # [classes] Rows in the memory.


class Task(NamedTuple):
    """A task that is being planned, on the host and before any training."""

    number: int
    seed: int
    epochs: int
    batch_size: int
    y: np.ndarray  # The labels of the data, by row.
    stored: np.ndarray  # The labels in the memory, by slot.
    stream: Stream | None = None  # A `Learner` has none.
