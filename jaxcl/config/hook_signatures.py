"""Refuse a part with a hook that could not be called, or that would never run."""

import dataclasses
import difflib
import inspect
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
    for name in sorted(set(dir(kind)) - set(dir(Part)) - fields):
        if not name.startswith("_") and callable(getattr(kind, name)):
            _check_helper(part, name)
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


def _check_helper(part: Part, name: str) -> None:
    for hook in HOOKS:
        if not has_hook(part, hook) and _resembles(part, name, hook):
            raise InputError(
                f"{type(part).__name__}.{name} looks like a hook, but is none and would not run as "
                f"one. Did you mean {_written(hook)}? If it is a helper, call it _{name}."
            )


def _resembles(part: Part, name: str, hook: str) -> bool:
    """Tell whether a method takes the hook's arguments, and nearly has its name or its job."""
    wanted = _WANTED[hook]
    names = _receivers(getattr(part, name), wanted)
    if names is None:
        return False
    if difflib.SequenceMatcher(None, name.lower(), hook).ratio() >= _CLOSE:
        return True
    # A hook that the part has may well pass its arguments on to a helper.
    passed_on = any(has_hook(part, other) for other in HOOKS if _WANTED[other] == wanted)
    return len(wanted) > 1 and names == wanted and (hook in name.split("_") or not passed_on)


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
