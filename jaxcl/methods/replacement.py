"""AR1*'s memory (Pellegrini et al., 2020). It takes no account of classes."""

import jax.numpy as jnp
from jax import Array

from jaxcl.memory import Memory, overwrite
from jaxcl.methods.base import Part
from jaxcl.pytree import Tree


class RandomReplacement(Part):
    """After task i, from 0, h = ⌊capacity / (i + 1)⌋ of its rows take random slots."""

    name = "replacement"

    def admit(self, memory: Memory, key: Array, rows: Tree, valid: Array, task: Array) -> Memory:
        h = jnp.minimum(len(memory.group) // (task + 1), valid.sum(dtype=jnp.int32))
        return overwrite(memory, key, rows, valid, h)
