"""The hashes that notice an edit to the user's code.

Code is known by the jaxpr that it traces to. Where traces cannot be compared, its source decides:
the files that define it and the user's files that they import or, in a notebook, the functions and
values that it names.
"""

import ast
import contextlib
import dataclasses
import dis
import functools
import hashlib
import importlib.metadata
import inspect
import operator
import re
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxcl.config.fields import value_at
from jaxcl.config.schema import Config
from jaxcl.storage.description import code_paths
from jaxcl.utils import paths
from jaxcl.utils.pytree import named

_LIBRARIES = {"jaxcl", "jax", "jaxlib", "flax", "optax", "numpy", *sys.stdlib_module_names}
# Where methods, properties, `jit` and custom derivatives keep the functions that they stand for.
_WRAPPED = "__func__", "__self__", "fget", "__wrapped__", "fwd", "bwd", "jvp"


def own_code(config: Config) -> dict[str, Any]:
    """Find the methods and the fields that hold code of the user's, by path."""
    code = {path: value_at(config, path) for path in code_paths(config.methods)}
    return {path: value for path, value in code.items() if any(_users_code(value))}


def fingerprints(config: Config, traces: Mapping[str, dict[str, str]]) -> dict[str, Any]:
    """Return a description's hashes of code, given those of the `traces` by path and setting."""
    own = own_code(config)
    entries = {path: {"traces": traces.get(path, {}), "tracer": _hash_tracer()} for path in own}
    return {
        "source_fingerprints": {path: hash_source(code) for path, code in own.items()},
        "code_fingerprints": dict.fromkeys(code_paths(config.methods)) | entries,
    }


def hash_trace(traced: jax.stages.Traced) -> str:
    """Hash a function's operations, their wiring and its constants."""
    # The names of the results count too, since checkpoints and traces store by them.
    return _hash(_hash_jaxpr(traced.jaxpr), *named(traced.out_info))


def hash_source(subject: Any) -> str:
    """Hash the user's files behind a method or a callable, and the values that no file shows."""
    files: dict[Path, str] = {}
    values: list[str] = []
    seen: dict[int, Any] = {}  # Holding an object keeps its id from being used again.
    pending = list(_users_code(subject))
    while pending:
        value = pending.pop()
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            values.append(_hash_array(value))
        elif isinstance(value, str | bytes | int | float | None):
            values.append(repr(value))
        elif _is_library_code(value):
            values.append(value.__qualname__)
        elif id(value) in seen:
            values.append(f"as number {list(seen).index(id(value))}")
        else:
            seen[id(value)] = value
            pending += _contents(value, files)
    return _hash(*sorted(files.values()), *values)


def _users_code(settings: Any) -> Iterator[Any]:
    """Yield the user's classes and callables in a tree of settings."""
    if callable(settings):
        if not _is_library_code(settings):
            yield settings
    elif isinstance(settings, tuple | list):
        for item in settings:
            yield from _users_code(item)
    elif dataclasses.is_dataclass(settings):
        values = [getattr(settings, field.name) for field in dataclasses.fields(settings)]
        yield from _users_code([type(settings), *values])


def _is_library_code(code: Any) -> bool:
    """Tell whether a library has this very object, as opposed to one made by `linen.remat`, say."""
    try:
        found = operator.attrgetter(code.__qualname__)(sys.modules[code.__module__])
    except (AttributeError, KeyError, TypeError):
        return False
    return found is code and _in_library(code.__module__)


def _in_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def _contents(value: Any, files: dict[Path, str]) -> list[Any]:
    """List what a value holds. Code that has a file goes into `files` instead."""
    if isinstance(value, list | tuple):
        return [*value, len(value)]
    if isinstance(value, set | frozenset):
        return sorted(map(_repr, value))
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.iscode(value):
        return [value.co_code, value.co_names, value.co_consts]
    if inspect.ismodule(value):
        _add_files(vars(value), files)
        return []
    if inspect.isfunction(value):
        held = list(value.__defaults__ or ())
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # It was never assigned.
                held.append(cell.cell_contents)
        scope = value.__globals__
        if _in_library(scope.get("__name__", "")):  # Such as an optax schedule, with its numbers.
            return [value.__qualname__, held]
        if _add_files(scope, files):
            return held
        return [value.__code__, held, [scope.get(name) for name in _globals_in(value.__code__)]]
    kind = value if inspect.isclass(value) else type(value)
    scope = getattr(sys.modules.get(kind.__module__), "__dict__", {})
    if kind is value:
        bases = [base for base in kind.__bases__ if not _is_library_code(base)]
        members = [(n, each) for n, each in vars(kind).items() if callable(each) or "__" not in n]
        return bases if _add_files(scope, files) else bases + members
    if dataclasses.is_dataclass(value):
        return [kind, [getattr(value, field.name, None) for field in dataclasses.fields(value)]]
    state = _repr(value) if _is_installed(scope) else object.__getstate__(value)
    return [kind, state, *(getattr(value, name, None) for name in _WRAPPED)]


