"""Correct predictions per class, as integers. Accuracies and metrics are left to NumPy."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl.models.network import Network
from jaxcl.state import Weights


def masked(logits: Array, classes: Array) -> Array:
    """Rule out the other classes. The filler is finite, as -inf would turn 0 · log p into NaN."""
    return jnp.where(classes, logits, -1e30)


def count_correct(
    network: Network,
    weights: Weights,
    seen: Array,
    data: tuple[Array, Array],
    index: Array,
    rows: Array,
) -> Array:
    """[classes] hits among the first `rows` examples that `index[blocks, block]` names.

    `rows` is traced: one program serves every task, and does no work for those not yet seen.
    """
    (x, y), block = data, index.shape[1]

    def add_block(i: Array, counts: Array) -> Array:
        labels = y[index[i]]
        predictions = masked(network.predict(weights, x[index[i]]), seen).argmax(-1)
        hit = (predictions == labels) & (i * block + jnp.arange(block) < rows)
        return counts.at[labels].add(hit.astype(counts.dtype))

    return lax.fori_loop(0, -(-rows // block), add_block, jnp.zeros(network.classes, jnp.int32))


def block_size(network: Network, rows_per_task: int) -> int:
    """Rows per forward pass: few enough for a CPU's cache, and about a divisor of a task."""
    if jax.default_backend() != "cpu":
        limit = 1024
    elif network.convolutional:
        limit = min(256, max(8, 50 * 32 * 32 // math.prod(network.shape[:-1])))
    else:
        limit = 256
    return math.ceil(rows_per_task / math.ceil(rows_per_task / limit))
