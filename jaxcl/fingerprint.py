"""A hash of the user's own code behind a method or a network, to notice when it has been edited.

It follows the names that the code uses to other functions, classes and constants of the user's.
Comments, docstrings and layout do not count. Nor do jaxcl and the libraries beneath it.
"""

import ast
import dataclasses
import dis
import functools
import hashlib
import linecache
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

_LIBRARIES = {"jaxcl", "jax", "jaxlib", "flax", "optax", "chex", "numpy", *sys.stdlib_module_names}
_GENERATED = "__", "_abc_", "_pytree__", "_object__"  # By Python, or by Flax.
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda


def of(*objects: Any) -> str | None:
    """Of classes and functions. None if none of them is the user's."""
    own = [each for each in objects if _is_users(each) or isinstance(each, functools.partial)]
    text = "\n".join(_describe(own, {}))
    return hashlib.sha256(text.encode()).hexdigest() if own else None


def _is_users(value: Any) -> bool:
    module = value if isinstance(value, types.ModuleType) else None
    name = module.__name__ if module else getattr(value, "__module__", None) or "builtins"
    return name.partition(".")[0] not in _LIBRARIES


def _describe(value: Any, seen: dict[int, Any], names: tuple[str, ...] = ()) -> Iterator[str]:
    """`names` are the attributes that the code at hand may read from `value`."""
    if isinstance(value, bool | int | float | complex | str | bytes | range | None):
        yield repr(value)
    elif isinstance(value, np.ndarray | np.generic | jax.Array):
        yield hashlib.sha256(np.asarray(value).tobytes()).hexdigest()
    elif isinstance(value, set | frozenset):
        yield from sorted("\n".join(_describe(item, dict(seen))) for item in value)
    elif isinstance(value, types.ModuleType):
        # A module is looked at again for each user, which reads other names from it.
        for name in names if _is_users(value) else ():
            if name in vars(value):
                rest = tuple(other for other in names if other != name)
                yield from _describe(vars(value)[name], seen, rest)
    elif id(value) not in seen:
        seen[id(value)] = value  # Keeping it alive keeps its id its own.
        yield from _contents(value, seen)


def _contents(value: Any, seen: dict[int, Any]) -> Iterator[str]:
    if isinstance(value, types.FunctionType) and _is_users(value):
        yield from _function(value, seen)
        return
    parts: list[Any]
    if isinstance(value, list | tuple):
        parts = list(value)
    elif isinstance(value, Mapping):
        parts = list(value.items())
    elif isinstance(value, functools.partial):
        parts = [value.func, value.args, value.keywords]
    elif isinstance(value, type):
        own = [kind for kind in value.__mro__ if _is_users(kind)]
        parts = [[kind.__name__ for kind in value.__mro__], *map(_members, own)]
    elif _is_users(type(value)):
        parts = [type(value), getattr(value, "__dict__", None)]
    else:  # A library's function by its name, or its wrapper (as from jit) by what that wraps.
        keys = "__qualname__", "__wrapped__", "__func__", "fget", "func", "fun", "fwd", "bwd", "jvp"
        parts = [getattr(value, key, None) for key in keys]
    for part in parts:
        yield from _describe(part, seen)


def _members(kind: type) -> dict[str, Any]:
    """Those that the user wrote. A part's settings are in the config, and are compared there."""
    skipped = (
        {f.name for f in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    )
    calls = {"__call__", "__post_init__"} | (
        set() if dataclasses.is_dataclass(kind) else {"__init__"}
    )
    return {
        name: member
        for name, member in sorted(vars(kind).items())
        if name in calls or not (name in skipped or name.startswith(_GENERATED))
    }


def _function(function: types.FunctionType, seen: dict[int, Any]) -> Iterator[str]:
    code = function.__code__
    yield _source(code) or _bytecode(code)
    names = tuple(sorted({name for inner in _nested(code) for name in inner.co_names}))
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    closed = [cell.cell_contents for cell in function.__closure__ or ()]
    for value in function.__defaults__, function.__kwdefaults__, *closed, *used:
        yield from _describe(value, seen, names)


def _source(code: types.CodeType) -> str | None:
    """Unlike bytecode, this outlasts an upgrade of Python. None if it is not what is running."""
    linecache.checkcache(code.co_filename)
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
        if code not in _nested(compile(tree, code.co_filename, "exec")):
            return None
    except SyntaxError:
        return None
    functions = [node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS)]
    for node in functions:
        if not isinstance(node, ast.Lambda) and ast.get_docstring(node) is not None:
            node.body = node.body[1:]
    return "\n".join(ast.unparse(n) for n in functions if _first_line(n) == code.co_firstlineno)


def _first_line(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> int:
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])


def _bytecode(code: types.CodeType) -> str:
    return "\n".join(
        f"{step.opname} {'' if isinstance(step.argval, types.CodeType) else step.argrepr}"
        for inner in _nested(code)
        for step in dis.get_instructions(inner)
    )


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)
