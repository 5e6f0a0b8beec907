"""AR1*'s memory (Pellegrini et al., 2020). It takes no account of classes."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxcl.methods import (
    Admission,
    Batch,
    Context,
    Needs,
    Part,
)


class RandomReplacement(Part):
    """After task i, from 0, h = ⌊capacity / (i + 1)⌋ of its examples take free or random slots."""

    name = "replacement"
    needs = Needs(boundaries=True, inputs=False)

    def warnings_for(self, task_sizes: np.ndarray, batch_size: int, memory_size: int) -> list[str]:
        """Warn if h is 0 for some tasks."""
        if not 0 < memory_size < len(task_sizes) - 1:
            return []
        return [
            f"stores nothing after task {memory_size} of {len(task_sizes)}, since each task's "
            "share of the memory is rounded down. Raise memory.size."
        ]

    def admit(self, context: Context, rows: Batch, own: None) -> Admission:
        """Give h random examples the free slots, and then random ones."""
        (row_key, slot_key), used = jax.random.split(context.key), context.used
        order = jnp.lexsort((jax.random.bits(row_key, rows.valid.shape), ~rows.valid))
        slots = jnp.lexsort((jnp.where(used, jax.random.bits(slot_key, used.shape), 0), used))
        turn, h = jnp.argsort(order), context.capacity // (context.task + 1)
        return Admission(slots=jnp.where(turn < h, slots[turn], -1))
