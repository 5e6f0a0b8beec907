"""`lax.conv_general_dilated`, in any layout, by the C++ kernels."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl.kernels import calls, library
from jaxcl.kernels.calls import Axis, Finish

FLOATS = "bfloat16", "float16", "float32"  # The kernels compute all of them in float32.


def lanes_for(lhs: Any, result: Any, **params: Any) -> int | None:
    """Of the kernel for arrays of these shapes and dtypes. None if there is no such kernel."""
    plain = params["feature_group_count"] == params["batch_group_count"] == 1
    if not (plain and lhs.ndim == 4 and lhs.dtype in FLOATS and result.dtype in FLOATS):
        return None
    if _is_window_gradient(**params):
        fits = max(*params["window_strides"], *params["lhs_dilation"]) == 1
    else:
        both = np.minimum(params["window_strides"], params["lhs_dilation"])
        fits = max(*params["rhs_dilation"], *both) == 1
    outputs = result.shape[params["dimension_numbers"].out_spec[1]]
    return library.lanes_for(max(outputs, library.NARROWEST)) if fits else None


def can_finish(result: Any, **params: Any) -> bool:
    """Whether the result is NHWC as the kernel writes it."""
    channels_last = params["dimension_numbers"].out_spec == (0, 3, 1, 2)
    wide = result.shape[-1] >= library.NARROWEST
    return channels_last and wide and not _is_window_gradient(**params)


def convolve(
    lanes: int, lhs: Array, rhs: Array, finish: Finish, shape: tuple[int, ...], **params: Any
) -> Array:
    """In float32. `shape` is that of the result."""
    (batch, feature, *space), (out, in_, *window), out_spec = params["dimension_numbers"]
    out_batch, out_feature, *out_space = out_spec
    size, outputs = [shape[axis] for axis in out_space], rhs.shape[out]

    def widened(a: Array) -> Array:
        return jnp.pad(a, [(0, 0)] * 3 + [(0, lanes - outputs)]) if outputs < lanes else a

    lhs, rhs = lhs.astype(jnp.float32), rhs.astype(jnp.float32)
    before = [padding for padding, _ in params["padding"]]
    if _is_window_gradient(**params):
        x, of_y = lhs.transpose(feature, *space, batch), rhs.transpose(in_, *window, out)
        axes = map(Axis, params["rhs_dilation"], before, (1, 1))
        y = calls.window_gradient(lanes, x, widened(of_y), size, *axes)
        order = [*out_space, out_batch, out_feature]
    else:
        x, w = lhs.transpose(batch, *space, feature), rhs.transpose(*window, in_, out)
        down, across = map(Axis, params["window_strides"], before, params["lhs_dilation"])
        y = calls.convolve(lanes, x, widened(w), size, down, across, finish)
        order = [out_batch, *out_space, out_feature]
    return y[..., :outputs].transpose(*np.argsort(order))


def _is_window_gradient(dimension_numbers: Any, **_: Any) -> bool:
    """JAX writes it as a convolution in which examples and channels have changed places."""
    batch, feature, *_ = dimension_numbers.lhs_spec
    return bool(batch > feature)
