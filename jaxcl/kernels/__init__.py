"""Fast convolutions on the CPU.

`tuned` rewrites a program after differentiation, which reaches any network, however it was
written. A convolution then runs in the C++ kernels of `cpp/`, with the steps that follow it, or
where those do not apply, in the form that XLA runs best. GPU and TPU keep the native operation.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from jaxcl.kernels.rewriting import rewrite


def debugging() -> bool:
    """Whether jit is off, so that someone can see values where there would be tracers."""
    return bool(jax.config.jax_disable_jit)  # type: ignore[attr-defined]


def tuned(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` of pytrees of arrays, with each convolution in the platform's fastest form.

    The result cannot be differentiated: take gradients within `function`.
    """

    @functools.wraps(function)
    def wrapped(*args: Any) -> Any:
        if debugging():
            return function(*args)
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        outputs = core.jaxpr_as_fun(rewrite(program))(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return wrapped
