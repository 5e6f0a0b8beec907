"""Shifts, mirror images and resized crops. Stored runs resume on these very random numbers."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

_WIDEST = 4 / 3  # Of a resized crop, width over height. The narrowest is its inverse.
_TRIES = 10


def shift(key: Array, x: Array, pad: int) -> Array:
    """Pad each image with `pad` zeros on each side, and crop it at a random corner."""
    padded = jnp.pad(x, ((0, 0), (pad, pad), (pad, pad), (0, 0)))
    corners = jax.random.randint(key, (len(x), 2), 0, 2 * pad + 1)
    return lax.platform_dependent(
        default=lambda: _crop(padded, corners, pad),
        tpu=lambda: _crop_by_selecting(padded, corners, pad),
    )


def flip(key: Array, x: Array) -> Array:
    """Mirror each image left to right, half of the time."""
    return jnp.where(jax.random.bernoulli(key, shape=(len(x), 1, 1, 1)), x[:, :, ::-1], x)


def _crop(padded: Array, corners: Array, pad: int) -> Array:
    _, height, width, channels = padded.shape
    size = height - 2 * pad, width - 2 * pad, channels
    return jax.vmap(lambda a, at: lax.dynamic_slice(a, (at[0], at[1], 0), size))(padded, corners)


def _crop_by_selecting(padded: Array, corners: Array, pad: int) -> Array:
    """Shift all rows by powers of two, since a TPU may run `_crop` as a loop over the rows."""
    for axis in 1, 2:
        for bit in range((2 * pad).bit_length()):
            due = (corners[:, axis - 1, None, None, None] >> bit) % 2 == 1
            padded = jnp.where(due, jnp.roll(padded, -(2**bit), axis), padded)
        padded = lax.slice_in_dim(padded, 0, -2 * pad, axis=axis)
    return padded


def resized_crop(key: Array, x: Array, least_area: float) -> Array:
    """Give each image of `x[rows, height, width, channels]` a crop of its own."""
    rows, height, width, _ = x.shape
    return resize_boxes(x, *draw_boxes(key, rows, height, width, least_area))


def draw_boxes(
    key: Array, rows: int, height: int, width: int, least_area: float
) -> tuple[Array, Array]:
    """Draw top left corners and sizes, each `[rows, 2]`, distributed as torchvision's are.

    A try has a uniform share of the area and a log-uniform aspect. The first that fits is placed
    anywhere in the image. If none does, the box is the largest of an allowed aspect, centred.
    """
    # One draw for everything, since each takes long to compile.
    uniform = jax.random.uniform(key, (rows, _TRIES + 1, 2), jnp.float32)
    tries = uniform[:, :-1]
    place = uniform[:, -1]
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
    """Stretch each image's box over the whole image, bilinearly. The dtype stays."""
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
    """Weigh each old pixel in each new one along one axis, as `[rows, new, old]`."""
    pixels = jnp.arange(length, dtype=jnp.float32)
    start = start[:, None]
    size = size[:, None]
    # The clip keeps out the pixels just beyond the box.
    source = start + jnp.clip((pixels + 0.5) * size / length - 0.5, 0, size - 1)
    return jnp.maximum(0, 1 - jnp.abs(source[..., None] - pixels))
