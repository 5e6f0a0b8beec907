"""AR1* (Pellegrini et al., 2020): its batches, its renormalisation, its head and its memory."""

from typing import Annotated, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field

from jaxcl import InputError
from jaxcl.methods import (
    Admission,
    Batch,
    Batches,
    Context,
    Needs,
    Part,
    Renorm,
    Setup,
    Task,
    Update,
    Weights,
    WithStudent,
    bounds,
    layer_matrices,
    static,
    with_layer_matrices,
)

BatchRule = Literal["proportional", "pooled"]
ConsolidationRule = Literal["repeated", "once"]


class SharedBatches(Part):
    """An epoch uses each of the task's rows and each slot of the memory at most once.

    Attributes:
        rule: "proportional" gives each a fixed share of a batch. "pooled" shuffles them together.
    """

    name = "batches"
    rule: BatchRule = static(default="proportional")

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
        """Plan batches that mix the task's rows with the memory's slots, by `rule`."""
        # Here the n rows are numbered from 0, and the slots from n on. -1 is padding.
        n = len(rows)
        stored = len(task.stored)
        random = task.generator("order")
        rows = random.permutation(rows)
        if stored and self.rule == "pooled":
            table = [_pooled(n + stored, task.batch_size, random) for _ in range(task.epochs)]
        else:
            table = [_proportional(n, stored, task.batch_size)] * task.epochs
        items = np.concatenate(table)
        index = rows[np.where(items < n, items, 0).clip(0)]
        slot = np.where(items >= n, items - n, -1)
        return Batches(index.astype(np.int32), items >= 0, slot.astype(np.int32))


