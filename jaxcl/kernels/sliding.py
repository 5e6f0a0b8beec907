"""XLA's path: any convolution, in the form that its CPU backend runs best.

That backend is fast for channels-last operands only. It transposes other layouts to fit at the top
level of a program, but not inside a loop, where they fall back to scalar code that is some 30 times
slower. The gradients of every convolution have such layouts.

Its kernel vectorises over output channels, and multiplies the zeros of a dilated input too. A
tile of neighbouring positions, computed as the channels of one, mends both. A tile's kernel has
zeros, so an input that is not finite spoils the whole tile.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_LANES = 40  # With half as many channels or fewer, the kernel is far from its full speed.


def convolve(lhs: Array, rhs: Array, *, dimension_numbers: Any, **params: Any) -> Array:
    """Compute a convolution of any layout as NHWC * HWIO -> NHWC."""
    (batch, feature, *space), (out, in_, *window), out_spec = dimension_numbers
    out_batch, out_feature, *out_space = out_spec
    x = lhs.transpose(batch, *space, feature)
    kernel = rhs.transpose(*window, in_, out)
    size = jax.eval_shape(lambda: _native(x, kernel, **params)).shape[1:-1]
    tile = _tile(size, kernel.shape[-1], **params)
    result = _tiled(x, kernel, size, tile, **params) if tile else _native(x, kernel, **params)
    return result.transpose(*np.argsort([out_batch, *out_space, out_feature]))


def _native(x: Array, kernel: Array, **params: Any) -> Array:
    last = x.ndim - 1
    image = (0, last, *range(1, last))
    layout = lax.ConvDimensionNumbers(image, (last, last - 1, *range(last - 1)), image)
    if max(params["lhs_dilation"]) == 1:  # XLA's kernel misreads some negative paddings.
        cuts = [(min(before, 0), min(after, 0), 0) for before, after in params["padding"]]
        x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *cuts, (0, 0, 0)])
        params["padding"] = tuple((max(a, 0), max(b, 0)) for a, b in params["padding"])
    # The barriers keep XLA from folding the transposes back into the convolution.
    operands = lax.optimization_barrier((x, kernel))
    result = lax.conv_general_dilated_p.bind(*operands, dimension_numbers=layout, **params)
    return lax.optimization_barrier(result)


def _tile(size: tuple[int, ...], channels: int, **params: Any) -> tuple[int, int] | None:
    """Choose rows and columns of the result to compute as one position, where that pays."""
    plain = params["feature_group_count"] == params["batch_group_count"] == 1
    if len(size) != 2 or not plain or max(params["rhs_dilation"]) > 1 or min(size) < 8:
        return None
    rows, columns = params["lhs_dilation"]
    if math.gcd(rows * columns, math.prod(params["window_strides"])) > 1:
        return None  # Some positions may then meet no input at all.
    if rows * columns == 1:
        columns = math.gcd(size[1], 2 ** int(math.log2(max(1, _LANES // channels))), 4)
    fits = size[0] % rows == size[1] % columns == 0
    return (rows, columns) if fits and rows * columns > 1 else None


def _tiled(
    x: Array, kernel: Array, size: tuple[int, ...], tile: tuple[int, int], **params: Any
) -> Array:
    strides = []
    padding = []
    for axis in 0, 1:
        stride = params["window_strides"][axis]
        dilation = params["lhs_dilation"][axis]
        window = kernel.shape[2 * axis]
        before = params["padding"][axis][0]
        # Position i of a tile reads input u, counted from the tile's own, with taps[u, i].
        start = np.arange(tile[axis]) * stride - before
        inputs = np.arange(start[0] // dilation, (start[-1] + window - 1) // dilation + 1)
        taps = inputs[:, None] * dilation - start
        used = np.flatnonzero(((taps >= 0) & (taps < window)).any(1))
        inputs, taps = (a[used[0] : used[-1] + 1] for a in (inputs, taps))
        taps = np.where(taps < 0, window, taps)  # Beyond the window, where `take` gives zeros.
        kernel = jnp.take(kernel, taps, 2 * axis, mode="fill", fill_value=0)
        strides.append(tile[axis] * stride // dilation)
        last = (size[axis] // tile[axis] - 1) * strides[-1] + inputs[-1]
        padding.append((-int(inputs[0]), int(last) + 1 - x.shape[1 + axis]))
    kernel = kernel.transpose(0, 2, 4, 1, 3, 5)  # The window, the input, the tile, the output.
    tiled = {"window_strides": tuple(strides), "padding": tuple(padding), "lhs_dilation": (1, 1)}
    tiles = _native(x, kernel.reshape(*kernel.shape[:3], -1), **params | tiled)
    tiles = tiles.reshape(*tiles.shape[:3], *tile, -1).swapaxes(2, 3)
    return tiles.reshape(len(x), *size, -1)
