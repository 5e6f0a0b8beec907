"""Replace a program's slow operations, each by a call that has one form for each platform."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.extend import core

from jaxcl.kernels import convolution, products, sliding

_CONVOLUTION = core.primitives.conv_general_dilated_p
_PRODUCT = core.primitives.dot_general_p

Params = tuple[tuple[str, Any], ...]  # An equation's, in a form that can be hashed.


def rewrite(node: Any) -> Any:
    """Rewrite a jaxpr, with the loops, branches and calls within it."""
    if isinstance(node, core.Jaxpr):
        return node.replace(eqns=_equations(node))
    if isinstance(node, core.ClosedJaxpr):
        return node.replace(jaxpr=rewrite(node.jaxpr))
    if type(node) is tuple:
        return tuple(map(rewrite, node))
    return node


def _equations(program: core.Jaxpr) -> list[core.JaxprEqn]:
    chains = convolution.Chains(program)
    replaced: dict[int, Any] = {}  # By number. None for an equation that a later one takes in.
    for number, equation in enumerate(program.eqns):
        if number in replaced:
            continue
        params = equation.params
        avals: list[Any] = [each.aval for each in (*equation.invars, *equation.outvars)]
        convolves = equation.primitive is _CONVOLUTION and all(aval.size for aval in avals)
        form = products.fast_form(avals, **params) if equation.primitive is _PRODUCT else None
        lanes = convolves and convolution.lanes_for(*avals, **params)
        if lanes:
            fuses = convolution.can_fuse(avals[2], **params)
            chain = chains.take(equation.outvars[0]) if fuses else []
            # The call takes the place of the last step, where all its operands are known.
            *earlier, last = [number, *(step.number for step in chain)]
            others = [step.operand for step in chain if step.operand is not None]
            results = program.eqns[last].outvars
            static = lanes, tuple(step.name for step in chain), results[0].aval
            replaced |= dict.fromkeys(earlier)
            replaced[last] = _call(_by_kernel, static, equation, others, results)
        elif convolves or form:
            how = equation.primitive, form or sliding.convolve
            replaced[number] = _call(_on_cpu, how, equation, [], equation.outvars)
        else:
            replaced[number] = equation.replace(params={k: rewrite(v) for k, v in params.items()})
    return [replaced[number] for number in sorted(replaced) if replaced[number] is not None]


def _call(
    function: Callable[..., Array], static: Any, equation: core.JaxprEqn, others: Any, results: Any
) -> Any:
    """Make an equation that calls `function` on the operands of `equation`, and on `others`.

    `function` is jitted, so equal layers are traced once.
    """
    operands = [*equation.invars, *others]
    bound = functools.partial(function, tuple(equation.params.items()), *static)
    (call,) = jax.make_jaxpr(bound)(*(operand.aval for operand in operands)).eqns
    return call.replace(invars=operands, outvars=list(results))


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
        return convolution.apply_steps(_CONVOLUTION.bind(lhs, rhs, **dict(params)), steps, others)

    def on_cpu() -> Array:
        epilogue = convolution.fold_steps(result.shape[-1], steps, others)
        y = convolution.convolve(lanes, lhs, rhs, epilogue, result.shape, **dict(params))
        return y.astype(result.dtype)

    return lax.platform_dependent(cpu=on_cpu, default=native)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _on_cpu(
    params: Params, primitive: core.Primitive, form: Callable[..., Array], lhs: Array, rhs: Array
) -> Array:
    return lax.platform_dependent(
        cpu=lambda: form(lhs, rhs, **dict(params)),
        default=lambda: primitive.bind(lhs, rhs, **dict(params)),
    )
