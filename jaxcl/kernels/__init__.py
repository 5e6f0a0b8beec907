"""Convolutions that stay fast inside a compiled loop on the CPU.

XLA's CPU backend has a fast convolution for channels-last operands only. It transposes other
layouts to fit at the top level of a program, but not inside a loop, where they fall back to scalar
code that is some 30 times slower. The gradients of every convolution have such layouts.

`tuned` therefore rewrites a program after differentiation. That reaches any network, however it
was written. GPU and TPU keep their native convolution.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.extend import core

from jaxcl.kernels import sliding, weight_gradient

_CONVOLUTION = core.primitives.conv_general_dilated_p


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
    if any(each.aval.size == 0 for each in (*equation.invars, *equation.outvars)):  # type: ignore[attr-defined]
        return equation
    convolve = jax.jit(functools.partial(_per_platform, **equation.params))
    (call,) = jax.make_jaxpr(convolve)(*(operand.aval for operand in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _per_platform(lhs: Array, rhs: Array, **params: Any) -> Array:
    on_cpu = weight_gradient if weight_gradient.suits(lhs, rhs, **params) else sliding
    return lax.platform_dependent(
        lhs,
        rhs,
        cpu=functools.partial(on_cpu.convolve, **params),
        default=functools.partial(_CONVOLUTION.bind, **params),
    )
