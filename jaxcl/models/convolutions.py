"""Convolutions of the backbones for which XLA's CPU backend has no fast form."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcl.kernels.normalisation import is_portable

_SMALL_MAP = 16  # Positions.


def convolve(
    x: Array, kernel: Array, strides: Sequence[int], padding: Any, **options: Any
) -> Array:
    """`lax.conv_general_dilated` for NHWC images and undilated filters, full or depthwise."""

    def native(x: Array, kernel: Array) -> Array:
        return lax.conv_general_dilated(x, kernel, strides, padding, **options)

    if is_portable():
        return native(x, kernel)
    depthwise, size = options["feature_group_count"] > 1, _size(x, kernel, strides, padding)
    if not depthwise and np.prod(size) > _SMALL_MAP and kernel.shape[:2] != (1, 1):
        return native(x, kernel)
    on_cpu = functools.partial(_shifts if depthwise else _taps, strides=strides, padding=padding)
    return lax.platform_dependent(x, kernel, cpu=on_cpu, default=native)


def _size(x: Array, kernel: Array, strides: Sequence[int], padding: Any) -> list[int]:
    sides = zip(x.shape[1:3], kernel.shape[:2], strides, padding, strict=True)
    return [(side + sum(pad) - window) // stride + 1 for side, window, stride, pad in sides]


def _shifts(x: Array, kernel: Array, strides: Sequence[int], padding: Any) -> Array:
    """A sum of shifted images, each scaled by channel."""
    padded, window = jnp.pad(x, [(0, 0), *padding, (0, 0)]), kernel.shape[:2]
    height, width = (n - k + 1 for n, k in zip(padded.shape[1:3], window, strict=True))
    terms = [
        lax.slice(
            padded, (0, i, j, 0), (x.shape[0], i + height, j + width, x.shape[3]), (1, *strides, 1)
        )
        * kernel[i, j, 0].astype(jnp.float32)
        for i, j in np.ndindex(window)
    ]
    return functools.reduce(jnp.add, terms).astype(x.dtype)


def _taps(x: Array, kernel: Array, strides: Sequence[int], padding: Any) -> Array:
    """A matrix product for each tap, leaving out the padding: 32 of 81 products on a 3 × 3 map."""
    size, terms = np.array(_size(x, kernel, strides, padding)), []
    for tap in np.ndindex(kernel.shape[:2]):
        offset = np.array(tap) - [before for before, _ in padding]
        # Output o reads input o × stride + offset.
        first = np.maximum(-(offset // strides), 0)
        last = np.minimum((np.array(x.shape[1:3]) - 1 - offset) // strides, size - 1)
        if (first > last).any():
            continue
        start, stop = first * strides + offset, last * strides + offset + 1
        seen = lax.slice(x, (0, *start, 0), (x.shape[0], *stop, x.shape[3]), (1, *strides, 1))
        rows = seen.reshape(-1, x.shape[3])
        product = jnp.matmul(rows, kernel[tap], preferred_element_type=jnp.float32)
        margins = zip(first, size - 1 - last, strict=True)
        terms.append(jnp.pad(product.reshape(*seen.shape[:3], -1), [(0, 0), *margins, (0, 0)]))
    return functools.reduce(jnp.add, terms).astype(x.dtype)
