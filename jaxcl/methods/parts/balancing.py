"""Two ways to keep a task's many rows from outweighing the few of each class in the memory.

Both are from Wei et al., "Reducing the stability gap for continual learning at the edge with
class balancing".
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl.core.state import Weights
from jaxcl.data.dataset import rank_in_class
from jaxcl.methods.arguments import Census, Setup, Task
from jaxcl.methods.base import Part
from jaxcl.streams.purposes import Purpose, generator
from jaxcl.utils.pytree import Tree


class ClassWeights(Part):
    """w_c = 1 / (rows of class c in the task and the memory), or 0 if there are none."""

    def init(self, setup: Setup) -> Array:
        return jnp.zeros(setup.classes, jnp.float32)

    def start_task(self, student: Weights, task: Census, own: Array) -> tuple[Weights, Tree]:
        count = task.new + task.stored
        return student, jnp.where(count > 0, 1 / count, 0).astype(own.dtype)

    def weigh(self, y: Array, own: Array) -> Array:
        return own[y]


class Undersampling(Part):
    """Each class of the task is cut to the count of the rarest class that is in the memory."""

    def keep(self, task: Task, rows: np.ndarray) -> np.ndarray:
        if not len(task.stored):
            return rows
        rarest = np.unique(task.stored, return_counts=True)[1].min()
        rows = generator(task.seed, Purpose.KEPT, task.number).permutation(rows)
        return np.sort(rows[rank_in_class(task.y[rows]) < rarest])
