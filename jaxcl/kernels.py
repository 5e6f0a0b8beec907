"""Convolutions that stay fast inside a compiled loop on the CPU.

XLA's CPU backend has a fast convolution for channels-last operands only. It transposes other
layouts to fit at the top level of a program, but not inside a loop, where they fall back to scalar
code that is some 30 times slower. The gradients of every convolution have such layouts.

`tuned` therefore rewrites a program after differentiation. That reaches any network, however it
was written. GPU and TPU keep their native convolution.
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
from jax.extend import core

_CONVOLUTION = core.primitives.conv_general_dilated_p
_PATCH_BYTES = 2**21  # Patches are built a block at a time, so that they stay in the cache.


def debugging() -> bool:
    """Whether jit is off, so that someone can see values where there would be tracers."""
    return bool(jax.config.jax_disable_jit)  # type: ignore[attr-defined]


def tuned(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` of pytrees of arrays, with each convolution in the platform's fastest form."""

    @functools.wraps(function)
    def wrapped(*args: Any) -> Any:
        if debugging():
            return function(*args)
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        outputs = core.jaxpr_as_fun(_rewrite(program))(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return wrapped


def _rewrite(node: Any) -> Any:
    """Replace the convolutions of a program and of the loops, branches and calls within it."""
    if isinstance(node, core.Jaxpr):
        return node.replace(eqns=[_rewrite_equation(equation) for equation in node.eqns])
    if isinstance(node, core.ClosedJaxpr):
        return node.replace(jaxpr=_rewrite(node.jaxpr))
    if type(node) is tuple:
        return tuple(map(_rewrite, node))
    return node


def _rewrite_equation(equation: core.JaxprEqn) -> core.JaxprEqn:
    if equation.primitive is not _CONVOLUTION:
        return equation.replace(params={k: _rewrite(v) for k, v in equation.params.items()})
    convolve = jax.jit(functools.partial(_per_platform, **equation.params))
    (call,) = jax.make_jaxpr(convolve)(*(operand.aval for operand in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _per_platform(lhs: Array, rhs: Array, **params: Any) -> Array:
    on_cpu = _patch_product if _is_weight_gradient(lhs, rhs, **params) else _channels_last
    return lax.platform_dependent(
        lhs,
        rhs,
        cpu=functools.partial(on_cpu, **params),
        default=functools.partial(_CONVOLUTION.bind, **params),
    )


def _channels_last(lhs: Array, rhs: Array, *, dimension_numbers: Any, **params: Any) -> Array:
    """The same convolution, as NHWC * HWIO -> NHWC."""
    (batch, feature, *space), (out, in_, *window), (out_batch, out_feature, *out_space) = (
        dimension_numbers
    )
    last = lhs.ndim - 1
    image = (0, last, *range(1, last))
    layout = lax.ConvDimensionNumbers(image, (last, last - 1, *range(last - 1)), image)
    operands = lhs.transpose(batch, *space, feature), rhs.transpose(*window, in_, out)
    # The barriers keep XLA from folding the transposes back into the convolution.
    result = _CONVOLUTION.bind(
        *lax.optimization_barrier(operands), dimension_numbers=layout, **params
    )
    order = np.argsort([out_batch, *out_space, out_feature])
    return lax.optimization_barrier(result).transpose(*order)


def _is_weight_gradient(lhs: Array, rhs: Array, **params: Any) -> bool:
    """Whether a window as large as an image slides over a few positions only."""
    result = jax.eval_shape(functools.partial(_CONVOLUTION.bind, **params), lhs, rhs)
    _, rhs_spec, out_spec = params["dimension_numbers"]
    window = math.prod(rhs.shape[axis] for axis in rhs_spec[2:])
    positions = math.prod(result.shape[axis] for axis in out_spec[2:])
    plain = params["feature_group_count"] == params["batch_group_count"] == 1
    return plain and result.dtype == lhs.dtype and 0 < positions <= 25 and window >= 64


def _patch_product(lhs: Array, rhs: Array, **params: Any) -> Array:
    """A weight gradient as patches^T @ cotangent, summed over blocks of examples."""
    (channel, example, *space), (out, rhs_example, *window), out_spec = params["dimension_numbers"]
    x, g = lhs.transpose(example, *space, channel), rhs.transpose(rhs_example, *window, out)
    strides, dilation = params["window_strides"], params["rhs_dilation"]
    padding = [(*p, d - 1) for p, d in zip(params["padding"], params["lhs_dilation"], strict=True)]
    reach = [(size - 1) * d + 1 for size, d in zip(g.shape[1:-1], dilation, strict=True)]

    wide = jnp.promote_types(x.dtype, jnp.float32)  # A sum over blocks would stall in bfloat16.

    def pad(x: Array) -> Array:
        return lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *padding, (0, 0, 0)])

    sizes = jax.eval_shape(pad, x).shape[1:-1]
    starts = [range(0, n - r + 1, s) for n, r, s in zip(sizes, reach, strides, strict=True)]
    views = [
        (slice(None), *(slice(i, i + r, d) for i, r, d in zip(start, reach, dilation, strict=True)))
        for start in itertools.product(*starts)
    ]

    def product(x: Array, g: Array) -> Array:
        x = pad(x)
        patches = jnp.concatenate([x[view] for view in views], axis=-1)
        patches, g = patches.reshape(-1, patches.shape[-1]), g.reshape(-1, g.shape[-1])
        return jnp.matmul(patches.T, g, precision=params["precision"], preferred_element_type=wide)

    example_bytes = math.prod(g.shape[1:-1]) * len(views) * x.shape[-1] * x.dtype.itemsize
    block = min(len(x), max(1, _PATCH_BYTES // example_bytes))
    blocks, rest = divmod(len(x), block)

    def add_block(i: Array, total: Array) -> Array:
        start = rest + i * block
        return total + product(*(lax.dynamic_slice_in_dim(a, start, block) for a in (x, g)))

    total = lax.fori_loop(0, blocks, add_block, product(x[:rest], g[:rest]))
    total = total.astype(x.dtype).reshape(*map(len, starts), x.shape[-1], g.shape[-1])
    return total.transpose(*np.argsort([*out_spec[2:], *out_spec[:2]]))
