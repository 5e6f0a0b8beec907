"""A vision transformer as numbered layers that can be cut anywhere, and L2P's prompts."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxcl.core.state import unit
from jaxcl.models.layers import linear
from jaxcl.models.vit import Block, Embedding, layer_norm


@dataclasses.dataclass(frozen=True)
class Dimensions:
    """What a checkpoint says of its network. The field names are a stored format."""

    width: int
    depth: int
    heads: int
    patch: int
    epsilon: float
    layer_scale: bool


class Prompts(NamedTuple):
    pool: int
    length: int
    used: int
    start_small: bool


@dataclasses.dataclass(frozen=True)
class Transformer:
    """Builds layers `first` to `last`: 0 is the embedding, and the others are the blocks.

    The last block ends in the features, which are the class token after the final normalisation.
    """

    dimensions: Dimensions
    last: int
    first: int = 0
    head: bool = True
    prompts: Prompts | None = None

    def up_to(self, layer: int) -> Self:
        return dataclasses.replace(self, last=layer, head=False, prompts=None)

    def above(self, layer: int) -> Self:
        return dataclasses.replace(self, first=layer + 1)

    def features(self) -> Self:
        return self.up_to(self.last)

    def __call__(self, shape: tuple[int, ...], classes: int, rngs: nnx.Rngs) -> "Layers":
        return Layers(self, shape, classes, rngs)


class LastBlock(Block):
    def __init__(self, dimensions: Dimensions, rngs: nnx.Rngs):
        super().__init__(*_block_settings(dimensions), rngs)
        self.norm = layer_norm(dimensions.width, dimensions.epsilon, rngs)

    def __call__(self, x: Array, kept: int | None = None) -> Array:
        """The mean of the first `kept` tokens."""
        return self.norm(super().__call__(x, kept)).mean(1)


class PromptPool(nnx.Module):
    """Learning to prompt (Wang et al., 2022).

    Each image chooses for itself. A vote of the batch would tell the task from a test batch.
    """

    def __init__(self, prompts: Prompts, width: int, rngs: nnx.Rngs):
        low, high = (0.0, 0.01) if prompts.start_small else (-1.0, 1.0)

        def uniform(*shape: int) -> nnx.Param[Array]:
            return nnx.Param(jax.random.uniform(rngs.params(), shape, minval=low, maxval=high))

        self.keys = uniform(prompts.pool, width)
        self.tokens = uniform(prompts.pool, prompts.length, width)
        self.used = prompts.used

    def __call__(self, query: Array) -> tuple[Array, Array]:
        """The tokens of the prompts whose keys are nearest, and those keys' cosines."""
        cosines, chosen = jax.lax.top_k(unit(query) @ unit(self.keys[...]).T, self.used)
        return jax.lax.collapse(self.tokens[...][chosen], 1, 3), cosines


class Layers(nnx.Module):
    def __init__(self, part: Transformer, shape: tuple[int, ...], classes: int, rngs: nnx.Rngs):
        size, layers = part.dimensions, dict[str, nnx.Module]()
        self.embedding_is_here = part.first == 0
        if self.embedding_is_here:
            layers["00"] = Embedding(size.width, size.patch, shape[0] // size.patch, rngs)
        for number in range(max(1, part.first), part.last + 1):
            is_last = number == size.depth
            layers[f"{number:02}"] = (
                LastBlock(size, rngs) if is_last else Block(*_block_settings(size), rngs)
            )
        self.layers = nnx.Dict(layers)
        self.head = linear(size.width, classes, rngs) if part.head else None
        if self.head and part.prompts and part.prompts.start_small:
            nnx.update(self.head, jax.tree.map(jnp.zeros_like, nnx.state(self.head)))
        self.prompts = PromptPool(part.prompts, size.width, rngs) if part.prompts else None

    def __call__(self, x: Array) -> Any:
        x = self.layers["00"](x) if self.embedding_is_here else x
        features = self._blocks(x, 1)
        if self.head is None:
            return features
        if self.prompts is None:
            return self.head(features), features
        tokens, cosines = self.prompts(jax.lax.stop_gradient(features))
        features = self._blocks(jnp.concatenate([tokens, x], 1), tokens.shape[1])
        return self.head(features), features, {"key_cosines": cosines}

    def _blocks(self, x: Array, kept: int) -> Array:
        for block in (self.layers[number] for number in sorted(self.layers) if number != "00"):
            x = block(x, kept if isinstance(block, LastBlock) else None)
        return x


def _block_settings(size: Dimensions) -> tuple[int, int, float, bool]:
    return size.width, size.heads, size.epsilon, size.layer_scale
