"""The gradient of a convolution's weights, as matrix products summed over blocks of examples.

It pairs the input x with the cotangent g at each of the window's shifts. Copying out those shifts
costs more than multiplying them.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_PATCH_BYTES = 2**21  # Patches are built a block at a time, so that they stay in the cache.

Product = Callable[[Array, Array], Array]


def suits(lhs: Array, rhs: Array, **params: Any) -> bool:
    """Whether a window as large as an image slides over a few positions only."""
    result = jax.eval_shape(functools.partial(lax.conv_general_dilated_p.bind, **params), lhs, rhs)
    _, rhs_spec, out_spec = params["dimension_numbers"]
    window = math.prod(rhs.shape[axis] for axis in rhs_spec[2:])
    positions = math.prod(result.shape[axis] for axis in out_spec[2:])
    plain = params["feature_group_count"] == params["batch_group_count"] == 1
    floats = result.dtype == lhs.dtype and lhs.dtype in (
        "bfloat16",
        "float16",
        "float32",
        "float64",
    )
    return plain and floats and 0 < positions <= 25 and window >= 64


def convolve(lhs: Array, rhs: Array, **params: Any) -> Array:
    (channel, example, *space), (out, rhs_example, *window), out_spec = params["dimension_numbers"]
    x, g = lhs.transpose(example, *space, channel), rhs.transpose(rhs_example, *window, out)
    wide = jnp.promote_types(x.dtype, jnp.float32)  # A sum over blocks would stall in bfloat16.

    def product(a: Array, b: Array) -> Array:
        a, b = a.reshape(-1, a.shape[-1]), b.reshape(-1, b.shape[-1])
        return jnp.matmul(a.T, b, precision=params["precision"], preferred_element_type=wide)

    steps = *params["window_strides"], *params["lhs_dilation"], *params["rhs_dilation"]
    usual = tuple(map(tuple, params["padding"])) == ((1, 1), (1, 1)) and max(steps) == 1
    if usual and x.shape[:3] == g.shape[:3] and x.shape[2] % 2 == 0:
        total = _three_by_three(product, x, g)
    else:
        total = _from_patches(product, x, g, **params)
    return total.astype(x.dtype).transpose(*np.argsort([*out_spec[2:], *out_spec[:2]]))


def _from_patches(product: Product, x: Array, g: Array, **params: Any) -> Array:
    """[*window, inputs, outputs] With a copy of x for each shift."""
    strides, dilation = params["window_strides"], params["rhs_dilation"]
    padding = [(*p, d - 1) for p, d in zip(params["padding"], params["lhs_dilation"], strict=True)]
    reach = [(size - 1) * d + 1 for size, d in zip(g.shape[1:-1], dilation, strict=True)]

    def pad(x: Array) -> Array:
        return lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *padding, (0, 0, 0)])

    sizes = jax.eval_shape(pad, x).shape[1:-1]
    starts = [range(0, n - r + 1, s) for n, r, s in zip(sizes, reach, strides, strict=True)]
    views = [
        (slice(None), *(slice(i, i + r, d) for i, r, d in zip(start, reach, dilation, strict=True)))
        for start in itertools.product(*starts)
    ]

    def one_block(x: Array, g: Array) -> Array:
        x = pad(x)
        return product(jnp.concatenate([x[view] for view in views], axis=-1), g)

    total = _summed(one_block, x, g, len(views) * x.shape[-1])
    return total.reshape(*map(len, starts), x.shape[-1], g.shape[-1])


def _three_by_three(product: Product, x: Array, g: Array) -> Array:
    """The same from 5 copies for 9, each in runs twice as long: x shifts sideways, g up and down.

    A pair of g's columns meets the four of x that it reaches.
    """
    (_, height, width, inputs), outputs = x.shape, g.shape[-1]

    def one_block(x: Array, g: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, 0), (1, 1), (0, 0)]).reshape(len(x), height, -1, 2 * inputs)
        g = jnp.pad(g.reshape(len(g), height, width // 2, -1), [(0, 0), (1, 1), (0, 0), (0, 0)])
        shifts = [g[:, i : i + height] for i in (2, 1, 0)]
        return product(
            jnp.concatenate([x[:, :, :-1], x[:, :, 1:]], -1), jnp.concatenate(shifts, -1)
        )

    total = _summed(one_block, x, g, 4 * (inputs + outputs)).reshape(4, inputs, 3, 2, outputs)
    return (total[:3, :, :, 0] + total[1:, :, :, 1]).transpose(2, 0, 1, 3)


def _summed(one_block: Product, x: Array, g: Array, copied: int) -> Array:
    """`copied` is how many numbers `one_block` holds for each position of g."""
    example_bytes = math.prod(g.shape[1:-1]) * copied * x.dtype.itemsize
    most = min(len(x), max(1, _PATCH_BYTES // example_bytes))
    # With nothing left over, there is half as much to compile.
    block = next((n for n in range(most, most // 2, -1) if len(x) % n == 0), most)
    blocks, rest = divmod(len(x), block)

    def add_block(i: Array, total: Array) -> Array:
        start = rest + i * block
        return total + one_block(*(lax.dynamic_slice_in_dim(a, start, block) for a in (x, g)))

    shape = jax.eval_shape(one_block, x, g)
    first = one_block(x[:rest], g[:rest]) if rest else jnp.zeros(shape.shape, shape.dtype)
    return lax.fori_loop(0, blocks, add_block, first)
