"""Colour jitter and grey, for images from 0 to 255 with one or three channels.

The arithmetic is on planes, `[rows, channels, height, width]`, which a CPU can vectorise.
"""

import jax
import jax.numpy as jnp
from jax import Array

_JITTER_CHANCE = 0.8
_LUMA = 0.299, 0.587, 0.114  # The weights of red, green and blue in ITU-R BT.601.


def jitter(key: Array, x: Array, strength: float) -> Array:
    """Change the colours of four images in five, each by factors of its own."""
    return adjust(x, *draw_jitter(key, len(x), strength))


def draw_jitter(key: Array, rows: int, strength: float) -> tuple[Array, Array]:
    """Draw `adjust`'s factors and turns. A row that is left alone has 1s and no turn."""
    uniform = jax.random.uniform(key, (rows, 5), jnp.float32)
    change = jnp.where(uniform[:, :1] < _JITTER_CHANCE, strength * (2 * uniform[:, 1:] - 1), 0)
    return 1 + change[:, :3], change[:, 3] / 4


def adjust(x: Array, factors: Array, turns: Array) -> Array:
    """Scale brightness, contrast and saturation by `factors[rows, 3]`, then turn the hue.

    `turns[rows]` are shares of the colour circle. The result is rounded once, at the end.
    """
    brightness, contrast, saturation = factors.T[..., None, None, None]
    planes = blend(0.0, to_planes(x), brightness)
    planes = blend(mean_luma(planes), planes, contrast)
    if x.shape[-1] == 3:
        planes = blend(luma(planes), planes, saturation)
        planes = _turn_hue(planes, turns[:, None, None, None])
    return to_bytes(planes)


def grayscale(key: Array, x: Array, chance: float) -> Array:
    """Put an image's luma into each of its channels, with this chance."""
    if x.shape[-1] == 1:
        return x
    chosen = jax.random.bernoulli(key, chance, (len(x), 1, 1, 1))
    # With `luma` in place of this sum, XLA repeats the jitter before it for each channel.
    grey = (x * jnp.array(_LUMA, jnp.float32)).sum(-1, keepdims=True)
    return jnp.where(chosen, jnp.round(grey).astype(x.dtype), x)


def to_planes(x: Array) -> Array:
    return jnp.moveaxis(x, -1, 1).astype(jnp.float32)


def to_bytes(planes: Array) -> Array:
    """Undo `to_planes`, to the nearest level."""
    return jnp.moveaxis(jnp.round(planes).astype(jnp.uint8), 1, -1)


def blend(base: Array | float, planes: Array, factor: Array) -> Array:
    """Move from `base`, at a factor of 0, to `planes` at 1 and beyond them above that."""
    return jnp.clip(base + factor * (planes - base), 0, 255)


def luma(planes: Array) -> Array:
    """Compute each pixel's grey, as one channel."""
    if planes.shape[1] == 1:
        return planes
    red, green, blue = jnp.split(planes, 3, axis=1)
    return _LUMA[0] * red + _LUMA[1] * green + _LUMA[2] * blue


def mean_luma(planes: Array) -> Array:
    return luma(planes).mean((2, 3), keepdims=True)


def _turn_hue(planes: Array, turns: Array) -> Array:
    """Turn the hue in HSV, so that a pixel's largest and smallest values stay as they are."""
    red, green, blue = jnp.split(planes, 3, axis=1)
    largest = jnp.maximum(jnp.maximum(red, green), blue)
    chroma = largest - jnp.minimum(jnp.minimum(red, green), blue)
    # In sixths of the circle, with red at 0, green at 2 and blue at 4.
    scaled_hue = jnp.where(
        largest == red,
        green - blue,
        jnp.where(largest == green, 2 * chroma + blue - red, 4 * chroma + red - green),
    )
    hue = scaled_hue / jnp.where(chroma > 0, chroma, 1) + 6 * turns
    # A channel is full within a sixth of its own hue, and least from two sixths away.
    offset = hue - jnp.array([0, 2, 4], jnp.float32)[:, None, None]
    distance = jnp.abs(offset - 6 * jnp.round(offset / 6))
    return largest - chroma * jnp.clip(distance - 1, 0, 1)
