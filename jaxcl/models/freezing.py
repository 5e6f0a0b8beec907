"""Parameters that stay frozen, and LoRA's low-rank changes to them (Hu et al., 2022)."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from jaxcl.errors import InputError
from jaxcl.models.layers import torch_uniform
from jaxcl.utils.pytree import Tree, layers_in, merged

LORA = "_lora"  # The entry of `Weights.params` that has the adapters, by their layers' names.


@dataclasses.dataclass(frozen=True)
class Freezing:
    """A name such as "layers.03" stands for all that lies below it."""

    frozen: tuple[str, ...] = ()
    lora_rank: int = 0
    fixed: tuple[str, ...] = ()  # Frozen layers with no adapter, whose statistics stay too.

    def trained_part(self, params: Tree, key: Array) -> Tree:
        """Return the parameters that are not frozen, with adapters that change nothing yet."""
        frozen, trained = partition(params, self.frozen) if self.frozen else ({}, params)
        if not self.lora_rank:
            return trained
        layers = dict(layers_in(partition(frozen, self.fixed)[1]))
        adapters = {}
        # In a transformer only these, as in the paper.
        attention = [name for name, _ in layers_in(frozen) if name.endswith(("query", "value"))]
        names = [name for name in layers if name in attention or not attention]
        if not names:
            raise InputError("With these layers frozen, none is left for lora. Freeze fewer.")
        for name, its_key in zip(names, jax.random.split(key, len(names)), strict=True):
            shape = layers[name]["kernel"].shape
            # Flax's attention has [inputs, heads, outputs of a head].
            split = 1 if attention and len(shape) == 3 else -1
            inputs = math.prod(shape[:split])
            outputs = math.prod(shape[split:])
            down = torch_uniform(its_key, (inputs, self.lora_rank))
            adapters[name] = {"down": down, "up": jnp.zeros((self.lora_rank, outputs))}
        return trained | {LORA: adapters}


def join_params(trained: Tree, frozen: Tree) -> Tree:
    """Join the module's parameters, with W + down · up for each kernel that has an adapter."""
    params = jax.tree.map(lambda leaf: leaf, merged(frozen, trained))  # Its dicts are now ours.
    adapters = params.pop(LORA, {})
    for name, layer in layers_in(params):
        if name in adapters:
            change = adapters[name]["down"] @ adapters[name]["up"]
            layer["kernel"] = layer["kernel"] + change.reshape(layer["kernel"].shape)
    return params


def lies_in(path: Sequence[Any], names: Sequence[str]) -> bool:
    """Tell whether a module's path is one of these dotted names, or lies below one."""
    return any(".".join(map(str, path[: n + 1])) in names for n in range(len(path)))


def partition(tree: Tree, names: Sequence[str]) -> tuple[Tree, Tree]:
    """Split nested dicts into what lies below these dotted names, and the rest."""
    leaves = flatten_dict(tree)
    named = {path: leaf for path, leaf in leaves.items() if lies_in(path, names)}
    rest = {path: leaf for path, leaf in leaves.items() if path not in named}
    return unflatten_dict(named), unflatten_dict(rest)