def _globals_in(code: types.CodeType) -> Iterator[str]:
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            yield step.argval
        elif inspect.iscode(step.argval):
            yield from _globals_in(step.argval)


def _add_files(scope: Mapping[str, Any], files: dict[Path, str]) -> bool:
    """Add a module's file and the user's files that it imports. Tell whether it has a file."""
    if _in_library(scope.get("__name__", "")):
        return True
    file = Path(scope.get("__file__") or "").absolute()
    pending = [file]
    while pending:
        each = pending.pop()
        if each in files or not each.is_file():
            continue
        files[each], imports = _parse(each.read_bytes())
        for level, name in () if _is_installed(scope) else imports:
            pending += _files_named(
                name, [each.parents[level - 1] if level else _import_root(scope)]
            )
            # Another folder may be a library's checkout, so imports are not followed from there.
            for other in _files_named(name, [] if level else _folders_on_the_path()):
                if other not in pending:
                    files[other] = _parse(other.read_bytes())[0]
    return file in files


def _files_named(module: str, folders: list[Path]) -> list[Path]:
    stems = [folder.joinpath(*module.split(".")) for folder in folders]
    candidates = [file for stem in stems for file in (Path(f"{stem}.py"), stem / "__init__.py")]
    return [file for file in candidates if file.is_file()]


def _folders_on_the_path() -> list[Path]:
    """List the folders that Python imports from, less those that an installer has filled."""
    return [Path(each).absolute() for each in sys.path if not any(Path(each).glob("*.dist-info"))]


def _is_installed(scope: Mapping[str, Any]) -> bool:
    """Tell whether a module is a library's, wherever its installer has put it."""
    if _in_library(scope.get("__name__", "")):
        return True
    return bool(scope.get("__file__")) and any(_import_root(scope).glob("*.dist-info"))


def _import_root(scope: Mapping[str, Any]) -> Path:
    package = scope.get("__package__")
    return Path(scope["__file__"]).absolute().parents[package.count(".") + 1 if package else 0]


@functools.lru_cache(256)
def _parse(source: bytes) -> tuple[str, list[tuple[int, str]]]:
    """Return a file less its comments and layout, and the level and name of what it may import."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # It is compiled, or in the middle of an edit.
        return hashlib.sha256(source).hexdigest(), []
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = ["", *(alias.name for alias in node.names)]
            imports += [(node.level, f"{node.module or ''}.{name}") for name in names]
    own = [(level, name) for level, name in imports if level or not _in_library(name)]
    return ast.unparse(tree), own


@functools.cache
def _hash_tracer() -> str:
    """Hash all that shapes a trace besides the user's code: any commit may be a release."""
    texts = [file.read_text("utf-8") for file in sorted(paths.PACKAGE.rglob("*.py"))]
    return _hash(*texts, *map(importlib.metadata.version, ("jax", "flax", "optax")))


@functools.lru_cache(64)  # A grid's settings share their programs, and a network's layers too.
def _hash_jaxpr(program: Any) -> str:
    numbers: dict[Any, int] = {}

    def operand(each: Any) -> str:
        if isinstance(each, core.Literal):
            return f"{each.aval} {_hash_array(each.val)}"
        return f"{each.aval} {numbers.setdefault(each, len(numbers))}"

    inner = getattr(program, "jaxpr", program)
    lines = [_hash_array(each) for each in getattr(program, "consts", ())]
    lines += map(operand, [*inner.constvars, *inner.invars])
    for equation in inner.eqns:
        if equation.primitive.name not in ("debug_callback", "debug_print"):
            lines += equation.primitive.name, *map(operand, [*equation.invars, *equation.outvars])
            for name, value in sorted(equation.params.items()):
                lines += name, *_parameter(name, value)
    return _hash(*lines, *map(operand, inner.outvars))


def _parameter(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        yield _hash_jaxpr(value)
    elif isinstance(value, tuple | list):
        yield from ("(", *(line for item in value for line in _parameter(name, item)), ")")
    elif name == "callback":  # It runs on the host, so only its source can tell.
        yield hash_source(value)
    elif name != "name" and not callable(value) and not hasattr(value, "call_wrapped"):
        # The functions that are left are rules for derivatives, which are traced where they apply.
        yield _repr(value)


def _hash_array(value: Any) -> str:
    dtype = value.dtype if isinstance(value, np.ndarray | np.generic | jax.Array) else ""
    if isinstance(value, jax.core.Tracer):
        return f"{dtype} traced"
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    value = np.asarray(value)
    content = repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
    return f"{dtype} {value.shape} {hashlib.sha256(content).hexdigest()}"


def _repr(value: Any) -> str:
    """Show a value without the addresses and module names that each process makes anew."""
    return re.sub(r"(?i)( at 0x|jaxcl_experiment_)[0-9a-f]+", "", repr(value))


def _hash(*texts: str) -> str:
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:16]
