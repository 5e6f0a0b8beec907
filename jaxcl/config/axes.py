"""The axes of a sweep: checking them, and the grid of settings that they span for a method."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from jaxcl.config.fields import for_method, names, override, value_at
from jaxcl.config.schema import Axis, Config, method_named
from jaxcl.errors import InputError
from jaxcl.utils import limits

Setting = dict[str, Any]  # Dotted paths and their values.

_NOT_AXES = {
    "seeds": "Use --seeds.",
    "methods": "Use --methods.",
    "sweep": "Name a field, as in optimizer.learning_rate.",
    "checkpoint": "It changes no result.",
}


def parse(flags: Iterable[str]) -> list[Axis]:
    """From the values of `--sweep`."""
    axes: dict[str, Axis] = {}
    for flag in flags:
        path, equals, values = (text.strip() for text in flag.partition("="))
        if not (path and equals):
            raise InputError(
                f"--sweep cannot be {flag!r}: write FIELD=A,B, as in memory.size=50,100."
            )
        if path in axes:
            raise InputError(f"--sweep names {path} twice. Give all its values in one list.")
        axes[path] = Axis({path: names(values)})
    return list(axes.values())


def validate_axes(config: Config) -> tuple[Axis, ...]:
    """`config.sweep` with each value in its field's own type. A mapping is an axis per field."""
    given: Any = config.sweep
    if isinstance(given, Mapping):
        given = [Axis({path: values}) for path, values in given.items()]
    given = [given] if isinstance(given, Axis) else given
    if not isinstance(given, list | tuple) or not all(isinstance(axis, Axis) for axis in given):
        raise InputError(
            f'sweep must be a list such as [Axis({{"memory.size": (50, 100)}})], not {given!r}.'
        )
    return tuple(_checked(config, axis) for axis in given)


def without(axes: Iterable[Axis], path: str) -> tuple[Axis, ...]:
    """The axes that remain when a field, or a whole section, is given one value."""

    def remains(field: str) -> bool:
        return not f"{field}.".startswith(f"{path}.")

    kept = [{f: values for f, values in axis.values.items() if remains(f)} for axis in axes]
    return tuple(
        Axis(_distinct(values), methods=axis.methods)
        for axis, values in zip(axes, kept, strict=True)
        if values
    )


def owner(path: str) -> str | None:
    """The method whose own setting this is."""
    return path.split(".")[1] if path.startswith("recipes.") else None


def check_runs(config: Config) -> None:
    """They are counted without being listed."""
    grids = (_axes_of(config, method) for method in config.methods)
    count = sum(math.prod(len(_points(axis.values)) for axis in grid) for grid in grids)
    if count > limits.SETTINGS:
        raise InputError(
            f"The sweep has {count:,} settings of its methods; the limit is {limits.SETTINGS:,}."
        )
    if (runs := count * len(config.seeds)) > limits.RUNS:
        raise InputError(
            f"The methods, settings and seeds make {runs:,} runs; the limit is {limits.RUNS:,}."
        )


def settings(config: Config, method: str) -> list[Setting]:
    """The grid of one method."""
    points = [_points(axis.values) for axis in _axes_of(config, method)]
    grid = (
        {path: value for point in choice for path, value in point.items()}
        for choice in itertools.product(*points)
    )
    return [_reaching(config, method, setting) for setting in grid]


def changes(config: Config, method: str, setting: Setting) -> Setting:
    """Keep the fields in which a setting differs from the config. They name its runs."""
    overrides = method_named(config.recipes, method).overrides
    own = {f"recipes.{method}.{path}": value for path, value in overrides}
    return {p: v for p, v in setting.items() if v != own.get(p, value_at(config, p))}


def _reaching(config: Config, method: str, setting: Setting) -> Setting:
    """Name each field that the method sets for itself by its own path, which alone reaches it."""
    declared = dict(method_named(config.recipes, method).overrides)
    its_config = for_method(applied(config, setting), method)
    own = set(dict(method_named(its_config.recipes, method).overrides))
    # A stand-in follows from the model's fields, so it takes none of them over.
    own -= {path for path in own if path.startswith("model.") and path not in declared}
    return {f"recipes.{method}.{p}" if p in own else p: value for p, value in setting.items()}


