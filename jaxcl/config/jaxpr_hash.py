"""A hash of what a traced function computes: its operations, their wiring and its constants."""

import functools
import hashlib
import importlib.metadata
import re
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend import core

from jaxcl.config import source_hash
from jaxcl.utils import paths
from jaxcl.utils.pytree import named

_TRACERS = "jax", "flax", "optax"
_PRINTING = "debug_callback", "debug_print"


def hash_trace(traced: jax.stages.Traced) -> str:
    """The names of the results count too, since checkpoints and traces store by them."""
    return _hashed(_program(traced.jaxpr), *named(traced.out_info))


@functools.cache
def tracer() -> str:
    """Of all that shapes a trace besides the user's code. Any commit of jaxcl may be a release."""
    sources = [file.read_text("utf-8") for file in sorted(paths.PACKAGE.rglob("*.py"))]
    return _hashed(*sources, *map(importlib.metadata.version, _TRACERS))


def _hashed(*texts: str) -> str:
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:16]


@functools.lru_cache(64)  # A grid's settings share their programs, and a network's layers too.
def _program(program: Any) -> str:
    numbers: dict[Any, int] = {}

    def operand(each: Any) -> str:
        if isinstance(each, core.Literal):
            return f"{each.aval} {source_hash.of_array(each.val)}"
        return f"{each.aval} {numbers.setdefault(each, len(numbers))}"

    inner = getattr(program, "jaxpr", program)
    lines = [source_hash.of_array(each) for each in getattr(program, "consts", ())]
    lines += map(operand, [*inner.constvars, *inner.invars])
    for equation in (each for each in inner.eqns if each.primitive.name not in _PRINTING):
        lines += equation.primitive.name, *map(operand, [*equation.invars, *equation.outvars])
        for name, value in sorted(equation.params.items()):
            lines += name, *_parameter(name, value)
    return _hashed(*lines, *map(operand, inner.outvars))


def _parameter(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        yield _program(value)
    elif isinstance(value, tuple | list):
        yield from ("(", *(line for item in value for line in _parameter(name, item)), ")")
    elif name == "callback":  # It runs on the host, so only its source can tell.
        yield source_hash.hash_source(value).reached
    elif name != "name" and not callable(value) and not hasattr(value, "call_wrapped"):
        # The functions that are left are rules for derivatives, which are traced where they apply.
        yield re.sub(r" at 0x[0-9a-f]+", "", repr(value))
