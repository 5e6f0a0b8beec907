"""Replacing a program's slow operations, each by a call that has one form for each platform."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend import core

from jaxcl.kernels import convolution, fusion, products, sliding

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
    chains = fusion.Chains(program)
    replaced: dict[int, Any] = {}  # By number. None for an equation that a later one takes in.
    for number, equation in enumerate(program.eqns):
        if number in replaced:
            continue
        operands, params = equation.invars, equation.params
        avals: list[Any] = [each.aval for each in (*operands, *equation.outvars)]
        convolves = equation.primitive is _CONVOLUTION and all(aval.size for aval in avals)
        if convolves and (lanes := convolution.lanes_for(avals[0], avals[2], **params)):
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
        elif form := sliding.convolve if convolves else _product_form(equation, avals):
            static = equation.primitive, form
            replaced[number] = _call(_on_cpu, equation, operands, equation.outvars, *static)
        else:
            replaced[number] = equation.replace(params={k: rewrite(v) for k, v in params.items()})
    return [replaced[number] for number in sorted(replaced) if replaced[number] is not None]


def _product_form(equation: core.JaxprEqn, avals: list[Any]) -> Callable[..., Array] | None:
    if equation.primitive is not _PRODUCT:
        return None
    if products.is_narrow(avals, **equation.params):
        return products.narrow
    if products.is_on_tokens(avals, **equation.params):
        return products.on_tokens
    return products.sparse_or_dense if products.may_be_sparse(avals, **equation.params) else None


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


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _on_cpu(
    params: Params, primitive: core.Primitive, form: Callable[..., Array], lhs: Array, rhs: Array
) -> Array:
    return lax.platform_dependent(
        cpu=lambda: form(lhs, rhs, **dict(params)),
        default=lambda: primitive.bind(lhs, rhs, **dict(params)),
    )
