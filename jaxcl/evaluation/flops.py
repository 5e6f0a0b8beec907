"""Count the floating-point operations of a program's matrix products and convolutions."""

import math
from collections.abc import Mapping

from jax.extend import core

_CONVOLUTION = core.primitives.conv_general_dilated_p
_PRODUCT = core.primitives.dot_general_p


def count(program: core.Jaxpr, taken: Mapping[str, bool]) -> float:
    """Count a multiply-add as two. `taken` says, by its named scope, whether a `cond` holds.

    The count is NaN if it depends on any other branch, or on a loop of unknown length.
    """
    total = 0.0
    for equation in program.eqns:
        if equation.primitive in (_CONVOLUTION, _PRODUCT):
            total += 2 * _multiplications(equation)
        inner = [count(each, taken) for each in core.jaxprs_in_params(equation.params)]
        scope = str(equation.source_info.name_stack)
        if equation.primitive is core.primitives.while_p:
            total += math.nan if any(inner) else 0
        elif equation.primitive is not core.primitives.cond_p:
            total += sum(inner) * equation.params.get("length", 1)
        elif scope in taken:
            total += inner[taken[scope]]
        else:
            total += inner[0] if len(set(inner)) == 1 else math.nan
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
