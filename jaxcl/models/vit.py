"""The layers of a vision transformer (Dosovitskiy et al., 2021), which DINOv2 shares."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

_INIT = nnx.initializers.truncated_normal(0.02)


class Embedding(nnx.Module):
    """Images to tokens: the class token, and then the patches row by row."""

    def __init__(self, width: int, patch: int, grid: int, rngs: nnx.Rngs):
        self.projection = nnx.Linear(patch * patch * 3, width, kernel_init=_INIT, rngs=rngs)
        self.class_token = nnx.Param(jnp.zeros(width))
        self.positions = nnx.Param(_INIT(rngs.params(), (1 + grid * grid, width)))
        self.patch, self.grid = patch, grid

    def __call__(self, x: Array) -> Array:
        rows, grid, patch = x.shape[0], self.grid, self.patch
        x = jnp.broadcast_to(x, (*x.shape[:3], 3))  # It may be grey.
        patches = x.reshape(rows, grid, patch, grid, patch, 3).swapaxes(2, 3)
        tokens = self.projection(patches.reshape(rows, grid * grid, patch * patch * 3))
        first = jnp.broadcast_to(self.class_token[...], (rows, 1, tokens.shape[-1]))
        return jnp.concatenate([first, tokens], 1) + self.positions[...]


class Block(nnx.Module):
    """x ← x + s₁ · attention(norm(x)), and then x ← x + s₂ · mlp(norm(x))."""

    def __init__(self, width: int, heads: int, epsilon: float, layer_scale: bool, rngs: nnx.Rngs):
        dense = functools.partial(nnx.Linear, kernel_init=_INIT, rngs=rngs)
        self.norm1, self.norm2 = (layer_norm(width, epsilon, rngs) for _ in range(2))
        self.query, self.key, self.value, self.output = (dense(width, width) for _ in range(4))
        self.up, self.down = dense(width, 4 * width), dense(4 * width, width)
        self.scale1 = nnx.Param(jnp.ones(width)) if layer_scale else None
        self.scale2 = nnx.Param(jnp.ones(width)) if layer_scale else None
        self.heads = heads

    def __call__(self, x: Array, kept: int | None = None) -> Array:
        """With `kept`, only the first so many tokens come out, and the others cost less."""
        normed, x = self.norm1(x), x[:, :kept]
        query = self.query(normed[:, :kept])
        attended = _attention(query, self.key(normed), self.value(normed), self.heads)
        x = x + _scaled(self.output(attended), self.scale1)
        hidden = _gelu(self.up(self.norm2(x)))
        return x + _scaled(self.down(hidden), self.scale2)


def layer_norm(width: int, epsilon: float, rngs: nnx.Rngs) -> nnx.LayerNorm:
    # The fast variance loses digits in the few channels whose values are huge.
    return nnx.LayerNorm(width, epsilon=epsilon, use_fast_variance=False, rngs=rngs)


def _attention(query: Array, key: Array, value: Array, heads: int) -> Array:
    """Each is [rows, tokens, width]."""
    q, k, v = (
        a.reshape(*a.shape[:2], heads, a.shape[2] // heads).swapaxes(1, 2)
        for a in (query, key, value)
    )
    scores = jnp.einsum("nhqd,nhkd->nhqk", q * q.shape[-1] ** -0.5, k)
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    # Dividing after the product takes fewer divisions than a softmax does.
    mixed = (weights @ v) / weights.sum(-1, keepdims=True)
    return mixed.swapaxes(1, 2).reshape(query.shape)


def _gelu(x: Array) -> Array:
    """`jax.nn.gelu` takes the exact form from erfc, which costs several times as much."""
    return x * (0.5 + 0.5 * jax.lax.erf(x * 0.5**0.5))


def _scaled(x: Array, scale: nnx.Param[Array] | None) -> Array:
    return x if scale is None else x * scale[...]
