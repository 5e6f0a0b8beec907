"""Two ways to keep a task's many examples from outweighing the few of each class in the memory.

Both are from Wei et al., "Reducing the stability gap for continual learning at the edge with
class balancing".
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl.methods import Batch, Context, Part, Setup, Task


class ClassWeights(Part):
    """w_c = 1 / (examples of class c in the task and the memory), or 0 if there are none."""

    def init(self, setup: Setup) -> Array:
        """Start the weights, [classes], at zero."""
        return jnp.zeros(setup.classes, jnp.float32)

    def start_task(self, context: Context, counts: Array, own: Array) -> Array:
        """Compute the weights for this task."""
        count = counts + context.stored_counts
        return jnp.where(count > 0, 1 / count, 0).astype(own.dtype)

    def transform_batch(self, context: Context, batch: Batch, own: Array) -> Batch:
        """Multiply each example's weight by its class's."""
        return batch.replace(weight=own[batch.y] * (1 if batch.weight is None else batch.weight))


class Undersampling(Part):
    """Each class of the task is cut to the count of the rarest class that is in the memory."""

    def task_rows(self, task: Task, rows: np.ndarray) -> np.ndarray:
        """Choose from each class at random, or keep all `rows` while the memory is empty."""
        if not len(task.stored):
            return rows
        rarest = np.unique(task.stored, return_counts=True)[1].min()
        rows = task.generator("choice").permutation(rows)
        y = task.y[rows]
        return np.sort(np.concatenate([rows[y == label][:rarest] for label in np.unique(y)]))
