"""A hash of the user's own code behind a method or a network, to notice when it has been edited.

It follows the names that the code uses to other functions, classes and values of the user's.
Comments, docstrings and layout do not count. Nor does the code of jaxcl or of installed packages.
It misses some edits, and must stay as it is: up to format 5, directories have no other hash.
"""

import ast
import contextlib
import dataclasses
import dis
import enum
import functools
import hashlib
import importlib
import inspect
import linecache
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

_LIBRARIES = {"jaxcl", "jax", "jaxlib", "flax", "optax", "numpy", *sys.stdlib_module_names}
_PLAIN = bool | int | float | complex | str | bytes | range | enum.Enum | os.PathLike | None
_GENERATED = "__", "_abc_", "_pytree__", "_object__"  # By Python, or by Flax.
_WRAPPED = "__wrapped__", "__func__", "fget", "func", "fun", "fwd", "bwd", "jvp"
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda


def hash_code(subject: Any) -> str | None:
    """Of a method, or of what builds a network. None if it has no code of the user's."""
    roots, configured = roots_of(subject, is_known_by_name)
    if not roots:
        return None
    text = "\n".join(Walk(roots, configured).describe(roots))
    return hashlib.sha256(text.encode()).hexdigest()


def roots_of(subject: Any, is_librarys: Callable[[Any], bool]) -> tuple[list[Any], list[type]]:
    """The user's classes and callables in it, and the classes whose fields config.json has."""
    found = list(_code_in(subject))
    roots = [root for root, _ in found if not is_librarys(root)]
    return roots, [root for root, settings in found if settings]


def _code_in(value: Any) -> Iterator[tuple[Any, bool]]:
    """The classes and callables in a tree of settings, and whether config.json has their fields."""
    if isinstance(value, tuple | list):
        for item in value:
            yield from _code_in(item)
    elif callable(value):
        yield value, False
    elif dataclasses.is_dataclass(value):
        yield type(value), True
        yield from _code_in(tuple(getattr(value, f.name) for f in dataclasses.fields(value)))


def is_known_by_name(value: Any) -> bool:
    """A library's own, and not something made with one, as a schedule or a layer is."""
    name = getattr(value, "__qualname__", "<locals>")
    return _package(value) in _LIBRARIES and "<locals>" not in name


def _module(value: Any) -> str:
    if isinstance(value, functools.partial):
        return "__main__"  # Whatever it wraps, its arguments are the user's.
    if isinstance(value, types.ModuleType):
        return value.__name__
    # A wrapper copies `__module__` from what it wraps, but keeps its own globals.
    names = value.__globals__ if isinstance(value, types.FunctionType) else {}
    return names.get("__name__") or getattr(value, "__module__", None) or "builtins"


def _package(value: Any) -> str:
    return _module(value).partition(".")[0]


