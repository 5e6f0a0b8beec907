"""A replay buffer of fixed size that lives on the device.

Every offered row gets a random priority. A reservoir keeps the rows of highest priority, which is
a uniform sample of all that was offered. A class-balanced memory keeps such a sample of each class.
Priorities are stored, so the sample stays uniform when a class returns or its quota shrinks.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl.utils import branching
from jaxcl.utils.pytree import Node, Tree


class ReplayBuffer(Node):
    rows: Tree  # Any pytree of arrays, each [capacity, ...]. The first `size` slots are in use.
    group: Array  # [capacity] Groups get equal shares. In a reservoir, all rows are in group 0.
    priority: Array  # [capacity] Lower is kept longer.
    size: Array


def init(example: Tree, capacity: int) -> ReplayBuffer:
    """Build an empty memory for rows that are shaped like `example`."""
    return ReplayBuffer(
        rows=jax.tree.map(lambda a: jnp.zeros((capacity, *a.shape), a.dtype), example),
        group=jnp.zeros(capacity, jnp.int32),
        priority=jnp.zeros(capacity, jnp.uint32),
        size=jnp.zeros((), jnp.int32),
    )


def offer(
    memory: ReplayBuffer,
    priority: Array,
    rows: Tree,
    group: Array,
    groups: int,
    valid: Array,
    due: Array | bool = True,
    most: int | None = None,
) -> ReplayBuffer:
    """Let the valid rows compete with the stored ones for the slots, if `due`.

    Runs share `due`, so that under vmap it still saves the choosing. A group keeps at `most`
    so many rows, even where slots are free.
    """
    capacity = len(memory.group)
    valid = valid & due

    def choose_slots() -> Array:
        member = jnp.concatenate([memory.group, group])
        present = jnp.concatenate([jnp.arange(capacity) < memory.size, valid])
        sizes = jnp.zeros(groups, jnp.int32).at[member].add(present)
        quota = _quotas(sizes if most is None else jnp.minimum(sizes, most), capacity)
        lowest = _lowest_by_sorting if branching.stalls() else _lowest
        kept = lowest(jnp.concatenate([memory.priority, priority]), member, present, quota)
        (free,) = jnp.nonzero(~kept[:capacity], size=len(valid))
        accepted = kept[capacity:]
        return jnp.where(accepted, free[jnp.cumsum(accepted) - 1], capacity)

    # Only the slots pass through the branch: a branch around the rows would copy them all.
    slots = branching.cond(due, choose_slots, lambda: jnp.full(valid.shape, capacity))
    size = jnp.minimum(memory.size + valid.sum(dtype=jnp.int32), capacity)
    if most is not None:  # Free slots are taken in order, so the highest one written tells.
        size = jnp.maximum(memory.size, jnp.where(slots < capacity, slots + 1, 0).max())
    rows, group, priority = _written(
        (memory.rows, memory.group, memory.priority), slots, (rows, group, priority)
    )
    return ReplayBuffer(rows, group, priority, size)


def priority_of(rank: Array) -> Array:
    """Turn numbers into priorities of the same order."""
    bits = lax.bitcast_convert_type(rank.astype(jnp.float32), jnp.uint32)
    return jnp.where(bits >> 31, ~bits, bits | jnp.uint32(2**31))


def overwrite(memory: ReplayBuffer, slots: Array, rows: Tree, valid: Array) -> ReplayBuffer:
    """Put each valid row into its slot, unless that is negative. Of rivals, the last wins."""
    capacity = len(memory.group)
    row = jnp.arange(len(slots))
    slots = jnp.where(valid & (slots >= 0), slots, capacity)
    winner = jnp.full(capacity, -1).at[slots].max(row, mode="drop")
    # The free slots are filled in order, so that those in use stay the first ones.
    fresh = (winner >= 0) & (jnp.arange(capacity) >= memory.size)
    place = jnp.where(fresh, memory.size + jnp.cumsum(fresh) - 1, jnp.arange(capacity))
    slots = jnp.where(winner[slots] == row, place[slots], capacity)
    size = memory.size + fresh.sum(dtype=jnp.int32)
    return memory.replace(rows=_written(memory.rows, slots, rows), size=size)


def _written(stored: Tree, slots: Array, new: Tree) -> Tree:
    return jax.tree.map(lambda a, rows: a.at[slots].set(rows, mode="drop"), stored, new)


def _quotas(sizes: Array, capacity: int) -> Array:
    """Share the slots as if the groups took one each in turn, for as long as they had rows."""
    ascending = jnp.sort(sizes)
    left = capacity - (jnp.cumsum(ascending) - ascending)
    rounds = (left // jnp.arange(len(sizes), 0, -1)).max()
    quota = jnp.minimum(sizes, rounds)
    wanting = sizes > rounds
    spare = wanting & (jnp.cumsum(wanting) <= capacity - quota.sum())
    return (quota + spare).astype(jnp.int32)


def _lowest(priority: Array, group: Array, present: Array, quota: Array) -> Array:
    """Mark the `quota` rows of lowest priority in each group. Of equal rows, the earlier wins.

    A radix selection, four bits a pass. On a CPU, sorting a large memory would cost a step.
    """
    position = jnp.arange(len(group), dtype=jnp.uint32)

    def one_pass(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        bit, kept, undecided, wanted = carry
        digit = (jnp.where(bit < 32, priority, position) << bit % 32 >> 28).astype(jnp.int32)
        counts = jnp.zeros((len(quota), 16), jnp.int32).at[group, digit].add(undecided)
        fits = jnp.cumsum(counts, 1) <= wanted[:, None]
        limit = fits.sum(1)[group]
        kept |= undecided & (digit < limit)
        undecided &= digit == limit
        return bit + 4, kept, undecided, wanted - (counts * fits).sum(1, jnp.int32)

    start: tuple[Array, ...] = jnp.uint32(0), jnp.zeros_like(present), present, quota
    return lax.while_loop(lambda c: (c[0] < 64) & c[3].any(), one_pass, start)[1]


def _lowest_by_sorting(priority: Array, group: Array, present: Array, quota: Array) -> Array:
    """Mark the same rows as `_lowest`, with no loop whose length depends on them."""
    group = jnp.where(present, group, len(quota))
    order = jnp.lexsort((priority, group))
    sizes = jnp.bincount(group, length=len(quota))
    place = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)))
    return present & (place < (jnp.cumsum(sizes) - sizes + quota)[group])


def draw(memory: ReplayBuffer, key: Array, count: int) -> tuple[Array, Array]:
    """Draw `count` slots uniformly and without replacement, and mark the real ones."""
    valid = jnp.arange(count) < memory.size
    chosen = _distinct(key, jnp.maximum(memory.size, count), count)
    return jnp.where(memory.size < count, jnp.arange(count) * valid, chosen), valid


def _distinct(key: Array, size: Array, count: int) -> Array:
    """Draw a uniform subset of range(size) by Floyd's algorithm, at the same cost for any size.

    Turn j picks from range(top_j + 1), and takes top_j if its pick is already taken. That is so if
    an earlier turn picked the same, or if the pick is the top of an earlier turn that took its top.
    Following those links by doubling replaces the loop over turns.
    """
    turn = jnp.arange(count)
    top = size - count + turn
    # Fewer random draws to compile than randint has, at a bias of at most size / 2³².
    pick = (jax.random.bits(key, (count,), jnp.uint32) % (top + 1).astype(jnp.uint32)).astype(int)
    taken = jnp.tril(pick[:, None] == pick, -1).any(1)
    link = jnp.where(pick >= top[0], pick - top[0], turn)

    def follow(_: Array, chain: tuple[Array, Array]) -> tuple[Array, Array]:
        taken, link = chain
        return taken | taken[link], link[link]

    taken, _ = lax.fori_loop(0, count.bit_length(), follow, (taken, link))
    return jnp.where(taken, top, pick)


@dataclasses.dataclass(frozen=True)
class Quantization:
    """How the memory holds inputs: as they are, or with fewer bits a value.

    Values are standardised first, so that a feature with a large scale drowns no other.
    """

    dtype: str = "float32"
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    def pack(self, x: Array) -> Tree:
        """Encode `x[rows, ...]` for the memory. Whole numbers are left alone."""
        if self.dtype == "float32" or x.dtype != jnp.float32:
            return x
        x = (x - jnp.array(self.mean, x.dtype)) / jnp.array(self.std, x.dtype)
        if self.dtype == "bfloat16":
            return x.astype(jnp.bfloat16)
        # 256 even levels over each row's own range. After a ReLU, zero stays exact.
        within = tuple(range(1, x.ndim))
        low = x.min(within, keepdims=True)
        step = (x.max(within, keepdims=True) - low) / 255
        levels = jnp.round((x - low) / jnp.where(step > 0, step, 1))
        return {"levels": levels.clip(0, 255).astype(jnp.uint8), "low": low, "step": step}

    def unpack(self, packed: Tree) -> Array:
        if self.dtype == "float32" or packed is None:
            return packed
        if self.dtype == "bfloat16":
            x = packed.astype(jnp.float32)
        else:
            x = packed["low"] + packed["step"] * packed["levels"]
        return x * jnp.array(self.std, x.dtype) + jnp.array(self.mean, x.dtype)
