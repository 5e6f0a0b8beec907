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

# By default XLA hands convolutions, and the sums beside them, to a library that runs them on one
# core. Its matrix products are good.
_CPU_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}


def debugging() -> bool:
    """Tell whether jit is off, so that a debugger sees values in place of tracers."""
    return bool(jax.config.jax_disable_jit)  # type: ignore[attr-defined]


def tuned(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function of pytrees, giving each convolution the platform's fastest form.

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


class Program:
    """`jax.jit`, with the compiler's options that suit a network on the CPU.

    No other jitted function may call it, since options hold for a whole compilation.
    """

    def __init__(self, function: Callable[..., Any], **arguments: Any):
        self.__wrapped__ = function
        self._arguments = arguments

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._jitted(*args, **kwargs)

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        return self._jitted.lower(*args, **kwargs)

    @functools.cached_property
    def _jitted(self) -> Any:
        # Not on import: naming the backend starts it, which must wait for `jax.distributed`.
        options = _CPU_OPTIONS if jax.default_backend() == "cpu" else None
        return jax.jit(self.__wrapped__, compiler_options=options, **self._arguments)
