"""A config from the plain values that were stored, and from the user's code, which is never."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxcl.config import code_hash, jaxpr_hash, source_hash
from jaxcl.config.checks import validate
from jaxcl.config.fields import as_dict, override, value_at
from jaxcl.config.schema import Config, method_named
from jaxcl.errors import InputError
from jaxcl.methods.base import Part
from jaxcl.methods.method import Method
from jaxcl.methods.teachers import Teacher
from jaxcl.storage import edits
from jaxcl.storage.description import (
    CODE_FIELDS,
    Description,
    as_begun,
    differences,
    is_code,
    overrides_in,
)

_SECTIONS = "stream", "augmentation", "model", "memory", "optimizer", "evaluation", "compute"


def own_code(config: Config) -> dict[str, Any]:
    """The user's code among the methods that are run, the network and the optimiser, by path."""
    return {path: code for path, code in _code(config).items() if source_hash.has_users_code(code)}


def fingerprints(config: Config, traces: Mapping[str, dict[str, str]]) -> dict[str, Any]:
    """The keys of a description that tell of code. `traces` has hashes by path and by setting."""
    users = own_code(config)
    entries = {
        path: {"traces": traces.get(path, {}), "tracer": jaxpr_hash.tracer()}
        | source_hash.hash_source(code)._asdict()
        for path, code in users.items()
    }
    return {
        "source_fingerprints": {
            path: weak for path in users if (weak := code_hash.hash_code(users[path]))
        },
        "code_fingerprints": {path: entries.get(path) for path in _code(config)},
    }


def _code(config: Config) -> dict[str, Any]:
    code = {f"recipes.{name}": method_named(config.recipes, name) for name in config.methods}
    return code | {path: value_at(config, path) for path in CODE_FIELDS}


def restored(
    stored: Description, method: str, changes: Mapping[str, Any], code: Config | None, remedy: str
) -> Config:
    """The config of one run of `method`, less its data. `remedy` says how to give `code`."""
    path, hashes = f"recipes.{method}", stored["source_fingerprints"]
    needed = [
        f for f in CODE_FIELDS if is_code(f, _at(stored, f)) or (f in hashes and _at(stored, f))
    ]
    overrides = overrides_in(stored["recipes"][method])
    if path in hashes or any(is_code(*pair) for pair in overrides.items()):
        needed.append(path)
    config = Config(methods=(method,))
    for field in needed:
        is_there = code and (method in code.recipes if field == path else value_at(code, field))
        if code is None or not is_there:
            raise InputError(f"{field} was code of your own, which is not stored. {remedy}")
        config = override(config, field, value_at(code, field))
    if path not in needed:
        config = override(config, path, _shipped(stored["recipes"][method]))
    recipe = config.recipes[method]
    functions = {field: value for field, value in recipe.overrides if callable(value)}
    for field in (
        field for field in overrides.keys() - functions if is_code(field, overrides[field])
    ):
        raise InputError(f"{path}.{field} was code of your own, which is not stored. {remedy}")
    config = override(config, path, recipe.replace(overrides=overrides | functions))
    now = as_dict(config)
    for section in (*_SECTIONS, path):
        for field, ours, theirs in differences(_at(now, section), _at(stored, section), section):
            other_parts = (
                field.endswith((".kind", ".overrides"))
                or isinstance(ours, dict)
                or isinstance(theirs, dict)
            )
            if other_parts or callable(value_at(config, field)):
                raise InputError(f"{field} was {theirs}, and in your code it is {ours}. {remedy}")
            config = override(config, field, theirs)
    for field, value in changes.items():
        config = config if field.startswith("data.") else override(config, field, value)
    return validate(config)


def going_on(
    config: Config, stored: Description, wanted: Description, redo: Sequence[str]
) -> Config:
    """Give the runs that an older directory holds the settings with which they began."""
    for path, value in as_begun(stored, wanted, redo).items():
        redoing = f", or pass --redo {path.split('.')[1]}" if path.startswith("recipes.") else ""
        warnings.warn(
            f"The stored runs began with {path}={value}, and go on so. For today's default, "
            f"choose another --workdir{redoing}.",
            stacklevel=1,
        )
        config = override(config, path, value)
    return config


def warn_of_edits(stored: Description, now: Description) -> None:
    """`now` has the `fingerprints` of the code that was given for a restored config."""
    for path, entry in now["code_fingerprints"].items():
        if entry and edits.verdict(stored, now, path) == "edited":
            warnings.warn(
                f"The source code of {path} has changed since then, so it may give other results.",
                stacklevel=1,
            )


def _at(tree: Mapping[str, Any], path: str) -> Any:
    section, _, key = path.partition(".")
    return tree[section][key] if key else tree[section]


def _shipped(stored: Mapping[str, Any]) -> Method:
    """A method of jaxcl's own parts, each with its stored settings."""
    kinds = {kind.__name__: kind for root in (Part, Teacher) for kind in _family(root)}
    pieces = {
        name: kinds[fields["kind"]](
            **{key: value for key, value in fields.items() if key != "kind"}
        )
        for name, fields in stored.items()
        if isinstance(fields, dict) and "kind" in fields
    }
    teacher = pieces.pop("teacher")
    return dataclasses.replace(Method(tuple(pieces.values())), teacher=teacher)


def _family(kind: Any) -> Iterator[type]:
    if kind.__module__.startswith("jaxcl."):
        yield kind
        for child in kind.__subclasses__():
            yield from _family(child)
