"""Correct predictions per class, as integers. Accuracies and metrics are left to NumPy."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxcl.core.state import Weights
from jaxcl.models.network import Network
from jaxcl.utils.pytree import Node, static


def masked(logits: Array, classes: Array) -> Array:
    """Rule out the other classes. The filler is finite, as -inf would turn 0 · log p into NaN."""
    return jnp.where(classes, logits, -1e30)


class Scoring(Node):
    """Examples are labelled by cell, domain × classes + class, and hits are counted by cell."""

    domains: int = static(default=1)
    # [classes] If given, a prediction chooses only among the classes of the example's own task.
    task_of_class: Array | np.ndarray | None = None
    loss: bool = static(default=False)  # Whether it is summed too.

    def zeros(self, classes: int, *leading: int) -> Array:
        """Return zeros like the result of `count_correct`, or like so many of them."""
        if self.loss:
            return jnp.zeros((*leading, 2, self.domains * classes), jnp.float32)
        return jnp.zeros((*leading, self.domains * classes), jnp.int32)


def count_correct(
    network: Network,
    scoring: Scoring,
    weights: Weights,
    seen: Array,
    data: tuple[Array, Array],
    index: Array,
    rows: Array,
    blocks: int | None = None,
) -> Array:
    """Count the hits, [cells], among the first `rows` examples of `index[blocks, block]`.

    `rows` is traced: one program serves every task, and does no work for those not yet seen.
    With `blocks`, it passes over so many whatever `rows` is, and its loop is static.
    With `scoring.loss` the result is [2, cells] floats: the hits, and the summed cross-entropy.
    """
    task = scoring.task_of_class

    def add(counts: Array, logits: Array, cells: Array, real: Array) -> Array:
        labels = cells % network.classes
        allowed = seen if task is None else seen & (task == task[labels, None])
        logits = masked(logits, allowed)
        counted = seen[labels] & real
        found = (logits.argmax(-1) == labels) & counted
        if scoring.loss:
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
            # A class that a task has brought, but no batch yet, is as likely as a guess.
            losses = jnp.where(seen[labels], losses, jnp.log(1 + seen.sum()))
            found = jnp.stack([found, jnp.where(real, losses, 0)])
        return counts.at[..., cells].add(found.astype(counts.dtype))

    none = scoring.zeros(network.classes)
    return fold(add, none, network, weights, data, index, rows, blocks)


def fold(
    add: Callable[[Array, Array, Array, Array], Array],
    total: Array,
    network: Network,
    weights: Weights,
    data: tuple[Array, Array],
    index: Array,
    rows: Array,
    blocks: int | None = None,
) -> Array:
    """Repeat `total = add(total, logits, cells, real)` over the blocks that hold the `rows`."""
    x, y = data
    block = index.shape[1]

    def add_block(i: Array, total: Array) -> Array:
        real = i * block + jnp.arange(block) < rows
        inputs = x[index[i]].reshape(block, *network.shape)
        return add(total, network.predict(weights, inputs), y[index[i]], real)

    return lax.fori_loop(0, blocks or -(-rows // block), add_block, total)


def block_size(network: Network, rows_per_task: int, pixels: int = 50 * 32 * 32) -> int:
    """Choose the rows of a pass: about a divisor of a task, and on a CPU at most `pixels`."""
    limit = 1024
    if jax.default_backend() == "cpu" and network.spatial:
        # Latents have hundreds of channels, and cost far more a position.
        *size, channels = network.input_shape
        limit = min(256, max(8, pixels // (math.prod(size) * max(1, channels // 5))))
    return math.ceil(rows_per_task / math.ceil(rows_per_task / limit))
