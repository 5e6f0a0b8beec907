"""`jax.jit`, with the options that suit a network on the CPU."""

import functools
from collections.abc import Callable
from typing import Any

import jax

# By default XLA hands convolutions, and the sums beside them, to a library that runs them on one
# core. Its matrix products are good.
_ON_CPU = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}


class Program:
    """A jitted function that no other may call, since options hold for a whole compilation."""

    def __init__(self, function: Callable[..., Any], **arguments: Any):
        self.__wrapped__, self._arguments = function, arguments

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._jitted(*args, **kwargs)

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        return self._jitted.lower(*args, **kwargs)

    @functools.cached_property
    def _jitted(self) -> Any:
        # Not on import: naming the backend starts it, which must wait for `jax.distributed`.
        options = _ON_CPU if jax.default_backend() == "cpu" else None
        return jax.jit(self.__wrapped__, compiler_options=options, **self._arguments)
