"""Random changes to the images of a step. The memory, the probe and the test set keep theirs."""

import dataclasses
from typing import Annotated, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from pydantic import Field


@dataclasses.dataclass(frozen=True, kw_only=True)
class Augmentation:
    crop_padding: Annotated[int, Field(ge=0, le=4096)] = 0  # Zeros on each side, before a crop.
    flip: bool = False  # Left to right, half of the time.

    @classmethod
    def suiting(cls, shape: tuple[int, ...]) -> Self:
        """For images that nothing else is known of. A mirror could change their class."""
        return cls(crop_padding=min(shape[:2]) // 16)


def augment(how: Augmentation, key: Array, x: Array) -> Array:
    """`x[rows, height, width, channels]`, each row with its own shift and flip."""
    shift_key, flip_key = jax.random.split(key)
    if pad := how.crop_padding:
        padded = jnp.pad(x, ((0, 0), (pad, pad), (pad, pad), (0, 0)))
        corners = jax.random.randint(shift_key, (len(x), 2), 0, 2 * pad + 1)
        x = lax.platform_dependent(
            default=lambda: _crop(padded, corners, pad),
            tpu=lambda: _crop_by_selecting(padded, corners, pad),
        )
    if how.flip:
        x = jnp.where(jax.random.bernoulli(flip_key, shape=(len(x), 1, 1, 1)), x[:, :, ::-1], x)
    return x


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
