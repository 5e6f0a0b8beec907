"""Refuse a part with a hook that could not be called, or that would never run."""

import dataclasses
import difflib
import inspect
import types
from typing import Any

from jaxcl.errors import InputError
from jaxcl.methods.base import Needs, Part
from jaxcl.methods.traits import HOOKS, has_hook

# Each hook's parameters, without `self`.
_WANTED = {hook: list(inspect.signature(getattr(Part(), hook)).parameters) for hook in HOOKS}
_CLOSE = 0.8  # By difflib's ratio, "losses" is this close to "loss", and "logits" less so to "log".


def check_hooks(part: Part) -> None:
    kind = type(part)
    fields = {field.name for field in dataclasses.fields(kind)}
    for hook in HOOKS:
        if has_hook(part, hook):
            _check_signature(part, hook)
        elif hook in fields:
            _check_field(part, hook)
        else:
            _check_bases(kind, hook)
    for name in sorted(set(dir(kind)) - set(dir(Part)) - fields - _names_used_by(kind)):
        if not name.startswith("_") and callable(getattr(kind, name)):
            _check_unused(part, name)
    if "needs" not in fields and not isinstance(getattr(part, "needs", Needs()), Needs):
        raise InputError(f"{kind.__name__}.needs must be a Needs(...). Rename anything else.")


def _check_signature(part: Part, hook: str) -> None:
    wanted = _WANTED[hook]
    names = _receivers(getattr(part, hook), wanted)
    # Parameters may have any names, but the hook's own in another order would get the wrong values.
    if names is None or any(wanted.index(n) != i for i, n in enumerate(names) if n in wanted):
        raise InputError(
            f"{type(part).__name__}.{hook} overrides a hook, and so must take the arguments of "
            f"{_written(hook)}, in that order. If it is not meant as that hook, rename it."
        )


def _check_field(part: Part, hook: str) -> None:
    kind = type(part)
    if callable(getattr(part, hook)) or _bases_with(kind, hook):
        raise InputError(
            f"{kind.__name__}.{hook} is a field, and stands in the place of a hook. Rename the "
            f"field. To have the hook, define {_written(hook)}."
        )


def _check_bases(kind: type, hook: str) -> None:
    """Refuse a mixin that comes after `Part`, whose empty hook Python finds first."""
    for base in _bases_with(kind, hook):
        raise InputError(
            f"{base.__name__}.{hook} would never run, since Part's comes before it. "
            f"List {base.__name__} first among the bases of {kind.__name__}."
        )


def _check_unused(part: Part, name: str) -> None:
    """Refuse a misspelt hook. What the class itself calls is a helper, and does not come here."""
    for hook in HOOKS:
        if not has_hook(part, hook) and _resembles(part, name, hook):
            raise InputError(
                f"{type(part).__name__}.{name} looks like a hook, but is none and would not run as "
                f"one. Did you mean {_written(hook)}? If it is a helper, call it _{name}."
            )


def _resembles(part: Part, name: str, hook: str) -> bool:
    """Tell whether a method takes the hook's arguments, under a close name or by their names."""
    wanted = _WANTED[hook]
    names = _receivers(getattr(part, name), wanted)
    is_close = difflib.SequenceMatcher(None, name.lower(), hook).ratio() >= _CLOSE
    return names is not None and (is_close or (len(wanted) > 1 and names == wanted))


def _names_used_by(kind: type) -> set[str]:
    """Return the attributes and globals that the class's methods read."""
    members = (member for base in kind.__mro__ for member in vars(base).values())
    functions = filter(inspect.isfunction, map(inspect.unwrap, members))
    return {name for function in functions for name in _names_in(function.__code__)}


def _names_in(code: types.CodeType) -> set[str]:
    nested = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*map(_names_in, nested))


def _receivers(function: Any, arguments: list[str]) -> list[str] | None:
    """Return the parameters that would get these arguments, or None if the call would fail."""
    try:
        return list(inspect.signature(function).bind(*arguments).arguments)
    except (TypeError, ValueError):
        return None


def _bases_with(kind: type, hook: str) -> list[type]:
    bases = [base for base in kind.__mro__ if base is not Part and hook in vars(base)]
    return [base for base in bases if callable(getattr(base, hook))]


def _written(hook: str) -> str:
    return f"{hook}(self, {', '.join(_WANTED[hook])})"
