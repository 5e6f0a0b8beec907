"""Shifts by whole pixels, and mirror images. Stored runs resume on these very random numbers."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def shift(key: Array, x: Array, pad: int) -> Array:
    """Pads each image with `pad` zeros on each side, and crops it at a random corner."""
    padded = jnp.pad(x, ((0, 0), (pad, pad), (pad, pad), (0, 0)))
    corners = jax.random.randint(key, (len(x), 2), 0, 2 * pad + 1)
    return lax.platform_dependent(
        default=lambda: _crop(padded, corners, pad),
        tpu=lambda: _crop_by_selecting(padded, corners, pad),
    )


def flip(key: Array, x: Array) -> Array:
    """Mirrors each image left to right, half of the time."""
    return jnp.where(jax.random.bernoulli(key, shape=(len(x), 1, 1, 1)), x[:, :, ::-1], x)


def _crop(padded: Array, corners: Array, pad: int) -> Array:
    _, height, width, channels = padded.shape
    size = height - 2 * pad, width - 2 * pad, channels
    return jax.vmap(lambda a, at: lax.dynamic_slice(a, (at[0], at[1], 0), size))(padded, corners)


def _crop_by_selecting(padded: Array, corners: Array, pad: int) -> Array:
    """A TPU may run `_crop` as a loop over the rows. This shifts them all by powers of two."""
    for axis in 1, 2:
        for bit in range((2 * pad).bit_length()):
            due = (corners[:, axis - 1, None, None, None] >> bit) % 2 == 1
            padded = jnp.where(due, jnp.roll(padded, -(2**bit), axis), padded)
        padded = lax.slice_in_dim(padded, 0, -2 * pad, axis=axis)
    return padded