def _proportional(n: int, stored: int, total: int) -> np.ndarray:
    """Give each step the next ⌊n / ⌊(n + stored) / total⌋⌋ rows, and slots for the rest.

    Rows that are left over are not used. With no memory, the first rows fill the last batch.
    """
    if not stored:
        return np.resize(np.arange(n), (-(-n // total), total))
    new = np.clip(n // max(1, (n + stored) // total), 1, total)
    steps = n // new
    rows = np.arange(steps * new).reshape(steps, new)
    slots = np.arange(steps * (total - new)).reshape(steps, total - new)
    return np.hstack([rows, np.where(slots < stored, n + slots, -1)])


def _pooled(count: int, total: int, random: np.random.Generator) -> np.ndarray:
    """Shuffle all together and cut evenly, since a short last batch would have wild statistics."""
    steps = -(-count // total)
    items = np.pad(random.permutation(count), (0, steps * total - count), constant_values=-1)
    return items.reshape(total, steps).T


class BatchRenormalisation(Part):
    """Batch renormalisation: a batch of mostly one class has statistics unlike inference's.

    The limits on the correction start at none, and widen during the first task. The arithmetic is
    in the built-in networks' own layers.

    Attributes:
        r_max: The final limit on the correction of the scale.
        d_max: The final limit on the correction of the mean.
        growth: Of both limits, for each example.
        first_rate: Of the moving averages, in the first task.
        rate: The same in later tasks.
    """

    name = "renorm"
    r_max: Annotated[float, Field(ge=1, allow_inf_nan=False)] = 1.25
    d_max: bounds.NonNegative = 0.5
    growth: bounds.NonNegative = 4.1e-5
    first_rate: bounds.Fraction = 0.01
    rate: bounds.Fraction = 5e-5

    def init(self, setup: Setup) -> Renorm:
        """Start with limits that allow no correction, and with `first_rate`."""
        return Renorm(*jnp.array([1, 0, self.first_rate], jnp.float32))

    def start_task(self, context: Context, counts: Array, own: Renorm) -> Renorm:
        """Switch to the final limits and `rate` after the first task."""
        later = Renorm(*jnp.array([self.r_max, self.d_max, self.rate], jnp.float32))
        return jax.tree.map(lambda *a: jnp.where(context.task > 0, *a), later, own)

    def transform_batch(self, context: Context, batch: Batch, own: Renorm) -> Batch:
        """Have the network renormalise this batch."""
        return batch.replace(renorm=own)

    def after_step(self, update: Update, own: Renorm) -> Renorm:
        """Widen the limits by `growth` for each example."""
        # As in the authors' code, a limit's last step may overshoot.
        step = self.growth * update.forward.valid.sum()
        return own.replace(
            r_max=own.r_max + jnp.where(own.r_max < self.r_max, step, 0),
            d_max=own.d_max + jnp.where(own.d_max < self.d_max, step, 0),
        )


class Consolidated(NamedTuple):
    cw: Array  # [features, classes]
    past: Array  # [classes] Rows that earlier tasks had of each class, the memory's included.
    cur: Array  # [classes] The same for this task.
    k: Array  # [classes] How often the update is applied. 0 for a class that is absent.


class CopyWeights(Part):
    """CWR* (Lomonaco et al., 2020): a live head that learns, and a consolidated one, cw.

    At a task's end, for each class c that the task or the memory has:

        cw_c ← s · cw_c + (1 − s) · (W_c − g)      s = (ρ / (ρ + 1))^k      ρ = sqrt(past_c / cur_c)

    g is the k-weighted mean of those W_c. The network's last layer must be a dense one named head.

    Attributes:
        rule: The published rule is "once", with k = 1. The authors' PyTorch code has it "repeated"
            for each stored example of the class, and once more for the task.
        serve_consolidated: Evaluate the consolidated head within a task too.
    """

    name = "cwr"
    needs = Needs(inputs=False)
    rule: ConsolidationRule = static(default="repeated")
    serve_consolidated: bool = static(default=False)

    def init(self, setup: Setup) -> Consolidated:
        """Start the consolidated head and the classes' counts at zero."""
        if "head" not in layer_matrices(setup.student.params):
            raise InputError("CWR* needs a network whose last layer is a dense one named head.")
        cw = jnp.zeros_like(_head(setup.student))
        none = jnp.zeros(cw.shape[1], jnp.int32)
        return Consolidated(cw, none, none, none)

    def start_task(self, context: Context, counts: Array, own: Consolidated) -> WithStudent:
        """Reset the live head: to cw for classes in the task or the memory, and else to zero."""
        stored = context.stored_counts
        cur = counts + stored
        k = stored + (counts > 0) if self.rule == "repeated" else jnp.minimum(cur, 1)
        student = _with_head(context.student, jnp.where(cur > 0, own.cw, 0))
        return WithStudent(own._replace(cur=cur, k=k), student)

    def eval_weights(self, context: Context, weights: Weights, own: Consolidated) -> Weights:
        """Give the student the consolidated head, if `serve_consolidated` is set."""
        live = context.model == "student" and not context.task_ended
        return _with_head(weights, own.cw) if self.serve_consolidated and live else weights

    def end_task(self, context: Context, rows: Batch, own: Consolidated) -> WithStudent:
        """Update cw, and copy it into the student."""
        w = _head(context.student)
        g = jnp.average(w.mean(0), weights=own.k)
        rho = jnp.sqrt(own.past / jnp.maximum(own.cur, 1))
        s = jnp.where(own.k > 0, (rho / (rho + 1)) ** own.k.astype(w.dtype), 1)
        cw = s * own.cw + (1 - s) * (w - g)
        past = own.past + own.cur
        # Classes that have never been seen keep what this task taught them: not to be chosen.
        student = _with_head(context.student, jnp.where(past > 0, cw, w))
        return WithStudent(own._replace(cw=cw, past=past), student)


def _head(weights: Weights) -> Array:
    return layer_matrices(weights.params)["head"]


def _with_head(weights: Weights, w: Array) -> Weights:
    return weights.replace(params=with_layer_matrices(weights.params, {"head": w}))


class RandomReplacement(Part):
    """After task i, from 0, h = ⌊capacity / (i + 1)⌋ of its examples take free or random slots.

    It takes no account of classes.
    """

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
        row_key, slot_key = jax.random.split(context.key)
        used = context.used
        order = jnp.lexsort((jax.random.bits(row_key, rows.valid.shape), ~rows.valid))
        slots = jnp.lexsort((jnp.where(used, jax.random.bits(slot_key, used.shape), 0), used))
        turn = jnp.argsort(order)
        h = context.capacity // (context.task + 1)
        return Admission(slots=jnp.where(turn < h, slots[turn], -1))
