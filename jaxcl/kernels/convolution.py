"""Run `lax.conv_general_dilated`, in any layout, by the C++ kernels, and fuse what follows it.

A kernel can apply a scale and a shift by channel, which is all that normalisation does in
inference, then a shortcut, a ReLU and a cap. These are found in the jaxpr, so anyone's layers fuse.
"""

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from jaxcl.kernels import library
from jaxcl.kernels.library import Epilogue

_FLOATS = "bfloat16", "float16", "float32"  # The kernels compute all of them in float32.
_BINARY = {"mul": lax.mul, "add": lax.add, "sub": lax.sub, "shortcut": lax.add, "min": lax.min}
# A kernel has these once each, in this order, after any number of the others.
_STAGES = {"shortcut": 1, "relu": 2, "min": 3}


def lanes_for(lhs: Any, rhs: Any, result: Any, **params: Any) -> int | None:
    """Return the lanes of the kernel for these shapes and dtypes, or None if there is none."""
    if not (lhs.ndim == 4 and lhs.dtype in _FLOATS and result.dtype in _FLOATS):
        return None
    groups = params["feature_group_count"] * params["batch_group_count"]
    if groups > 1 and not _is_depthwise(groups, lhs, rhs, result, **params):
        return None
    if _is_window_gradient(**params):
        fits = max(*params["window_strides"], *params["lhs_dilation"]) == 1
    else:
        both = np.minimum(params["window_strides"], params["lhs_dilation"])
        fits = max(*params["rhs_dilation"], *both) == 1
    outputs = result.shape[params["dimension_numbers"].out_spec[1]]
    return library.lanes_for(max(outputs, library.NARROWEST)) if fits else None


def can_fuse(result: Any, **params: Any) -> bool:
    """Tell whether the result is NHWC as the kernel writes it, and so can take an epilogue."""
    channels_last = params["dimension_numbers"].out_spec == (0, 3, 1, 2)
    wide = result.shape[-1] >= library.NARROWEST
    return channels_last and wide and not _is_window_gradient(**params)


def convolve(
    lanes: int, lhs: Array, rhs: Array, epilogue: Epilogue, shape: tuple[int, ...], **params: Any
) -> Array:
    """Convolve by the kernel, and return float32 of `shape`."""
    (batch, feature, *space), (out, in_, *window), out_spec = params["dimension_numbers"]
    out_batch, out_feature, *out_space = out_spec
    outputs = rhs.shape[out]
    lhs = lhs.astype(jnp.float32)
    rhs = rhs.astype(jnp.float32)
    if _is_window_gradient(**params):
        handler = "window_gradient"
        lhs = lhs.transpose(feature, *space, batch)
        rhs = rhs.transpose(in_, *window, out)
        strides = params["rhs_dilation"]
        order = [*out_space, out_batch, out_feature]
    else:
        handler = "convolve"
        lhs = lhs.transpose(batch, *space, feature)
        rhs = rhs.transpose(*window, in_, out)
        strides = params["window_strides"]
        order = [out_batch, *out_space, out_feature]
    if outputs < lanes:
        rhs = jnp.pad(rhs, [(0, 0)] * 3 + [(0, lanes - outputs)])
    settings = []
    for axis in 0, 1:  # The padding after the image follows from the size of the result.
        settings += [strides[axis], params["padding"][axis][0], params["lhs_dilation"][axis]]
    if handler == "convolve":
        settings += epilogue.settings
    padded_shape = [*(shape[axis] for axis in order[:-1]), rhs.shape[-1]]
    (y,) = library.call(handler, lanes, [lhs, rhs, *epilogue.arrays], [padded_shape], settings)
    return y[..., :outputs].transpose(*np.argsort(order))


def _is_depthwise(groups: int, lhs: Any, rhs: Any, result: Any, **params: Any) -> bool:
    """Recognise a small window for each channel, or its gradient, which has groups of examples."""
    (batch, feature, *_), (outputs, _, *window), (_, _, *space) = params["dimension_numbers"]
    if _is_window_gradient(**params):
        channels = lhs.shape[batch], params["batch_group_count"]
        taps = math.prod(result.shape[axis] for axis in space)
    else:
        channels = lhs.shape[feature], params["feature_group_count"]
        taps = math.prod(rhs.shape[axis] for axis in window)
    return (
        {*channels, rhs.shape[outputs]} == {groups} and groups >= library.NARROWEST and taps <= 49
    )


