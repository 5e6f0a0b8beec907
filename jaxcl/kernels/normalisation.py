"""Batch normalisation with its shortcut and ReLU, in plain JAX and by the C++ kernels.

An accelerator gets the kernels' formulas in JAX, which take fewer passes than the plain ones.
Both have a gradient of their own, which rules out forward-mode derivatives. So they serve only
within `first_order`, and a method's own passes over the network keep the plain formulas unless
it asks for these.
"""

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl.kernels import debugging, library
from jaxcl.kernels.library import Epilogue

# Unlike a ContextVar, these are part of what jit caches by.
_FIRST_ORDER = jax.make_user_context(False)
_PORTABLE = jax.make_user_context(False)


class Operands(NamedTuple):
    x: Array  # In float32, with channels last.
    mean: Array
    variance: Array
    scale: Array
    bias: Array
    shortcut: Array | None


def first_order() -> AbstractContextManager[Any]:
    """Promise that what is traced within is differentiated once, in reverse mode."""
    return _FIRST_ORDER(True)


def portable() -> AbstractContextManager[Any]:
    """Keep the kernels out of what is traced within, so that it is the same on every machine."""
    return _PORTABLE(True)


def is_portable() -> bool:
    return bool(_PORTABLE.value)


def count(x: Array, valid: Array) -> Array:
    """Count the values that a channel's moments are taken over, and return at least 1."""
    return _count(valid, math.prod(x.shape[1:-1]))


def moments(x: Array, valid: Array) -> list[Array]:
    """Return the [channels] mean and variance of x[rows, ..., channels] over valid[rows].

    Differentiate them only through `normalise`.
    """

    def average(values: Array) -> Array:
        by_row = values.sum(tuple(range(1, x.ndim - 1)))
        return jnp.where(valid[:, None], by_row, 0).sum(0) / count(x, valid)

    lanes = _lanes(x)
    if lanes is not None:
        return _moments(lanes, lax.stop_gradient(x), valid.astype(bool))
    mean = average(x)
    return [mean, average(jnp.square(x - mean))]


def normalise(operands: Operands, valid: Array | None, epsilon: float, relu: bool) -> Array:
    """Normalise x. With valid[rows], the mean and variance must be the `moments` of x."""
    lanes = None if valid is None else _lanes(operands.x)
    if valid is None or lanes is None:
        return _plain(epsilon, relu, operands)  # In inference, the convolution before takes it in.
    if operands.shortcut is not None:
        operands = operands._replace(shortcut=jnp.broadcast_to(operands.shortcut, operands.x.shape))
    return _fused(lanes, epsilon, relu, operands, valid.astype(bool))


def _lanes(x: Array) -> int | None:
    """Return the kernels' lanes, or 0 for their formulas in JAX, or None for the plain ones."""
    if not _FIRST_ORDER.value or _PORTABLE.value or debugging() or x.ndim != 4 or not x.size:
        return None
    return library.lanes_for(x.shape[-1]) if jax.default_backend() == "cpu" else 0


def _either(lanes: int, kernel: Callable[[], Any], in_jax: Callable[[], Any]) -> Any:
    return lax.platform_dependent(cpu=kernel, default=in_jax) if lanes else in_jax()


def _plain(epsilon: float, relu: bool, operands: Operands) -> Array:
    x, mean, variance, scale, bias, shortcut = operands
    y = (x - mean) * (scale * lax.rsqrt(variance + epsilon)) + bias
    y = y if shortcut is None else y + shortcut
    return jax.nn.relu(y) if relu else y


# These are jitted so that layers of one shape are traced once.
@functools.partial(jax.jit, static_argnums=1)
def _count(valid: Array, positions: int) -> Array:
    return jnp.maximum(valid.sum() * positions, 1)


@functools.partial(jax.jit, static_argnums=0)
def _moments(lanes: int, x: Array, valid: Array) -> list[Array]:
    def in_one_pass() -> list[Array]:
        # About one pixel, so that a large mean costs no digits. Padding comes last in a batch.
        origin = jnp.where(valid[0], x[0, x.shape[1] // 2, x.shape[2] // 2], 0)
        shifted = jnp.where(valid[:, None, None, None], x - origin, 0)
        shift, square = (a.sum((0, 1, 2)) / count(x, valid) for a in (shifted, shifted * shifted))
        return [origin + shift, jnp.maximum(square - shift * shift, 0)]

    shapes = [x.shape[-1:]] * 2
    return _either(lanes, lambda: library.call("moments", lanes, [x, valid], shapes), in_one_pass)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _forward(lanes: int, epsilon: float, relu: bool, operands: Operands) -> Array:
    def kernel() -> Array:
        x, mean, variance, scale, bias, shortcut = operands
        epilogue = Epilogue(scale * lax.rsqrt(variance + epsilon), bias, shortcut, relu=relu)
        arrays = [x, mean, *epilogue.arrays]
        return library.call("normalise", lanes, arrays, [x.shape], epilogue.settings)[0]

    return _either(lanes, kernel, lambda: _plain(epsilon, relu, operands))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _backward(lanes: int, epsilon: float, relu: bool, saved: Any, of_y: Array) -> Any:
    (x, mean, variance, scale, bias, _), valid, y = saved
    inverse = lax.rsqrt(variance + epsilon)

    def kernel() -> list[Array]:
        arrays = [x, valid, mean, inverse, scale, bias, of_y]
        shapes = [x.shape, x.shape[-1:], x.shape[-1:]]
        if y is not None:  # There was a shortcut, which has a gradient too.
            arrays.append(y)
            shapes.append(y.shape)
        return library.call("normalise_backward", lanes, arrays, shapes, [relu, y is not None])

    def plain() -> list[Array]:
        unit = (x - mean) * inverse
        g = of_y
        if relu:
            g *= (unit * scale + bias if y is None else y) > 0
        of_scale = (g * unit).sum((0, 1, 2))
        of_bias = g.sum((0, 1, 2))
        through_moments = valid[:, None, None, None] * (of_bias + unit * of_scale) / count(x, valid)
        of_x = scale * inverse * (g - through_moments)
        return [of_x, of_scale, of_bias] if y is None else [of_x, of_scale, of_bias, g]

    of_x, of_scale, of_bias, *rest = _either(lanes, kernel, plain)
    none = jnp.zeros_like(mean)  # The gradient of x has the moments' share.
    return Operands(of_x, none, none, of_scale, of_bias, rest[0] if rest else None), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _fused(lanes: int, epsilon: float, relu: bool, operands: Operands, valid: Array) -> Array:
    return _forward(lanes, epsilon, relu, operands)


def _saving(lanes: int, epsilon: float, relu: bool, operands: Operands, valid: Array) -> Any:
    y = _forward(lanes, epsilon, relu, operands)
    return y, (operands, valid, None if operands.shortcut is None else y)


_fused.defvjp(_saving, _backward)
