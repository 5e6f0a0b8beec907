"""Two signs of the gap's cause: unequal gradients, and logits that favour the latest classes."""

import jax.numpy as jnp
import optax
from jax import Array

from jaxcl.core.state import Weights
from jaxcl.evaluation.accuracy import fold
from jaxcl.models.network import Network
from jaxcl.storage.trace import LOGIT_EDGES
from jaxcl.utils.pytree import Node, Tree


class EndedTask(Node):
    """Which rows and which logits the histograms at a task's end are of."""

    cells: Tree  # [cells] Its own, whose rows count.
    classes: Tree  # [old and new, classes] Those that only earlier tasks have, and its own.


def gradient_balance(plasticity: Tree, stability: Tree) -> dict[str, Array]:
    """Measure both gradients' norms and their cosine, which is NaN where either is zero."""
    a = optax.tree.norm(plasticity)
    b = optax.tree.norm(stability)
    cosine = jnp.where((a > 0) & (b > 0), optax.tree.vdot(plasticity, stability) / a / b, jnp.nan)
    return {"plasticity_norm": a, "stability_norm": b, "gradient_cosine": cosine.clip(-1, 1)}


def count_logits(
    network: Network,
    weights: Weights,
    task: EndedTask,
    data: tuple[Array, Array],
    index: Array,
    rows: Array,
) -> Array:
    """Count histograms, [old and new, bins], over the rows that `count_correct` would take."""
    edges = jnp.array(LOGIT_EDGES[1:-1], jnp.float32)

    def add(counts: Array, logits: Array, cells: Array, real: Array) -> Array:
        counted = (real & task.cells[cells])[:, None] & task.classes[:, None]
        bins = jnp.searchsorted(edges, logits, side="right")
        return counts.at[:, bins].add(counted.astype(counts.dtype))

    none = jnp.zeros((2, len(edges) + 1), jnp.int32)
    return fold(add, none, network, weights, data, index, rows)
