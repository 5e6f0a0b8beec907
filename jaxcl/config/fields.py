"""A config as a tree with dotted paths: reading, overriding and checking its values."""

import dataclasses
import functools
import itertools
import re
import textwrap
import typing
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import optax
import pydantic

from jaxcl.config.schema import Config, method_named
from jaxcl.data.settings import Arrays
from jaxcl.errors import InputError, unknown
from jaxcl.methods.method import Method
from jaxcl.methods.recipes import BUILT_IN
from jaxcl.storage import description
from jaxcl.utils import bounds
from jaxcl.utils.pytree import Node

METHOD_SECTIONS = "model", "optimizer", "augmentation", "memory", "stream"  # A method may set them.

_hints: Any = functools.cache(functools.partial(typing.get_type_hints, include_extras=True))
_adapter = functools.cache(pydantic.TypeAdapter)


def override(config: Config, path: str, value: Any) -> Config:
    """Return `config` with one field changed. Text is converted to the field's type."""
    if path in ("recipes", "sweep"):
        return dataclasses.replace(config, **{path: value})
    if not path.startswith("recipes."):
        return _set(config, "", path.split("."), value)
    _, name, *keys = path.split(".")
    if keys:
        method = method_named(config.recipes, name)
        if keys[0] in METHOD_SECTIONS:
            field = ".".join(keys)
            value = value_at(_set(config, f"recipes.{name}.", keys, value), field)
            value = method.replace(overrides=dict(method.overrides) | {field: value})
        else:
            value = _set(method, f"recipes.{name}.", keys, value)
    return dataclasses.replace(config, recipes={**config.recipes, name: value})


def for_method(config: Config, name: str) -> Config:
    """Return `config` with one method's overrides applied, and any stand-in in its place."""
    method = method_named(config.recipes, name)
    head = _stand_in(config, method)
    if head:
        models = {path: value for path, value in method.overrides if path.startswith("model.")}
        method = BUILT_IN[head]()
        method = method.replace(overrides=models | dict(method.overrides))
        config = override(config, f"recipes.{name}", method)
    for path, value in method.overrides:
        config = override(config, path, value)
    return config


def lost_to_stand_in(config: Config, name: str, paths: Iterable[str]) -> Iterator[str]:
    """Yield a message for each of these fields that a method's stand-in would ignore."""
    for path in paths:
        if path.startswith(f"recipes.{name}.") and not path.startswith(f"recipes.{name}.model."):
            head = _stand_in(config, method_named(config.recipes, name))
            if head:
                yield (
                    f"On frozen features {name} is {head}, so {path} changes nothing. "
                    f"Run {head}, and use its settings."
                )


def _stand_in(config: Config, method: Method) -> str | None:
    """Name the streaming head that runs in a method's place on frozen features, if one does."""
    fields = {"on_frozen_features": method.on_frozen_features, "overrides": list(method.overrides)}
    return description.stand_in(fields, vars(config.model))


def value_at(config: Config, path: str) -> Any:
    node: Any = config
    keys = path.split(".")
    if keys[0] == "recipes":
        _, name, *keys = keys
        is_override = keys and keys[0] in METHOD_SECTIONS
        node = for_method(config, name) if is_override else method_named(config.recipes, name)
    for key in keys:
        node = _children(node)[key]
    return node


def is_traced(config: Config, path: str) -> bool:
    """Tell whether compiled programs take this field as an argument."""
    section, _, name = path.rpartition(".")
    owner: Any = section and value_at(config, section)
    fields = dataclasses.fields(owner) if isinstance(owner, Node) else ()  # type: ignore[arg-type]
    return any(field.name == name and not field.metadata.get("static") for field in fields)


def converted(node: Any, prefix: str = "") -> Any:
    """Return a config, a section or a method with each value in its field's type and bounds."""
    hints = _hints(type(node))
    changes = {
        key: _convert(prefix + key, hints.get(key, type(value)), value)
        for key, value in _children(node).items()
    }
    return _replaced(node, changes)


def as_dict(node: Any) -> Any:
    """Convert to plain values for JSON. Arrays of data and code are only named: they are hashed."""
    if isinstance(node, Mapping):
        return {key: as_dict(value) for key, value in node.items()}
    if isinstance(node, Arrays):
        return repr(node)
    if node is optax.contrib.muon:  # Its bare name stands for jaxcl's own.
        return "optax.contrib.muon"
    if callable(node):
        return getattr(node, "__qualname__", type(node).__name__)
    if isinstance(node, np.ndarray | np.generic | jax.Array):
        return node.tolist()
    if not _is_section(node):
        return list(map(as_dict, node)) if isinstance(node, tuple) else node
    plain = as_dict(_children(node))
    if isinstance(node, Config):
        plain |= {"recipes": as_dict(node.recipes), "sweep": as_dict(node.sweep)}
    if isinstance(node, Method):
        for key, piece in [("teacher", node.teacher), *((p.name, p) for p in node.parts)]:
            plain[key] = {"kind": type(piece).__name__, **plain[key]}
        if node.overrides:  # As pairs, so that an override to None differs from no override.
            plain["overrides"] = as_dict(node.overrides)
    return plain


