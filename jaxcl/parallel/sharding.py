"""Lay out a wave's runs on the devices: sharded, then looped over in vectorised blocks."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxcl.core.state import FrozenParams
from jaxcl.kernels import tuned
from jaxcl.utils.pytree import Tree

_RUNS = PartitionSpec("runs")


@dataclasses.dataclass(frozen=True)
class Layout:
    """Each device has `blocks` blocks, which take turns. The `block` runs of each are vmapped.

    Arrays have `width` rows. Those that no run fills are padding, and a block of nothing but
    padding is skipped.
    """

    devices: tuple[Any, ...]
    blocks: int
    block: int

    @property
    def per_device(self) -> int:
        return self.blocks * self.block

    @property
    def vectorised(self) -> bool:
        return self.block > 1

    @property
    def width(self) -> int:
        return len(self.devices) * self.per_device

    @functools.cached_property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), ("runs",))

    def sharding(self, by_run: bool = True) -> Sharding:
        if len(self.devices) == 1:
            return jax.sharding.make_single_device_sharding(self.devices[0])
        return NamedSharding(self.mesh, _RUNS if by_run else PartitionSpec())

    def rows(self, runs: int) -> np.ndarray:
        """Find the row of each of the `[runs]`. They are dealt to the devices in turn."""
        slot, device = np.divmod(np.arange(runs), len(self.devices))
        return device * self.per_device + slot

    def arrange(self, runs: Sequence[Tree], padding: Tree = None) -> Tree:
        """Stack one pytree per run, in NumPy. By default the first run is the padding."""
        padded = [runs[0] if padding is None else padding] * self.width
        for row, run in zip(self.rows(len(runs)), runs, strict=True):
            padded[row] = run
        return jax.tree.map(lambda *a: np.array(a), *padded)

    def put(self, arranged: Tree) -> Tree:
        return jax.device_put(arranged, self.sharding())

    def stack(self, runs: Sequence[Tree], padding: Tree = None) -> Tree:
        return self.put(self.arrange(runs, padding))

    def deal(self, tables: Sequence[Tree]) -> Tree:
        """Put a pytree on each device, all of one shape. In `map`, a device sees only its own."""

        def join(*parts: np.ndarray) -> Array:
            shape = len(parts) * len(parts[0]), *parts[0].shape[1:]
            placed = [jax.device_put(a, d) for a, d in zip(parts, self.devices, strict=True)]
            return jax.make_array_from_single_device_arrays(shape, self.sharding(), placed)

        return jax.tree.map(join, *tables)

    def unstack(self, stacked: Tree, runs: int) -> Tree:
        """Fetch the arrays to NumPy, with one row per run and no padding."""
        return jax.tree.map(lambda a: a[self.rows(runs)], jax.device_get(stacked))

    def replicate(self, shared: Tree) -> Tree:
        return jax.device_put(shared, self.sharding(by_run=False))

    def shard(self, function: Callable[[Tree, Tree], Tree]) -> Callable[[Tree, Tree], Tree]:
        """Wrap `function(stacked, shared)` so that each device gets its own rows of `stacked`."""
        if len(self.devices) == 1:
            return function
        # Runs never communicate, so there is nothing for the check of replication to find.
        specs = _RUNS, PartitionSpec()
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=specs, out_specs=_RUNS, check_vma=False
        )

    def map(
        self,
        function: Callable[..., tuple[Tree, Tree]],
        tables: tuple[Tree, ...],
        shared: tuple[Tree, ...],
        states: Tree,
        live: Array,
        *args: Tree,
    ) -> tuple[Tree, Tree]:
        """Map `function(*tables, *shared, needed, state, *args) -> (state, output)` over the runs.

        `needed` says whether any run of the block is `live`. It is not vmapped, so that it can
        bound a loop. A `FrozenParams` within `args` is replicated, and the same for all runs.
        """
        leaves, structure = jax.tree.flatten(
            args, is_leaf=lambda node: isinstance(node, FrozenParams)
        )
        by_run = [None if isinstance(leaf, FrozenParams) else leaf for leaf in leaves]
        frozen = [leaf if isinstance(leaf, FrozenParams) else None for leaf in leaves]

        def one_device(local: Tree, replicated: Tree) -> tuple[Tree, Tree]:
            tables, stacked = local
            shared, frozen = replicated

            def one_run(needed: Array, state: Tree, *own: Tree) -> tuple[Tree, Tree]:
                leaves = [b if a is None else a for a, b in zip(own, frozen, strict=True)]
                rejoined = jax.tree.unflatten(structure, leaves)
                return function(*tables, *shared, needed, state, *rejoined)

            def one_block(states: Tree, item: tuple[Array, Array, Tree]) -> tuple[Tree, Tree]:
                i, live, args = item
                block = functools.partial(one_run, live.any())
                block = jax.vmap(block) if self.vectorised else block
                state, output = block(jax.tree.map(lambda a: _take(a, i), states), *args)
                return jax.tree.map(lambda a, new: _put(a, new, i), states, state), output

            shape = (self.blocks, self.block) if self.vectorised else (self.blocks,)
            states, live, args = jax.tree.map(lambda a: a.reshape(*shape, *a.shape[1:]), stacked)
            result = lax.scan(one_block, states, (jnp.arange(self.blocks), live, args))
            axes = len(shape)
            return jax.tree.map(lambda a: a.reshape(self.per_device, *a.shape[axes:]), result)

        return self.shard(tuned(one_device))((tables, (states, live, by_run)), (shared, frozen))


# A state has hundreds of leaves, and `a[i]` takes several times as long to trace and to lower.
def _take(a: Array, i: Array) -> Array:
    return lax.dynamic_index_in_dim(a, i, keepdims=False, allow_negative_indices=False)


def _put(a: Array, new: Array, i: Array) -> Array:
    return lax.dynamic_update_index_in_dim(a, new, i, 0, allow_negative_indices=False)
