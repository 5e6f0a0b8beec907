"""Hashes of the user's source, for where traces cannot be compared, as after an upgrade of JAX.

They err on the side of reporting an edit. They cannot see what the code reads only as it runs.
"""

import ast
import contextlib
import dis
import hashlib
import linecache
import operator
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcl.config import code_hash


class Hashes(NamedTuple):
    reached: str  # The functions, classes and values that the code names.
    files: str  # All of the files that those functions are in, less comments and layout.


def hash_source(subject: Any) -> Hashes:
    """Of a method, or of anything that can be called."""
    walk = _Walk(*code_hash.roots_of(subject, _is_librarys))
    reached = "\n".join(walk.describe(walk.roots))
    files = "\n".join(sorted(map(_without_comments, walk.files)))
    return Hashes(*(hashlib.sha256(text.encode()).hexdigest()[:16] for text in (reached, files)))


def has_users_code(subject: Any) -> bool:
    return bool(code_hash.roots_of(subject, _is_librarys)[0])


def _is_librarys(value: Any) -> bool:
    """What `linen.remat` makes of the user's class is named like Flax's own, but is not in Flax."""
    try:
        found = operator.attrgetter(value.__qualname__)(sys.modules[value.__module__])
    except (AttributeError, KeyError):
        return False
    return found is value and code_hash.is_known_by_name(value)


def of_array(value: Any) -> str:
    kind = value.dtype if isinstance(value, np.ndarray | np.generic | jax.Array) else ""
    return f"{kind} {code_hash.of_array(value)}"


class _Walk(code_hash.Walk):
    """It also sees nesting, repetition, types of arrays, and into the objects of libraries."""

    def __init__(self, roots: list[Any], configured: list[type]):
        super().__init__(roots, configured)
        self.roots, self.files = roots, set[str]()
        self._numbers: dict[int, int] = {}

    def describe(self, value: Any, names: tuple[str, ...] = ()) -> Iterator[str]:
        yield f"({type(value).__name__}"
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            yield of_array(value)
        elif type(value) is tuple:  # Whether equal tuples are one object is up to Python.
            yield from (line for item in value for line in self.describe(item, names))
        elif id(value) in self._seen:
            yield f"as number {self._numbers[id(value)]}"
        else:
            self._numbers[id(value)] = len(self._seen)
            yield from super().describe(value, names)
        yield ")"

    def _parts(self, value: Any) -> list[Any]:
        parts = super()._parts(value)
        if isinstance(value, types.FunctionType):
            return [*parts, *code_hash.closure(value)]
        if callable(value) or isinstance(value, list | dict | set | frozenset):
            return parts
        with contextlib.suppress(Exception):  # What would be pickled is its state, if it has any.
            _, *state = value.__reduce_ex__(4)
            parts += [list(each) if isinstance(each, Iterator) else each for each in state]
        return parts

    def _function(self, function: types.FunctionType) -> Iterator[str]:
        self.files.add(function.__code__.co_filename)
        return super()._function(function)

    def _globals(self, code: types.CodeType, names: tuple[str, ...]) -> list[str]:
        """An attribute may share its name with a global that has nothing to do with it."""
        steps = (step for inner in code_hash.nested(code) for step in dis.get_instructions(inner))
        return sorted({s.argval for s in steps if s.opname in ("LOAD_GLOBAL", "LOAD_NAME")})


def _without_comments(file: str) -> str:
    text = "".join(linecache.getlines(file))
    with contextlib.suppress(SyntaxError):  # Such as a notebook's cell.
        return ast.unparse(ast.parse(text))
    return text
