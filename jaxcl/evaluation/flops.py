"""Count the floating-point operations of a program's matrix products and convolutions."""

import math
from collections.abc import Callable, Iterable

from jax.extend import core

_CONVOLUTION = core.primitives.conv_general_dilated_p
_PRODUCT = core.primitives.dot_general_p


def count(program: core.Jaxpr, of_branches: Callable[[Iterable[float]], float]) -> float:
    """Count a multiply-add as two, and a loop of unknown length as one turn."""
    total = 0.0
    for equation in program.eqns:
        if equation.primitive in (_CONVOLUTION, _PRODUCT):
            total += 2 * _multiplications(equation)
        inner = [count(each, of_branches) for each in core.jaxprs_in_params(equation.params)]
        if equation.primitive is core.primitives.cond_p:
            total += of_branches(inner)
        else:
            total += sum(inner) * equation.params.get("length", 1)
    return total


def _multiplications(equation: core.JaxprEqn) -> float:
    lhs, rhs, result = (getattr(v.aval, "shape", ()) for v in (*equation.invars, *equation.outvars))
    numbers = equation.params["dimension_numbers"]
    if equation.primitive is _PRODUCT:
        (summed, _), _ = numbers
        return math.prod(result) * math.prod(lhs[axis] for axis in summed)
    taps = math.prod(rhs[axis] for axis in numbers.rhs_spec[1:])
    # The gradient of a stride spreads its input out with zeros, which need no product.
    return math.prod(result) * taps / math.prod(equation.params["lhs_dilation"])
