"""Write docs/reference.md from the docstrings of the public names.

    python -m tools.reference

Signatures have names and simple defaults, but no annotations, which print differently from one
version of Python or JAX to the next.
"""

import dataclasses
import functools
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxcl.methods import Part

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
MODULES = "jaxcl", "jaxcl.config", "jaxcl.methods", "jaxcl.models"

_PREFACE = """\
# API reference

Generated from the docstrings by `python -m tools.reference`: edit those, not this page.
[Terms](concepts.md#terms) defines probe, memory, part and the like. Shapes are in brackets, with a
row for each example. `Optimizer`, methods, parts and most of what a hook is given are frozen
dataclasses, of which `replace(**changes)` gives a changed copy."""
_LISTS = "Args:", "Attributes:", "Raises:"
_PROPERTIES = property, functools.cached_property


def public_names(module: str) -> dict[str, Any]:
    package = importlib.import_module(module)
    return {name: getattr(package, name) for name in package.__all__}


def members(kind: type) -> dict[str, Any]:
    """Find the public methods and properties that this class itself defines."""
    return {
        name: member
        for name, member in vars(kind).items()
        if not name.startswith("_")
        and (isinstance(member, _PROPERTIES) or inspect.isfunction(inspect.unwrap(member)))
    }


def page() -> str:
    blocks = [_PREFACE]
    listed = set[str]()
    for module in MODULES:
        names = public_names(module)
        index = ", ".join(f"[`{name}`](#{name.lower()})" for name in names)
        blocks += [f"## `{module}`", textwrap.fill(index, 100)]
        for name, value in names.items():
            if name not in listed:  # Two modules may export it.
                blocks += _entry(name, value)
        listed |= set(names)
    return "\n\n".join(blocks) + "\n"


def _entry(name: str, value: Any) -> Iterator[str]:
    yield f"### `{name}`"
    if inspect.isfunction(value):
        yield _code(name + _signature(value))
    elif inspect.isclass(value) and not issubclass(value, Exception):
        constructor = value.__new__ if issubclass(value, tuple) else value.__init__
        yield _code(f"class {name}{_signature(constructor, skip=1)}")
    yield from _markdown(value.__doc__)
    if not inspect.isclass(value):
        return
    if issubclass(value, Part) and value is not Part:
        yield f"A [`Part`](#part), named `{value.name}` in a config."
    for key, member in members(value).items():
        skip = 0 if isinstance(member, staticmethod) else 1
        arguments = (
            "" if isinstance(member, _PROPERTIES) else _signature(inspect.unwrap(member), skip)
        )
        summary, *rest = _markdown(member.__doc__)
        yield f"**`{name}.{key}{arguments}`**: {summary}"
        yield from rest


def _signature(function: Any, skip: int = 0) -> str:
    parameters = [
        parameter.replace(annotation=parameter.empty, default=_default(parameter.default))
        for parameter in list(inspect.signature(function).parameters.values())[skip:]
        if not parameter.name.startswith("_")
    ]
    return str(inspect.Signature(parameters))


class _Verbatim(str):
    """Text that a signature shows without quotes."""

    __repr__ = str.__str__


def _default(value: Any) -> Any:
    if value is inspect.Parameter.empty or _is_simple(value):
        return value
    kind = type(value)
    if dataclasses.is_dataclass(kind) and value == kind():
        return _Verbatim(f"{kind.__name__}()")
    return _Verbatim("...")


def _is_simple(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_simple, value))
    return value is None or type(value) in (bool, int, float, str)


def _code(text: str) -> str:
    lines = textwrap.fill(text, 100, subsequent_indent="    ", break_on_hyphens=False)
    return f"```text\n{lines}\n```"


def _markdown(docstring: str) -> Iterator[str]:
    """Convert the paragraphs of a docstring in Google's style."""
    for paragraph in inspect.cleandoc(docstring).split("\n\n"):
        title, _, rest = paragraph.partition("\n")
        body = textwrap.dedent(rest)
        if title.startswith(" "):
            yield paragraph  # A formula or an example, which is a code block as it stands.
        elif title == "Example:":
            yield textwrap.indent(body, "    ")
        elif title in _LISTS:
            items = (item.split(": ", 1) for item in re.split(r"\n(?! )", body))
            yield title
            yield "\n".join(f"- `{key}`: {_escape(' '.join(text.split()))}" for key, text in items)
        elif re.fullmatch(r"\w+:", title):
            yield _escape(f"{title} {body}")
        else:
            yield _escape(paragraph)


def _escape(text: str) -> str:
    """Outside backticks, Markdown would take θ* for emphasis and <part> for HTML."""
    return re.sub(r"(`[^`]*`)|[*<]", lambda match: match[1] or "\\" + match[0], text)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8", newline="\n")
