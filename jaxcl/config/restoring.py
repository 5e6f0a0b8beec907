"""Rebuilding a stored config from its plain values. The user's code is not stored, but given."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxcl import methods
from jaxcl.config.checks import require_config, validate
from jaxcl.config.fields import METHOD_SECTIONS, as_dict, override, value_at
from jaxcl.config.schema import Config, is_exact
from jaxcl.errors import InputError
from jaxcl.methods.method import Method
from jaxcl.methods.teachers import Teacher
from jaxcl.storage import description, edits, migrations
from jaxcl.storage.description import CODE_FIELDS, Description, is_code


def restored(
    stored: Description, method: str, changes: Mapping[str, Any], code: Config | None, remedy: str
) -> Config:
    """Rebuild the config of a run of `method`, less its data. `remedy` says how to give `code`."""
    if code is not None:
        require_config(code)
    path = f"recipes.{method}"
    hashes = stored["source_fingerprints"]

    def required(field: str, value: Any) -> Any:
        if not value:
            raise InputError(f"{field} was code of your own, which is not stored. {remedy}")
        return value

    config = Config(methods=(method,))
    for field in CODE_FIELDS:
        if _at(stored, field) and (field in hashes or is_code(field, _at(stored, field))):
            config = override(config, field, required(field, code and value_at(code, field)))
    overrides = description.overrides_in(_at(stored, path))
    coded = [field for field, value in overrides.items() if is_code(field, value)]
    if path in hashes or coded:
        recipe = required(path, code and code.recipes.get(method))
    else:
        recipe = _built_in(_at(stored, path))
    functions = {field: value for field, value in recipe.overrides if callable(value)}
    for field in coded:
        required(f"{path}.{field}", field in functions)
    config = override(config, path, recipe.replace(overrides=overrides | functions))

    now = as_dict(config)
    for what, ours, theirs in description.order_differences(_at(now, path), _at(stored, path)):
        raise InputError(f"In {path}, {what} was {theirs}, and in your code it is {ours}. {remedy}")
    for key in (*METHOD_SECTIONS, "evaluation", "compute", path):
        for field, ours, theirs in description.differences(_at(now, key), _at(stored, key), key):
            is_part = field.endswith((".kind", ".overrides")) or dict in (type(ours), type(theirs))
            if is_part or callable(value_at(config, field)):
                raise InputError(f"{field} was {theirs}, and in your code it is {ours}. {remedy}")
            config = override(config, field, theirs)
    config = override(config, "data.encoder", stored["data"].get("encoder"))  # Part of the model.
    for field, value in changes.items():
        if field == "data.encoder" or not field.startswith("data."):
            config = override(config, field, value)
    return validate(config)


def going_on(
    config: Config, stored: Description, wanted: Description, redo: Sequence[str]
) -> Config:
    """Give the runs that an older directory holds the settings with which they began."""
    for path, value in migrations.as_begun(stored, wanted, redo).items():
        config = override(config, path, value)
        if path.startswith("compute.") and is_exact(config.compute.dtype, [jax.default_backend()]):
            continue
        redoing = f", or pass --redo {path.split('.')[1]}" if path.startswith("recipes.") else ""
        warnings.warn(
            f"The stored runs began with {path}={value}, and go on so. For today's default, "
            f"choose another --workdir{redoing}.",
            stacklevel=1,
        )
    return config


def warn_of_edits(stored: Description, now: Description) -> None:
    """Warn if the code given for a restored config, whose `fingerprints` are `now`, may differ."""
    for path in now["source_fingerprints"]:
        if edits.verdict(stored, now, path) == "edited":
            doubt = f"The source code of {path} has changed since then"
            if path not in stored["code_fingerprints"]:
                doubt = f"An older jaxcl stored {path}, and nothing shows that its code is the same"
            warnings.warn(f"{doubt}, so it may give other results.", stacklevel=1)


def _at(tree: Mapping[str, Any], path: str) -> Any:
    section, _, key = path.partition(".")
    return tree[section][key] if key else tree[section]


def _built_in(stored: Mapping[str, Any]) -> Method:
    """Rebuild a method of jaxcl's own parts, each with its stored settings."""
    kinds: dict[str, Any] = vars(methods) | {"Teacher": Teacher}
    pieces = {}
    for name, fields in stored.items():
        if isinstance(fields, dict) and "kind" in fields:
            pieces[name] = kinds[fields["kind"]](**{k: v for k, v in fields.items() if k != "kind"})
    teacher = pieces.pop("teacher")
    return Method(tuple(pieces.values()), teacher=teacher)
