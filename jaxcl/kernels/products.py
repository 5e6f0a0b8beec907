"""Matrix products that a CPU can do faster than XLA does."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxcl.kernels import library

LEAST_INPUTS = 512  # A smaller dense layer is left to XLA.
LEAST_OUTPUTS = 128
_LEAST_TOKENS = 128
_PLAIN = ((1,), (0,)), ((), ())
_POINTWISE = [1, 0, 1] * 2 + library.Epilogue().settings  # Stride, padding and dilation.
_SAMPLE_ROWS = 16
_DENSEST = 0.3  # The share of the sample that may differ from its background.


def fast_form(avals: list[Any], dimension_numbers: Any, **_: Any) -> Callable[..., Array] | None:
    """Choose what replaces a `dot_general`, by the shapes and dtypes of its operands and result."""
    lhs, rhs, _result = avals
    (summed, _rhs_summed), (batch, _rhs_batch) = dimension_numbers
    if not batch and all(a.dtype == "bfloat16" and a.ndim >= 2 and a.size for a in avals):
        return _in_bfloat16
    if batch or rhs.ndim != 2 or any(a.dtype != "float32" for a in avals):
        return None
    if lhs.ndim == 3 and tuple(summed) == (2,):  # A transformer's layer, or its input's gradient.
        large = lhs.shape[0] * lhs.shape[1] >= _LEAST_TOKENS and min(rhs.shape) >= LEAST_OUTPUTS
        return _on_tokens if large and library.widest() else None
    if lhs.ndim == 2 and dimension_numbers == _PLAIN:  # A dense layer's forward pass.
        inputs, outputs = rhs.shape
        large = lhs.shape[0] >= 32 and inputs >= LEAST_INPUTS and outputs >= LEAST_OUTPUTS
        return _sparse_or_dense if large and library.widest() else None
    return None


def by_kernel(handler: str, x: Array, w: Array, settings: Sequence[int] = ()) -> Array:
    """Return x[rows, inputs] @ w[inputs, outputs] by a C++ handler, with the widest vectors."""
    lanes = library.widest()
    assert lanes is not None
    shape = len(x), 1, 1, w.shape[1]
    (product,) = library.call(handler, lanes, [x[:, None, None], w[None, None]], [shape], settings)
    return product.reshape(len(x), -1)


def _in_bfloat16(lhs: Array, rhs: Array, dimension_numbers: Any, **_: Any) -> Array:
    """Multiply into float32, since only then does XLA use a CPU's bfloat16 instructions."""
    (left, right), _batch = dimension_numbers
    a = jnp.moveaxis(lhs, left, range(lhs.ndim - len(left), lhs.ndim))
    b = jnp.moveaxis(rhs, right, range(len(right)))
    rows = a.shape[: a.ndim - len(left)]
    columns = b.shape[len(right) :]
    # It can run only a plain product so, and the barrier keeps transposes out of it.
    plain = a.reshape(math.prod(rows), -1), b.reshape(-1, math.prod(columns))
    wide = jnp.matmul(*lax.optimization_barrier(plain), preferred_element_type=jnp.float32)
    return wide.astype(lhs.dtype).reshape(*rows, *columns)


def _on_tokens(lhs: Array, rhs: Array, dimension_numbers: Any, **_: Any) -> Array:
    """Multiply [rows, tokens, inputs] as a convolution with one tap."""
    (summed,) = dimension_numbers[0][1]
    x = lhs.reshape(-1, lhs.shape[2])
    product = by_kernel("convolve", x, rhs.T if summed else rhs, _POINTWISE)
    return product.reshape(*lhs.shape[:2], -1)


def _sparse_or_dense(lhs: Array, rhs: Array, **params: Any) -> Array:
    """Multiply by `cpp/sparse.h` if most of each of the first rows is its least number."""
    sample = lhs[:_SAMPLE_ROWS]
    return lax.cond(
        (sample > sample.min(1, keepdims=True)).sum() < _DENSEST * sample.size,
        lambda: by_kernel("sparse_product", lhs, rhs),
        lambda: lax.dot_general_p.bind(lhs, rhs, **params),
    )
