"""The value that each config field had in a stored run."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from jaxcl.storage.description import Description, overrides_in, stand_in
from jaxcl.storage.trace import RunId


def value(config: Description, run: RunId, path: str) -> Any:
    """Return a field's value in this run. Another method's hyperparameter is NaN."""
    prefix = f"recipes.{run.method}."
    field = path.removeprefix(prefix)
    if field.startswith("recipes."):
        return math.nan
    changes = run.changes
    # In the order in which training applies them: the last wins.
    shared = changes.get(field, at(config, field))
    own = overrides(config, run).get(field, shared)
    if field != path and not isinstance(at(config, path), dict):  # A setting of one of its parts.
        own = at(config, path)
    found = changes.get(prefix + field, own)
    return math.nan if isinstance(found, dict) else found


def overrides(config: Description, run: RunId) -> dict[str, Any]:
    """Return what the run's method sets for itself. A stand-in keeps only the model's fields."""
    recipe = config["recipes"].get(run.method, {})
    own = overrides_in(recipe)
    if not own:
        return own
    changes = plain(run.changes)
    model = {key: changes.get(f"model.{key}", given) for key, given in config["model"].items()}
    if stand_in(recipe, model):
        return {path: given for path, given in own.items() if path.startswith("model.")}
    return own


def departures(config: Description, method: str, setting: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the fields of a setting that the method would not have had without a sweep.

    Two settings make the same run if these are equal, under whichever paths they were swept.
    """
    unswept = RunId.from_changes(method, {}, 0)
    return plain({p: given for p, given in setting.items() if given != value(config, unswept, p)})


def plain(setting: Mapping[str, Any]) -> dict[str, Any]:
    """Name each field of one method's setting once, without `recipes.<method>`."""
    return {field_of(path): given for path, given in setting.items()}


def without_repeats(paths: Sequence[str]) -> list[str]:
    """Leave out a method's own path of a field whose shared path is there, with the same value."""
    return [path for path in paths if field_of(path) == path or field_of(path) not in paths]


def field_of(path: str) -> str:
    """Strip `recipes.<method>` from a path."""
    return path.split(".", 2)[-1] if path.startswith("recipes.") else path


def at(config: Description, path: str) -> Any:
    """Return the value at a dotted path, or a dict if there is no such field."""
    node: Any = config
    for key in str(path).split("."):
        node = node.get(key, {}) if isinstance(node, dict) else {}
    return node


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