def names(text: str) -> list[str]:
    """Split a list that is written with commas."""
    return [item.strip() for item in text.split(",") if item.strip()]


def _is_section(value: Any) -> bool:
    # A Linen module is a dataclass too, but counts as code.
    return dataclasses.is_dataclass(value) and not callable(value)


def _children(node: Any) -> dict[str, Any]:
    """Return a node's fields. A method's parts count as fields; recipes and sweep do not."""
    children = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    if isinstance(node, Config):
        del children["recipes"], children["sweep"]
    if isinstance(node, Method):
        del children["overrides"]
        children |= {part.name: part for part in children.pop("parts")}
    return children


def _replaced(node: Any, children: dict[str, Any]) -> Any:
    if isinstance(node, Method):
        children["parts"] = tuple(children.pop(part.name, part) for part in node.parts)
    return dataclasses.replace(node, **children)


def _paths(node: Any, prefix: str) -> Iterator[str]:
    for key, value in _children(node).items():
        if _is_section(value):
            yield from _paths(value, f"{prefix}{key}.")
        else:
            yield prefix + key


def _set(node: Any, prefix: str, keys: list[str], value: Any) -> Any:
    key, *rest = keys
    children = _children(node)
    if key not in children or (rest and not _is_section(children[key])):
        raise unknown("field", prefix + ".".join(keys), _paths(node, prefix))
    if rest:
        value = _set(children[key], f"{prefix}{key}.", rest, value)
    else:
        value = _convert(prefix + key, _hints(type(node)).get(key, type(children[key])), value)
    return _replaced(node, {key: value})


def _convert(path: str, annotation: Any, given: Any) -> Any:
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        if isinstance(given, annotation):
            return converted(given, f"{path}.")
        fields = ", ".join(f"{path}.{field.name}" for field in dataclasses.fields(annotation))
        remedy = f" Set one of its fields: {fields}." if fields else ""
        if isinstance(given, type):
            remedy += f" Write {given.__name__}()."
        if path == "optimizer":
            remedy += " An optax optimiser goes in optimizer.transform."
        raise InputError(f"{path} must be a {annotation.__name__}, not {given!r}.{remedy}")
    if path.endswith("optimizer.transform") and hasattr(given, "update"):
        raise InputError(
            f"{path} must be a function of the learning rate, such as optax.adam or "
            "lambda rate: optax.adamw(rate, weight_decay=0.01), so that sweeps can set the rate."
        )
    value = given.tolist() if isinstance(given, np.ndarray | np.generic) else given
    if isinstance(value, Iterator):  # It may have no end.
        value = list(itertools.islice(value, bounds.ITEMS + 1))
    if isinstance(given, range | Iterator) and value[bounds.ITEMS :]:
        raise InputError(f"{path} has over {bounds.ITEMS:,} items, which is the limit.")
    if isinstance(value, str) and typing.get_origin(annotation) is tuple:
        value = _seeds(value) if path == "seeds" else names(value)
    elif isinstance(value, str) and type(None) in typing.get_args(annotation):
        value = None if value.lower() in ("none", "null") else value
    if isinstance(value, bool) and bool not in (annotation, *typing.get_args(annotation)):
        raise InputError(f"{path} cannot be {value}: it is not a switch.")
    try:
        return _adapter(annotation).validate_python(value)
    except pydantic.PydanticSchemaGenerationError:
        return given  # A field of the user's own part, of a type that no flag could give.
    except pydantic.ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ")
        reason = reason.replace("Input should", "it should")
        shown = textwrap.shorten(repr(given), 200, placeholder=" ...")
        raise InputError(f"{path} cannot be {shown}: {reason}.") from None


def _seeds(text: str) -> list[int]:
    spans: list[range] = []
    for item in names(text):
        match = re.fullmatch(r"([0-9]{1,10})(?:-([0-9]{1,10}))?", item)
        span = match and range(int(match[1]), int(match[2] or match[1]) + 1)
        if not span:
            raise InputError(f"seeds cannot be {text!r}: write a range (0-5) or a list (0,3,7).")
        spans.append(span)
    if sum(map(len, spans)) > bounds.RUNS:
        raise InputError(f"seeds cannot be {text[:200]!r}: that is over {bounds.RUNS:,} runs.")
    return [seed for span in spans for seed in span]
