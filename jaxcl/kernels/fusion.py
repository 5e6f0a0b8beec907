"""Finding the steps after a convolution that its kernel can take on its way out.

Those are a scale and a shift by channel, which is all that normalisation does in inference, then a
shortcut, and then a ReLU. They are found in the program, so anyone's layers will do.
"""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from jaxcl.kernels.calls import Finish
from jaxcl.kernels.convolution import FLOATS

_BINARY = {"mul": lax.mul, "add": lax.add, "sub": lax.sub, "shortcut": lax.add}


class Step(NamedTuple):
    number: int  # Of its equation.
    name: str  # One of `_BINARY`, "relu", or the dtype that it converts to.
    operand: Any  # The other one of a binary step, or None.


class Chains:
    """Follows values of a program through the equations that are their only users."""

    def __init__(self, program: core.Jaxpr):
        self._equations, self._results = program.eqns, set(map(id, program.outvars))
        self._users = collections.defaultdict(list)
        for number, equation in enumerate(program.eqns):
            for operand in equation.invars:
                self._users[id(operand)].append(number)
        self._taken: set[int] = set()

    def take(self, value: Any) -> list[Step]:
        """The steps after `value`. A sum of two convolutions goes to the first that asks."""
        chain: list[Step] = []
        # Conversions are left out. That only widens bfloat16's arithmetic, as XLA itself may.
        conversions = "float32", value.aval.dtype.name
        while id(value) not in self._results and len(users := self._users[id(value)]) == 1:
            equation = self._equations[users[0]]
            name, operand = _step(equation, value)
            done = {step.name for step in chain}
            too_late = "relu" in done or ("shortcut" in done and name != "relu")
            fits = name in conversions if name in FLOATS else not too_late
            if name is None or not fits or users[0] in self._taken:
                break
            chain.append(Step(users[0], name, operand))
            self._taken.add(users[0])
            (value,) = equation.outvars
        return chain


def apply(value: Array, names: Sequence[str], operands: Sequence[Array]) -> Array:
    """The steps as the program had them. `operands` are those of the binary ones."""
    others = iter(operands)
    for name in names:
        if name in _BINARY:
            value = _BINARY[name](value, next(others))
        else:
            value = jax.nn.relu(value) if name == "relu" else value.astype(name)
    return value


def folded(channels: int, names: Sequence[str], operands: Sequence[Array]) -> Finish:
    """The same steps as one, in float32."""
    if not operands:
        return Finish(relu="relu" in names)
    scale, bias, shortcut = jnp.ones(channels, jnp.float32), jnp.zeros(channels, jnp.float32), None
    for name, operand in zip((n for n in names if n in _BINARY), operands, strict=True):
        if name == "shortcut":
            shortcut = operand.astype(jnp.float32)
        else:
            by_channel = operand.astype(jnp.float32).ravel()
            scale = scale * by_channel if name == "mul" else scale
            bias = _BINARY[name](bias, by_channel)
    return Finish(scale, bias, shortcut, "relu" in names)


def _step(equation: core.JaxprEqn, value: Any) -> tuple[str | None, Any]:
    name, results = equation.primitive.name, equation.outvars
    if len(results) != 1 or getattr(results[0].aval, "shape", None) != value.aval.shape:
        return None, None
    if (dtype := results[0].aval.dtype) not in FLOATS:  # type: ignore[attr-defined]
        return None, None
    if name == "convert_element_type":
        return dtype.name, None
    if _is_relu(equation):
        return "relu", None
    if name not in ("mul", "add", "add_any", "sub") or dtype != value.aval.dtype:
        return None, None
    first, second = equation.invars
    other: Any = second if first is value else first
    if name == "sub" and first is not value:
        return None, None
    if name.startswith("add") and other.aval.shape == value.aval.shape:
        return "shortcut", other
    by_channel = all(size == 1 for size in other.aval.shape[:-1])
    return (name if by_channel else None), other


def _is_relu(equation: core.JaxprEqn) -> bool:
    """max(x, 0), perhaps within calls that hold nothing else, as in `jax.nn.relu`."""
    if equation.primitive.name == "max":
        zero = equation.invars[1]
        return isinstance(zero, core.Literal) and not zero.aval.shape and bool(zero.val == 0)  # type: ignore[attr-defined]
    if equation.primitive.name not in ("jit", "custom_jvp_call") or len(equation.invars) != 1:
        return False
    (inner,) = core.jaxprs_in_params(equation.params)
    if len(inner.eqns) != 1 or not _is_relu(inner.eqns[0]):
        return False
    return (
        inner.eqns[0].invars[0] is inner.invars[0] and inner.eqns[0].outvars[0] is inner.outvars[0]
    )
