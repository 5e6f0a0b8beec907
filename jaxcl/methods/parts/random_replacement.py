"""AR1*'s memory (Pellegrini et al., 2020). It takes no account of classes."""

import jax.numpy as jnp
from jax import Array

from jaxcl.core.replay_buffer import ReplayBuffer, overwrite
from jaxcl.methods.base import Part
from jaxcl.streams.stream import Stream
from jaxcl.utils.pytree import Tree


class RandomReplacement(Part):
    """After task i, from 0, h = ⌊capacity / (i + 1)⌋ of its rows take random slots."""

    name = "replacement"

    def doubts(self, stream: Stream, capacity: int) -> list[str]:
        return [
            f"stores nothing after task {capacity} of {stream.tasks}, since each task's share of "
            "the memory is rounded down. Raise memory.size."
        ] * (0 < capacity < stream.tasks - 1)

    def admit(
        self, memory: ReplayBuffer, key: Array, rows: Tree, valid: Array, task: Array
    ) -> ReplayBuffer:
        h = jnp.minimum(len(memory.group) // (task + 1), valid.sum(dtype=jnp.int32))
        return overwrite(memory, key, rows, valid, h)
