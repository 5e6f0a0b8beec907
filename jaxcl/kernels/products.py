"""Matrix products that a CPU can do faster than XLA does."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxcl.kernels import calls, library

LEAST_INPUTS, LEAST_OUTPUTS = 512, 128  # Of a dense layer whose inputs are worth a look.
_LEAST_TOKENS = 128
_PLAIN = ((1,), (0,)), ((), ())
_SAMPLE, _DENSEST = 16, 0.3  # Rows, and the share of their numbers that may stand out.


def is_narrow(avals: list[Any], dimension_numbers: Any, **_: Any) -> bool:
    """Whether it is of bfloat16 matrices with no batch axes, like a dense layer's products."""
    batch = dimension_numbers[1][0]
    return not batch and all(a.dtype == "bfloat16" and a.ndim >= 2 and a.size for a in avals)


def narrow(lhs: Array, rhs: Array, dimension_numbers: Any, **_: Any) -> Array:
    """XLA uses a CPU's bfloat16 instructions only where the result is float32."""
    (left, right), _batch = dimension_numbers
    a = jnp.moveaxis(lhs, left, range(lhs.ndim - len(left), lhs.ndim))
    b = jnp.moveaxis(rhs, right, range(len(right)))
    rows, columns = a.shape[: a.ndim - len(left)], b.shape[len(right) :]
    # It can run only a plain product so, and the barrier keeps transposes out of it.
    plain = a.reshape(math.prod(rows), -1), b.reshape(-1, math.prod(columns))
    wide = jnp.matmul(*lax.optimization_barrier(plain), preferred_element_type=jnp.float32)
    return wide.astype(lhs.dtype).reshape(*rows, *columns)


def is_on_tokens(avals: list[Any], dimension_numbers: Any, **_: Any) -> bool:
    """Whether it is a transformer's dense layer or its input's gradient, and has a kernel."""
    (lhs, rhs, result), ((left, _right), (batch, _batch)) = avals, dimension_numbers
    if batch or tuple(left) != (2,) or (lhs.ndim, rhs.ndim) != (3, 2):
        return False
    large = lhs.shape[0] * lhs.shape[1] >= _LEAST_TOKENS and min(rhs.shape) >= LEAST_OUTPUTS
    suits = large and result.shape[-1] % 16 == 0 and all(a.dtype == "float32" for a in avals)
    return suits and bool(library.widest())


def on_tokens(lhs: Array, rhs: Array, dimension_numbers: Any, **_: Any) -> Array:
    """By `cpp/dense.h`."""
    lanes, (summed,) = library.widest(), dimension_numbers[0][1]
    assert lanes is not None
    product = calls.dense_product(lanes, lhs.reshape(-1, lhs.shape[2]), rhs.T if summed else rhs)
    return product.reshape(*lhs.shape[:2], -1)


def may_be_sparse(avals: list[Any], dimension_numbers: Any, **_: Any) -> bool:
    """Whether it is the forward pass of a large dense layer, and the kernels are there."""
    if dimension_numbers != _PLAIN or any(a.dtype != "float32" or a.ndim != 2 for a in avals):
        return False
    (rows, inputs), (_inputs, outputs), _result = (a.shape for a in avals)
    large = rows >= 32 and inputs >= LEAST_INPUTS and outputs >= LEAST_OUTPUTS
    return large and bool(library.widest())


def sparse_or_dense(lhs: Array, rhs: Array, **params: Any) -> Array:
    """By the kernel if the first rows are mostly background, as in `cpp/sparse.h`."""
    sample, lanes = lhs[:_SAMPLE], library.widest()
    assert lanes is not None
    return lax.cond(
        (sample > sample.min(1, keepdims=True)).sum() < _DENSEST * sample.size,
        lambda: calls.sparse_product(lanes, lhs, rhs),
        lambda: lax.dot_general_p.bind(lhs, rhs, **params),
    )
