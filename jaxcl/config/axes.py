"""The axes of a sweep: checking them, and the grid of settings that they span for a method."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from jaxcl.config.fields import for_method, names, override, value_at
from jaxcl.config.schema import Axis, Config, method_named
from jaxcl.errors import InputError
from jaxcl.utils import bounds

Setting = dict[str, Any]  # Dotted paths and their values.

_NOT_AXES = {
    "seeds": "Use --seeds.",
    "methods": "Use --methods.",
    "sweep": "Name a field, as in optimizer.learning_rate.",
    "checkpoint": "It changes no result.",
    "recipes": "Name a setting: recipes.er_ed.distillation.weight.",
}


def parse(flags: Iterable[str]) -> list[Axis]:
    """Make an axis of each value of `--sweep`."""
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


def owner(path: str) -> str | None:
    """Name the method that a field belongs to, or return None for a shared field."""
    return path.split(".")[1] if path.startswith("recipes.") else None


def settings(config: Config, method: str) -> list[Setting]:
    """List the points of one method's grid."""
    axes = _axes_of(config, method)
    paths = [path for axis in axes for path in axis.values]
    choices = itertools.product(*(_points(axis.values) for axis in axes))
    grid = (dict(zip(paths, itertools.chain(*choice), strict=True)) for choice in choices)
    return [_with_own_paths(config, method, setting) for setting in grid]


def applied(config: Config, setting: Setting) -> Config:
    """Return the config of one point of the grid."""
    for path, value in setting.items():
        config = override(config, path, value)
    return dataclasses.replace(config, sweep=())


def changes(config: Config, method: str, setting: Setting) -> Setting:
    """Keep the fields in which a setting differs from the config. They name its runs."""
    overrides = method_named(config.recipes, method).overrides
    own = {f"recipes.{method}.{path}": value for path, value in overrides}
    return {p: v for p, v in setting.items() if v != own.get(p, value_at(config, p))}


def without(axes: Iterable[Axis], path: str) -> tuple[Axis, ...]:
    """Return the axes that remain when a field, or a whole section, is given one value."""
    remaining = []
    for axis in axes:
        kept = {
            f: values for f, values in axis.values.items() if not f"{f}.".startswith(f"{path}.")
        }
        if kept:
            remaining.append(Axis(_distinct(kept), methods=axis.methods))
    return tuple(remaining)


def pinned(config: Config, path: str) -> Config:
    """Keep a shared axis from overruling a method's own value at `path`. A later axis still may."""
    method = owner(path)
    field = path.removeprefix(f"recipes.{method}.")
    if not (method and any(field in axis.values for axis in _axes_of(config, method))):
        return config
    one_point = Axis({field: (value_at(config, path),)}, methods=(method,))
    return dataclasses.replace(config, sweep=(*config.sweep, one_point))


def validate_axes(config: Config) -> tuple[Axis, ...]:
    """Return `config.sweep` with each value in its field's type. A mapping is an axis per field."""
    given: Any = config.sweep
    if isinstance(given, Mapping):
        given = [Axis({path: values}) for path, values in given.items()]
    elif isinstance(given, Axis):
        given = [given]
    if not isinstance(given, list | tuple) or not all(isinstance(axis, Axis) for axis in given):
        raise InputError(
            f'sweep must be a list such as [Axis({{"memory.size": (50, 100)}})], not {given!r}.'
        )
    return tuple(_validate_axis(config, axis) for axis in given)


def check_runs(config: Config) -> None:
    """Refuse too many settings or runs, without listing them."""
    grids = (_axes_of(config, method) for method in config.methods)
    count = sum(math.prod(len(_points(axis.values)) for axis in grid) for grid in grids)
    if count > bounds.SETTINGS:
        raise InputError(
            f"The sweep has {count:,} settings of its methods; the limit is {bounds.SETTINGS:,}."
        )
    runs = count * len(config.seeds)
    if runs > bounds.RUNS:
        raise InputError(
            f"The methods, settings and seeds make {runs:,} runs; the limit is {bounds.RUNS:,}."
        )


def _with_own_paths(config: Config, method: str, setting: Setting) -> Setting:
    """Move the fields that a method overrides under its recipe, as only that path reaches them."""
    declared = dict(method_named(config.recipes, method).overrides)
    in_effect = method_named(for_method(applied(config, setting), method).recipes, method)
    # A stand-in follows from the model's fields, so it takes none of them over.
    own = {p for p, _ in in_effect.overrides if p in declared or not p.startswith("model.")}
    return {f"recipes.{method}.{p}" if p in own else p: value for p, value in setting.items()}


def _axes_of(config: Config, method: str) -> tuple[Axis, ...]:
    """Return a method's axes. For a field, the last wins, and its own wins over a shared one."""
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


def _validate_axis(config: Config, axis: Axis) -> Axis:
    if not (isinstance(axis.values, Mapping) and axis.values):
        raise InputError(f"An Axis maps fields to their values, and cannot hold {axis.values!r}.")
    values = {path: _validate_values(config, path, given) for path, given in axis.values.items()}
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
    for path in values:
        if owner(path) not in (None, *methods):
            raise InputError(f"{path} is on an Axis whose methods leave {owner(path)} out.")
    return Axis(values, methods=tuple(methods))


def _validate_values(config: Config, path: Any, given: Any) -> tuple[Any, ...]:
    if not isinstance(path, str):
        raise InputError(f"A sweep names fields by text, such as 'memory.size', not {path!r}.")
    section, *keys = path.split(".")
    if section in _NOT_AXES and not (section == "recipes" and len(keys) > 1):
        raise InputError(f"{path} cannot be swept. {_NOT_AXES[section]}")
    given = names(given) if isinstance(given, str) else given
    if isinstance(given, Mapping | set) or not isinstance(given, Iterable):
        raise InputError(f"The sweep over {path} needs a list of values, not {given!r}.")
    given = list(itertools.islice(given, bounds.SETTINGS + 1))
    if len(given) > bounds.SETTINGS:
        raise InputError(f"The sweep over {path} has over {bounds.SETTINGS:,} values, the limit.")
    if not given:
        raise InputError(f"The sweep over {path} has no values.")
    values = tuple(_as_text(value_at(override(config, path, value), path)) for value in given)
    if not all(isinstance(value, int | float | str | None) for value in values):
        raise InputError(f"{path} cannot be swept: name one field of numbers, words or lists.")
    return values


def _as_text(value: Any) -> Any:
    """Spell a list as a flag would, so that it fits a cell of a table. Other values stay."""
    if not isinstance(value, tuple):
        return value
    separator = "/" if isinstance(value[0], tuple) else ","
    return separator.join(str(_as_text(item)) for item in value)


def _points(values: Mapping[str, Any]) -> list[tuple[Any, ...]]:
    """List an axis's distinct points, each with a value for every field."""
    return list(dict.fromkeys(zip(*values.values(), strict=True)))


def _distinct(values: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
    return dict(zip(values, zip(*_points(values), strict=True), strict=True))
