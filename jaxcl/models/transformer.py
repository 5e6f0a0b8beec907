"""The vision transformer (Dosovitskiy et al., 2021), which DINOv2 shares, and L2P's prompts.

Its layers are numbered, so that it can be cut anywhere.
"""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxcl.core.state import unit
from jaxcl.models.layers import linear

_INIT = nnx.initializers.truncated_normal(0.02)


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

    def __call__(self, shape: tuple[int, ...], classes: int, rngs: nnx.Rngs) -> nnx.Module:
        return TransformerLayers(self, shape, classes, rngs)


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
        """Choose prompts for query[rows, width] by their keys. Return their tokens and cosines."""
        cosines, chosen = jax.lax.top_k(unit(query) @ unit(self.keys[...]).T, self.used)
        return jax.lax.collapse(self.tokens[...][chosen], 1, 3), cosines


class TransformerLayers(nnx.Module):
    def __init__(self, part: Transformer, shape: tuple[int, ...], classes: int, rngs: nnx.Rngs):
        size = part.dimensions
        layers: dict[str, nnx.Module] = {}
        for number in range(part.first, part.last + 1):
            if number == 0:
                layers["00"] = Embedding(size.width, size.patch, shape[0] // size.patch, rngs)
            else:
                layers[f"{number:02}"] = TransformerBlock(size, number == size.depth, rngs)
        self.layers = nnx.Dict(layers)
        self.head = linear(size.width, classes, rngs) if part.head else None
        if self.head and part.prompts and part.prompts.start_small:
            nnx.update(self.head, jax.tree.map(jnp.zeros_like, nnx.state(self.head)))
        self.prompts = PromptPool(part.prompts, size.width, rngs) if part.prompts else None

    def __call__(self, x: Array) -> Any:
        x = self.layers["00"](x) if "00" in list(self.layers) else x
        features = self._blocks(x, 1)
        if self.head is None:
            return features
        if self.prompts is None:
            return self.head(features), features
        tokens, cosines = self.prompts(jax.lax.stop_gradient(features))
        features = self._blocks(jnp.concatenate([tokens, x], 1), tokens.shape[1])
        return self.head(features), features, {"key_cosines": cosines}

    def _blocks(self, x: Array, pooled: int) -> Array:
        for number in sorted(set(self.layers) - {"00"}):
            x = self.layers[number](x, pooled)
        return x


class Embedding(nnx.Module):
    """Images to tokens: the class token, and then the patches row by row."""

    def __init__(self, width: int, patch: int, grid: int, rngs: nnx.Rngs):
        self.projection = nnx.Linear(patch * patch * 3, width, kernel_init=_INIT, rngs=rngs)
        self.class_token = nnx.Param(jnp.zeros(width))
        self.positions = nnx.Param(_INIT(rngs.params(), (1 + grid * grid, width)))
        self.patch = patch
        self.grid = grid

    def __call__(self, x: Array) -> Array:
        rows = x.shape[0]  # An export's is symbolic, which `len` refuses.
        x = jnp.broadcast_to(x, (*x.shape[:3], 3))  # It may be grey.
        patches = x.reshape(rows, self.grid, self.patch, self.grid, self.patch, 3).swapaxes(2, 3)
        tokens = self.projection(patches.reshape(rows, self.grid**2, self.patch**2 * 3))
        first = jnp.broadcast_to(self.class_token[...], (rows, 1, tokens.shape[-1]))
        return jnp.concatenate([first, tokens], 1) + self.positions[...]


class TransformerBlock(nnx.Module):
    """x ← x + s₁ · attention(norm(x)), and then x ← x + s₂ · mlp(norm(x))."""

    def __init__(self, size: Dimensions, is_last: bool, rngs: nnx.Rngs):
        width = size.width
        dense = functools.partial(nnx.Linear, kernel_init=_INIT, rngs=rngs)
        # The fast variance loses digits in the few channels whose values are huge.
        norm = functools.partial(nnx.LayerNorm, epsilon=size.epsilon, use_fast_variance=False)
        self.norm1, self.norm2 = (norm(width, rngs=rngs) for _ in range(2))
        self.query, self.key, self.value, self.output = (dense(width, width) for _ in range(4))
        self.up = dense(width, 4 * width)
        self.down = dense(4 * width, width)
        self.scale1 = nnx.Param(jnp.ones(width)) if size.layer_scale else None
        self.scale2 = nnx.Param(jnp.ones(width)) if size.layer_scale else None
        self.norm = norm(width, rngs=rngs) if is_last else None
        self.heads = size.heads

    def __call__(self, x: Array, pooled: int) -> Array:
        """Transform x[rows, tokens, width].

        The last block computes only the first `pooled` tokens, and gives their [rows, width] mean.
        """
        kept = None if self.norm is None else pooled
        normed = self.norm1(x)
        x = x[:, :kept]
        query = self.query(normed[:, :kept])
        attended = attention(query, self.key(normed), self.value(normed), self.heads)
        x = x + _scaled(self.output(attended), self.scale1)
        hidden = gelu(self.up(self.norm2(x)))
        x = x + _scaled(self.down(hidden), self.scale2)
        return x if self.norm is None else self.norm(x).mean(1)


def attention(
    query: Array, key: Array, value: Array, heads: int, bias: Array | None = None
) -> Array:
    """Attend with several heads. The arguments and the result are [rows, tokens, width]."""
    q, k, v = (
        a.reshape(*a.shape[:2], heads, a.shape[2] // heads).swapaxes(1, 2)
        for a in (query, key, value)
    )
    scores = jnp.einsum("nhqd,nhkd->nhqk", q * q.shape[-1] ** -0.5, k)
    scores = scores if bias is None else scores + bias
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    # Dividing after the product takes fewer divisions than a softmax does.
    mixed = (weights @ v) / weights.sum(-1, keepdims=True)
    return mixed.swapaxes(1, 2).reshape(query.shape)


def gelu(x: Array) -> Array:
    """Compute the exact GELU by erf. `jax.nn.gelu` uses erfc, which costs several times as much."""
    return x * (0.5 + 0.5 * jax.lax.erf(x * 0.5**0.5))


def _scaled(x: Array, scale: nnx.Param[Array] | None) -> Array:
    return x if scale is None else x * scale[...]
