"""Telling a part's hooks from the fields and helpers of its own that have a hook's name.

A field is never a hook. Nobody can be expected to avoid the names of the private hooks, so a
function is one of those only if it is written as one: `docs/development.md` has the rule.
"""

import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

PRIVATE = (
    *("doubts", "keep", "batches", "start_task", "renorm"),
    *("weigh", "served", "head", "consolidate", "admit"),
)
EXCLUSIVE = {  # What each decides, in which a second part could have no say.
    "choose": "choose what is replayed",
    "batches": "compose the batches",
    "renorm": "set the limits of renormalisation",
    "head": "fit the head",
    "admit": "decide what the memory keeps",
}


def has(kind: type, name: str) -> bool:
    """Whether this class of parts overrides the hook."""
    if name in getattr(kind, "__dataclass_fields__", ()) or len(_definers(kind, name)) < 2:
        return False
    member = _member(kind, name)
    return name not in PRIVATE or (inspect.isfunction(member) and _is_hook(kind, name, member))


def confusion(kind: type) -> str | None:
    """Why the class cannot be used, if one of its names could mean two things."""
    for name in PRIVATE:
        own, definers = f"{kind.__name__}.{name}", _definers(kind, name)
        if has(kind, name):
            continue
        for parent in (parent for parent in definers if has(parent, name)):
            return f"{own} hides a hook that {parent.__name__} needs. Give it another name."
        if len(definers) > 1 and _parameters(_member(kind, name)) == _usual(kind, name):
            return (
                f"{own} has the name and the parameters of a private hook, and the part also calls "
                "it. If it is a helper, rename it. If it is the hook, move its body to a helper."
            )
    return None


@functools.lru_cache(maxsize=1024)
def _is_hook(kind: type, name: str, function: Any) -> bool:
    usual, given = _usual(kind, name), _parameters(function)
    try:
        inspect.signature(function).bind("self", *usual)
    except TypeError:
        return False
    if any(has(parent, name) for parent in _definers(kind, name)[1:]):
        return True
    return not set(usual).isdisjoint(given) and name not in _names_used(kind, name)


def _definers(kind: type, name: str) -> list[type]:
    """The nearest first. The last is `Part`."""
    return [each for each in kind.__mro__ if name in vars(each)]


def _member(kind: type, name: str) -> Any:
    return vars(_definers(kind, name)[0])[name]


def _usual(kind: type, name: str) -> list[str]:
    return _parameters(vars(_definers(kind, name)[-1])[name])


def _parameters(member: Any) -> list[str]:
    return list(inspect.signature(member).parameters)[1:] if inspect.isfunction(member) else []


def _names_used(kind: type, besides: str) -> set[str]:
    """The attributes that the class's other methods read."""
    members = (m for each in kind.__mro__ for key, m in vars(each).items() if key != besides)
    functions = (inspect.unwrap(member) for member in members if callable(member))
    return {name for f in functions if inspect.isfunction(f) for name in _names_in(f.__code__)}


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