def _axes_of(config: Config, method: str) -> tuple[Axis, ...]:
    """A later axis takes a field over from an earlier one, and a method's own from a shared one."""
    axes: tuple[Axis, ...] = ()
    for axis in config.sweep:
        fields = {f: values for f, values in axis.values.items() if owner(f) in (None, method)}
        if fields and (axis.methods is None or method in axis.methods):
            for path in fields:
                axes = without(axes, path)
            axes += (Axis(_distinct(fields)),)
    for path in [path for axis in axes for path in axis.values if owner(path)]:
        axes = without(axes, path.removeprefix(f"recipes.{method}."))
    return axes


def _checked(config: Config, axis: Axis) -> Axis:
    if not (isinstance(axis.values, Mapping) and axis.values):
        raise InputError(f"An Axis maps fields to their values, and cannot hold {axis.values!r}.")
    values = {path: _values(config, path, given) for path, given in axis.values.items()}
    if len({len(column) for column in values.values()}) > 1:
        counts = ", ".join(f"{len(column)} of {path}" for path, column in values.items())
        raise InputError(f"Fields that vary together need as many values each, not {counts}.")
    if _distinct(values) != values:
        raise InputError(f"The sweep over {' and '.join(values)} has a value more than once.")
    if axis.methods is None:
        return Axis(values)
    methods = names(axis.methods) if isinstance(axis.methods, str) else axis.methods
    if not (isinstance(methods, list | tuple) and methods):
        raise InputError(f"The methods of an Axis must be names, or None for all, not {methods!r}.")
    for name in methods:
        method_named(config.recipes, str(name))
    if strays := [path for path in values if owner(path) not in (None, *methods)]:
        raise InputError(f"{strays[0]} is on an Axis whose methods leave {owner(strays[0])} out.")
    return Axis(values, methods=tuple(methods))


def _values(config: Config, path: Any, given: Any) -> tuple[Any, ...]:
    if not isinstance(path, str):
        raise InputError(f"A sweep names fields by text, such as 'memory.size', not {path!r}.")
    if remedy := _NOT_AXES.get(path.split(".")[0]):
        raise InputError(f"{path} cannot be swept. {remedy}")
    if path.split(".")[0] == "recipes" and path.count(".") < 2:
        raise InputError(
            f"{path} cannot be swept. Name a setting: recipes.er_ed.distillation.weight."
        )
    given = names(given) if isinstance(given, str) else given
    if isinstance(given, Mapping | set) or not isinstance(given, Iterable):
        raise InputError(f"The sweep over {path} needs a list of values, not {given!r}.")
    if len(given := list(itertools.islice(given, limits.SETTINGS + 1))) > limits.SETTINGS:
        raise InputError(f"The sweep over {path} has over {limits.SETTINGS:,} values, the limit.")
    values = tuple(_as_text(value_at(override(config, path, value), path)) for value in given)
    if not values:
        raise InputError(f"The sweep over {path} has no values.")
    if not all(isinstance(value, int | float | str | None) for value in values):
        raise InputError(f"{path} cannot be swept: name one field of numbers, words or lists.")
    return values


def _as_text(value: Any) -> Any:
    """A list is known by the text that a flag would have, which fits a cell of a table."""
    if not isinstance(value, tuple):
        return value
    items = [_as_text(item) if isinstance(item, tuple) else str(item) for item in value]
    return ("/" if isinstance(value[0], tuple) else ",").join(items)


def _points(values: Mapping[str, Any]) -> list[Setting]:
    return [dict(zip(values, point, strict=True)) for point in zip(*values.values(), strict=True)]


def _distinct(values: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
    points = dict.fromkeys(zip(*values.values(), strict=True))
    return dict(zip(values, zip(*points, strict=True), strict=True))


def applied(config: Config, setting: Setting) -> Config:
    """The config of one point of the grid."""
    for path, value in setting.items():
        config = override(config, path, value)
    return dataclasses.replace(config, sweep=())
