"""Replacing a program's slow operations, each by a call that has one form for each platform."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from jaxcl.kernels import convolution, fusion, sliding

_CONVOLUTION = core.primitives.conv_general_dilated_p
_PRODUCT = core.primitives.dot_general_p

Params = tuple[tuple[str, Any], ...]  # An equation's, in a form that can be hashed.


def rewrite(node: Any) -> Any:
    """A program, with the loops, branches and calls within it."""
    if isinstance(node, core.Jaxpr):
        return node.replace(eqns=_equations(node))
    if isinstance(node, core.ClosedJaxpr):
        return node.replace(jaxpr=rewrite(node.jaxpr))
    if type(node) is tuple:
        return tuple(map(rewrite, node))
    return node


def _equations(program: core.Jaxpr) -> list[core.JaxprEqn]:
    chains, replaced = fusion.Chains(program), {}
    for number, equation in enumerate(program.eqns):
        if number in replaced:
            continue
        operands, params = equation.invars, equation.params
        avals: list[Any] = [each.aval for each in (*operands, *equation.outvars)]
        if equation.primitive is _PRODUCT and _is_narrow_layer(avals, **params):
            replaced[number] = _call(_narrow_product, equation, operands, equation.outvars)
        elif equation.primitive is not _CONVOLUTION or any(aval.size == 0 for aval in avals):
            replaced[number] = equation.replace(params={k: rewrite(v) for k, v in params.items()})
        elif not (lanes := convolution.lanes_for(avals[0], avals[2], **params)):
            replaced[number] = _call(_by_xla, equation, operands, equation.outvars)
        else:
            fuses = convolution.can_finish(avals[2], **params)
            chain = chains.take(equation.outvars[0]) if fuses else []
            # It takes the place of the last step, where all its operands are known.
            *earlier, last = number, *(step.number for step in chain)
            operands = [*operands, *(step.operand for step in chain if step.operand is not None)]
            results, names = program.eqns[last].outvars, tuple(step.name for step in chain)
            replaced |= dict.fromkeys(earlier)
            replaced[last] = _call(
                _by_kernel, equation, operands, results, lanes, names, results[0].aval
            )
    return [replaced[number] for number in sorted(replaced) if replaced[number] is not None]


def _is_narrow_layer(avals: Sequence[Any], dimension_numbers: Any, **_: Any) -> bool:
    """A product of bfloat16 matrices with no batch axes, as a dense layer and its gradients are."""
    batch = dimension_numbers[1][0]
    return not batch and all(a.dtype == "bfloat16" and a.ndim >= 2 and a.size for a in avals)


def _call(
    function: Callable[..., Array],
    equation: core.JaxprEqn,
    operands: Sequence[Any],
    results: Sequence[Any],
    *static: Any,
) -> Any:
    """An equation that calls `function`. That is jitted, so equal layers are traced once."""
    bound = functools.partial(function, tuple(equation.params.items()), *static)
    (call,) = jax.make_jaxpr(bound)(*(operand.aval for operand in operands)).eqns
    return call.replace(invars=list(operands), outvars=list(results))


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _by_kernel(
    params: Params,
    lanes: int,
    steps: tuple[str, ...],
    result: Any,
    lhs: Array,
    rhs: Array,
    *others: Array,
) -> Array:
    def native() -> Array:
        return fusion.apply(_CONVOLUTION.bind(lhs, rhs, **dict(params)), steps, others)

    def on_cpu() -> Array:
        finish = fusion.folded(result.shape[-1], steps, others)
        return convolution.convolve(lanes, lhs, rhs, finish, result.shape, **dict(params)).astype(
            result.dtype
        )

    return lax.platform_dependent(cpu=on_cpu, default=native)


@functools.partial(jax.jit, static_argnums=0)
def _by_xla(params: Params, lhs: Array, rhs: Array) -> Array:
    return lax.platform_dependent(
        lhs,
        rhs,
        cpu=functools.partial(sliding.convolve, **dict(params)),
        default=functools.partial(_CONVOLUTION.bind, **dict(params)),
    )


@functools.partial(jax.jit, static_argnums=0)
def _narrow_product(params: Params, lhs: Array, rhs: Array) -> Array:
    """XLA uses a CPU's bfloat16 instructions only where the result is float32."""
    (left, right), _ = dict(params)["dimension_numbers"]

    def on_cpu() -> Array:
        a = jnp.moveaxis(lhs, left, range(lhs.ndim - len(left), lhs.ndim))
        b = jnp.moveaxis(rhs, right, range(len(right)))
        rows, columns = a.shape[: a.ndim - len(left)], b.shape[len(right) :]
        # It can run only a plain product so, and the barrier keeps transposes out of it.
        plain = a.reshape(math.prod(rows), -1), b.reshape(-1, math.prod(columns))
        wide = jnp.matmul(*lax.optimization_barrier(plain), preferred_element_type=jnp.float32)
        return wide.astype(lhs.dtype).reshape(*rows, *columns)

    native = functools.partial(_PRODUCT.bind, lhs, rhs, **dict(params))
    return lax.platform_dependent(cpu=on_cpu, default=native)
