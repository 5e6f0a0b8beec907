"""Crops of random area and aspect, resized to the image's size."""

import math

import jax
import jax.numpy as jnp
from jax import Array

_WIDEST = 4 / 3  # Width over height. The narrowest is its inverse.
_TRIES = 10


def apply(key: Array, x: Array, least_area: float) -> Array:
    """Gives each image of `x[rows, height, width, channels]` a crop of its own."""
    rows, height, width, _ = x.shape
    return resize_boxes(x, *draw_boxes(key, rows, height, width, least_area))


def draw_boxes(
    key: Array, rows: int, height: int, width: int, least_area: float
) -> tuple[Array, Array]:
    """Top left corners and sizes, each `[rows, 2]`, distributed as torchvision's are.

    A try has a uniform share of the area and a log-uniform aspect. The first that fits is placed
    anywhere in the image. If none does, the box is the largest of an allowed aspect, centred.
    """
    # One draw for everything, since each takes long to compile.
    uniform = jax.random.uniform(key, (rows, _TRIES + 1, 2), jnp.float32)
    tries, place = uniform[:, :-1], uniform[:, -1]
    area = height * width * (least_area + (1 - least_area) * tries[..., 0])
    aspect = jnp.exp(math.log(_WIDEST) * (2 * tries[..., 1] - 1))
    sizes = jnp.round(jnp.sqrt(jnp.stack([area / aspect, area * aspect], -1))).astype(jnp.int32)

    whole = jnp.array([height, width], jnp.int32)
    fits = ((sizes > 0) & (sizes <= whole)).all(-1)
    is_first = fits & (fits.cumsum(1) == 1)
    found = fits.any(1, keepdims=True)
    largest = jnp.array([min(height, round(width * _WIDEST)), min(width, round(height * _WIDEST))])
    size = jnp.where(found, (sizes * is_first[..., None]).sum(1), largest)
    room = whole - size
    return jnp.where(found, (place * (room + 1)).astype(jnp.int32), room // 2), size


def resize_boxes(x: Array, corners: Array, sizes: Array) -> Array:
    """Stretches each image's box over the whole image, bilinearly. Keeps the dtype."""
    down = _interpolation(corners[:, 0], sizes[:, 0], x.shape[1])
    across = _interpolation(corners[:, 1], sizes[:, 1], x.shape[2])
    # An accelerator's default precision would be off by whole levels of a byte.
    with jax.default_matmul_precision("highest"):
        resized = jnp.einsum("rih,rhwc->riwc", down, x.astype(jnp.float32))
        resized = jnp.einsum("rjw,riwc->rijc", across, resized)
    if jnp.issubdtype(x.dtype, jnp.integer):
        resized = jnp.round(resized)
    return resized.astype(x.dtype)


def _interpolation(start: Array, size: Array, length: int) -> Array:
    """Along one axis, the weight of each old pixel in each new one: `[rows, new, old]`."""
    pixels, start, size = jnp.arange(length, dtype=jnp.float32), start[:, None], size[:, None]
    # The clip keeps out the pixels just beyond the box.
    source = start + jnp.clip((pixels + 0.5) * size / length - 0.5, 0, size - 1)
    return jnp.maximum(0, 1 - jnp.abs(source[..., None] - pixels))