class Walk:
    def __init__(self, roots: list[Any], configured: list[type]):
        self._packages = set(map(_package, roots)) - _LIBRARIES  # The user's, even if installed.
        # Their fields are settings, which config.json has and can name.
        self._configured = {kind for root in configured for kind in root.__mro__}
        self._seen: dict[int, Any] = {}

    def describe(self, value: Any, names: tuple[str, ...] = ()) -> Iterator[str]:
        """`names` are the attributes that the code at hand may read from `value`."""
        if isinstance(value, _PLAIN):
            yield repr(value)
        elif isinstance(value, np.ndarray | np.generic | jax.Array):
            yield of_array(value)
        elif isinstance(value, types.ModuleType):
            # A module is looked at again for each user, which reads other names from it.
            for name in names if self._is_users(value) else ():
                if name in vars(value):
                    rest = tuple(other for other in names if other != name)
                    yield from self.describe(vars(value)[name], rest)
        elif id(value) not in self._seen:
            self._seen[id(value)] = value  # Keeping it alive keeps its id its own.
            if isinstance(value, types.FunctionType) and self._is_users(value):
                yield from self._function(value)
            else:
                for part in self._parts(value):
                    yield from self.describe(part)

    def _is_users(self, value: Any) -> bool:
        file = getattr(sys.modules.get(_module(value)), "__file__", None) or ""
        installed = "site-packages" in file or "dist-packages" in file
        package = _package(value)
        return package in self._packages or not (installed or package in _LIBRARIES)

    def _parts(self, value: Any) -> list[Any]:
        if isinstance(value, list | tuple):
            return list(value)
        if isinstance(value, set | frozenset):
            return sorted(value, key=repr)
        if isinstance(value, dict | types.MappingProxyType):
            return list(value.items())
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, type):
            written = [self._members(kind) for kind in value.__mro__ if self._is_users(kind)]
            return (
                [[kind.__name__ for kind in value.__mro__], *written]
                if written
                else [value.__name__]
            )
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, types.FunctionType):
            # A library's, with what it was made from: an optax schedule's numbers, or vmap's f.
            return [value.__qualname__, *(v for v in closure(value) if not isinstance(v, str))]
        is_record = isinstance(value, types.SimpleNamespace) or dataclasses.is_dataclass(value)
        if is_record or self._is_users(type(value)):
            slots = [
                name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())
            ]
            return [type(value), *(getattr(value, name, None) for name in ["__dict__", *slots])]
        return [getattr(value, name, None) for name in ("__qualname__", *_WRAPPED)]

    def _members(self, kind: type) -> Mapping[str, Any]:
        """Those that the user wrote."""
        unwrapped = {  # Linen wraps each method.
            name: inspect.unwrap(member) if _package(member) == "flax" else member
            for name, member in vars(kind).items()
        }
        members = {
            name: member
            for name, member in sorted(unwrapped.items())
            if not name.startswith(_GENERATED) or self._is_written(member)
        }
        for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
            members.pop(field.name, None)
            if kind not in self._configured:
                members[field.name] = field.default, field.default_factory
        return members

    def _is_written(self, member: Any) -> bool:
        written = isinstance(member, types.FunctionType) and self._is_users(member)
        return written and member.__code__.co_filename != "<string>"  # As dataclasses make them.

    def _function(self, function: types.FunctionType) -> Iterator[str]:
        code, scope = function.__code__, function.__globals__
        yield _source(code) or _bytecode(code)
        names = tuple(sorted({name for inner in nested(code) for name in inner.co_names}))
        used = [scope[name] for name in self._globals(code, names) if name in scope]
        defaults = function.__defaults__, function.__kwdefaults__
        for value in *defaults, *closure(function), *used, *_imports(function):
            yield from self.describe(value, names)

    def _globals(self, code: types.CodeType, names: tuple[str, ...]) -> list[str]:
        return list(names)


def of_array(value: Any) -> str:
    if isinstance(value, jax.core.Tracer):
        return "traced"
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    value = np.asarray(value)
    content = repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
    return f"{value.shape} {hashlib.sha256(content).hexdigest()}"


def closure(function: types.FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # Never assigned.
            values.append(cell.cell_contents)
    return values


def _imports(function: types.FunctionType) -> Iterator[types.ModuleType]:
    """What the function imports when it runs."""
    package = function.__globals__.get("__package__")
    for step in (step for code in nested(function.__code__) for step in dis.get_instructions(code)):
        if step.opname == "IMPORT_NAME":
            for name in [step.argval, f"{package}.{step.argval}".rstrip(".")][: 1 + bool(package)]:
                with contextlib.suppress(ImportError, ValueError):
                    yield importlib.import_module(name)


def _source(code: types.CodeType) -> str | None:
    """Unlike bytecode, this outlasts an upgrade of Python. None if it is not what is running."""
    linecache.checkcache(code.co_filename)
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
        if code not in nested(compile(tree, code.co_filename, "exec")):
            return None
    except SyntaxError:
        return None
    functions = [node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS)]
    for node in functions:
        if not isinstance(node, ast.Lambda) and ast.get_docstring(node) is not None:
            node.body = node.body[1:]
    on_line = [node for node in functions if _first_line(node) == code.co_firstlineno]
    return "\n".join(map(ast.unparse, [n for n in on_line if _holds(n, code)] or on_line))


def _holds(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda, code: types.CodeType) -> bool:
    """To tell apart the lambdas of one line."""
    start, end = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
    places = [(line, column) for line, _, column, _ in code.co_positions() if line and column]
    return any(start <= place < end for place in places)


def _first_line(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> int:
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])


def _bytecode(code: types.CodeType) -> str:
    return "\n".join(
        f"{step.opname} {'' if isinstance(step.argval, types.CodeType) else step.argrepr}"
        for inner in nested(code)
        for step in dis.get_instructions(inner)
    )


def nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested(constant)
