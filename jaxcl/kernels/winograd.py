"""A 3 × 3 window with half the products: Winograd's F(4, 3) down the rows (Lavin and Gray, 2016).

Four rows of the result come from six convolutions of one row each, where the plain form has twelve.
Doing the same across the columns would save more products than XLA can turn into time.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# Evaluation at 0, ±1, ±2 and infinity, and interpolation back: Bᵀ, G and Aᵀ in the paper.
_INPUT = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_WINDOW = np.array([(6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24)]) / 24
_OUTPUT = (1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1)

_LEAST_CHANNELS = 80  # With fewer, the sums cost more than the products that they save.


def suits(x: Array, kernel: Array, **params: Any) -> bool:
    """For NHWC and HWIO."""
    steps = *params["window_strides"], *params["lhs_dilation"], *params["rhs_dilation"]
    plain = max(*steps, params["feature_group_count"], params["batch_group_count"]) == 1
    usual = kernel.shape[:-2] == (3, 3) and tuple(params["padding"][0]) == (1, 1)
    exact = x.dtype in ("float32", "float64")  # The sums would cost bfloat16 most of its digits.
    large = x.shape[1] >= 4 and min(kernel.shape[-2:]) >= _LEAST_CHANNELS
    kept = params["preferred_element_type"] is None or params["preferred_element_type"] == x.dtype
    return plain and usual and exact and large and kept


def convolve(one_row: Callable[..., Array], x: Array, kernel: Array, **params: Any) -> Array:
    """`one_row` is a convolution with the same arguments, which gets windows of 1 × 3."""
    (examples, height, width, _), tiles = x.shape, -(-x.shape[1] // 4)
    # Whole rows as the last axis keep the sums vectorised, however few the channels.
    rows = jnp.pad(x.reshape(examples, height, -1), [(0, 0), (1, 4 * tiles + 1 - height), (0, 0)])
    rows = lax.optimization_barrier(rows)
    inputs = _combined(_INPUT, [rows[:, i : i + 4 * tiles - 3 : 4] for i in range(6)])
    params |= {"padding": ((0, 0), params["padding"][1])}
    products = [
        one_row(part.reshape(examples, tiles, width, -1), window[None], **params)
        for part, window in zip(inputs, _combined(_WINDOW.tolist(), list(kernel)), strict=True)
    ]
    outputs = _combined(_OUTPUT, [each.reshape(examples, tiles, -1) for each in products])
    return jnp.stack(outputs, 2).reshape(examples, -1, *products[0].shape[2:])[:, :height]


def _combined(matrix: Sequence[Sequence[float]], arrays: Sequence[Array]) -> list[Array]:
    return [
        functools.reduce(jnp.add, (c * a for c, a in zip(row, arrays, strict=True) if c))
        for row in matrix
    ]