def _is_window_gradient(dimension_numbers: Any, **_: Any) -> bool:
    """Recognise the window's gradient, in which JAX swaps the axes of examples and channels."""
    batch, feature, *_ = dimension_numbers.lhs_spec
    return bool(batch > feature)


class FusedStep(NamedTuple):
    number: int  # Of its equation.
    name: str  # One of `_BINARY`, "relu", or the dtype that it converts to.
    operand: Any  # The other one of a binary step, or None.


class Chains:
    """Follows values of a program through the equations that are their only users."""

    def __init__(self, program: core.Jaxpr):
        self._equations = program.eqns
        self._results = set(map(id, program.outvars))
        self._users = collections.defaultdict(list)
        for number, equation in enumerate(program.eqns):
            for operand in equation.invars:
                self._users[id(operand)].append(number)
        self._taken: set[int] = set()

    def take(self, value: Any) -> list[FusedStep]:
        """Claim the steps after `value`. A sum of two convolutions goes to the first that asks."""
        chain: list[FusedStep] = []
        # Conversions are left out. That only widens bfloat16's arithmetic, as XLA itself may.
        conversions = "float32", value.aval.dtype.name
        while id(value) not in self._results and len(self._users[id(value)]) == 1:
            (number,) = self._users[id(value)]
            name, operand = _step(self._equations[number], value)
            reached = max((_STAGES.get(step.name, 0) for step in chain), default=0)
            in_order = not reached or _STAGES.get(name or "", 0) > reached
            fits = name in conversions if name in _FLOATS else in_order
            if name is None or not fits or number in self._taken:
                break
            chain.append(FusedStep(number, name, operand))
            self._taken.add(number)
            (value,) = self._equations[number].outvars
        return chain


def apply_steps(value: Array, names: Sequence[str], operands: Sequence[Array]) -> Array:
    """Apply the steps as the program had them. `operands` are those of the binary ones."""
    others = iter(operands)
    for name in names:
        if name in _BINARY:
            value = _BINARY[name](value, next(others))
        else:
            value = jax.nn.relu(value) if name == "relu" else value.astype(name)
    return value


def fold_steps(channels: int, names: Sequence[str], operands: Sequence[Array]) -> Epilogue:
    """Fold the steps into one epilogue, in float32."""
    if not operands:
        return Epilogue(relu="relu" in names)
    scale = jnp.ones(channels, jnp.float32)
    bias = jnp.zeros(channels, jnp.float32)
    shortcut = cap = None
    for name, operand in zip((n for n in names if n in _BINARY), operands, strict=True):
        if name == "shortcut":
            shortcut = operand.astype(jnp.float32)
        elif name == "min":
            cap = jnp.broadcast_to(operand.astype(jnp.float32).ravel(), channels)
        else:
            by_channel = operand.astype(jnp.float32).ravel()
            scale = scale * by_channel if name == "mul" else scale
            bias = _BINARY[name](bias, by_channel)
    return Epilogue(scale, bias, shortcut, cap, "relu" in names)


def _step(equation: Any, value: Any) -> tuple[str | None, Any]:
    """Return the name and the other operand of a step that could be fused, or else no name."""
    name = equation.primitive.name
    result: Any = equation.outvars[0].aval if len(equation.outvars) == 1 else None
    if getattr(result, "shape", None) != value.aval.shape or result.dtype not in _FLOATS:
        return None, None
    if name == "convert_element_type":
        return result.dtype.name, None
    if _is_relu(equation):
        return "relu", None
    if name not in ("mul", "add", "add_any", "sub", "min") or result.dtype != value.aval.dtype:
        return None, None
    first, second = equation.invars
    other = second if first is value else first
    if name == "sub" and first is not value:
        return None, None
    if name.startswith("add") and other.aval.shape == value.aval.shape:
        return "shortcut", other
    by_channel = all(size == 1 for size in other.aval.shape[:-1])
    return (name if by_channel else None), other


def _is_relu(equation: Any) -> bool:
    """Recognise max(x, 0), perhaps within calls that hold nothing else, as in `jax.nn.relu`."""
    if equation.primitive.name == "max":
        zero = equation.invars[1]
        return isinstance(zero, core.Literal) and not np.ndim(zero.val) and bool(zero.val == 0)
    if equation.primitive.name not in ("jit", "custom_jvp_call") or len(equation.invars) != 1:
        return False
    (inner,) = core.jaxprs_in_params(equation.params)
    if len(inner.eqns) != 1 or not _is_relu(inner.eqns[0]):
        return False
    (only,) = inner.eqns
    return only.invars[0] is inner.invars[0] and only.outvars[0] is inner.outvars[0]
