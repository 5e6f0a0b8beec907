"""AR1*'s batches: `stream.batch_size` rows in all, shared between the task and the memory."""

from typing import Literal

import numpy as np

from jaxcl.methods import (
    Batches,
    Part,
    Task,
    static,
)

Rule = Literal["proportional", "pooled"]


class SharedBatches(Part):
    """An epoch uses each of the task's rows and each slot of the memory at most once.

    Attributes:
        rule: "proportional" gives each a fixed share of a batch. "pooled" shuffles them together.
    """

    name = "batches"
    rule: Rule = static(default="proportional")

    def warnings_for(self, task_sizes: np.ndarray, batch_size: int, memory_size: int) -> list[str]:
        """Warn if rounding the proportions leaves over half of the memory unused."""
        stored = np.minimum(np.cumsum(task_sizes)[:-1], memory_size)
        sizes = zip(task_sizes[1:], stored, strict=True)
        used = sum((_proportional(n, slots, batch_size) >= n).sum() for n, slots in sizes)
        if self.rule == "pooled" or 2 * used >= stored.sum():
            return []
        return [
            f"replays only {used / stored.sum():.0%} of its memory, since the proportions of a "
            "batch are rounded. Lower stream.batch_size, or set its batches.rule to pooled."
        ]

    def task_batches(self, task: Task, rows: np.ndarray) -> Batches:
        """Batches that mix the task's rows with the memory's slots, by `rule`."""
        # Here the n rows are numbered from 0, and the slots from n on. -1 is padding.
        size, n, stored = task.batch_size, len(rows), len(task.stored)
        random = task.generator("order")
        rows, epochs = random.permutation(rows), task.epochs
        if stored and self.rule == "pooled":
            table = [_pooled(n + stored, size, random) for _ in range(epochs)]
        else:
            table = [_proportional(n, stored, size)] * epochs
        items = np.concatenate(table)
        index = rows[np.where(items < n, items, 0).clip(0)]
        slot = np.where(items >= n, items - n, -1)
        return Batches(index.astype(np.int32), items >= 0, slot.astype(np.int32))


def _proportional(n: int, stored: int, total: int) -> np.ndarray:
    """Each step takes the next ⌊n / ⌊(n + stored) / total⌋⌋ rows, and slots for the rest.

    Rows that are left over are not used. With no memory, the first rows fill the last batch.
    """
    if not stored:
        return np.resize(np.arange(n), (-(-n // total), total))
    new = np.clip(n // max(1, (n + stored) // total), 1, total)
    steps, replayed = n // new, total - new
    slots = np.arange(steps * replayed).reshape(steps, replayed)
    return np.hstack(
        [np.arange(steps * new).reshape(steps, new), np.where(slots < stored, n + slots, -1)]
    )


def _pooled(count: int, total: int, random: np.random.Generator) -> np.ndarray:
    """Shuffled together and cut evenly: a last batch of a few rows would have wild statistics."""
    steps = -(-count // total)
    items = np.pad(random.permutation(count), (0, steps * total - count), constant_values=-1)
    return items.reshape(total, steps).T
