"""Refusing what is wrong with a config, its methods or their hooks, before any data is read."""

import collections
import dataclasses
import difflib
import inspect
import re
import types
from collections.abc import Mapping
from typing import Any

from jaxcl.config.axes import check_runs, validate_axes
from jaxcl.config.fields import METHOD_SECTIONS, converted, for_method, override
from jaxcl.config.schema import Config, Model, method_named
from jaxcl.errors import InputError, unknown
from jaxcl.methods import switches
from jaxcl.methods.base import HOOKS, Needs, Part, has_hook, needs_of
from jaxcl.methods.method import Method, Traits, parts_with
from jaxcl.models.network import NAMES
from jaxcl.utils.pytree import named

_STREAM_FIELDS = "epochs", "first_task_epochs", "batch_size"  # All methods get the same tasks.
_EXCLUSIVE = {  # What each hook decides, in which a second part could have no say.
    "choose": "choose what is replayed",
    "task_batches": "compose the batches",
    "admit": "decide what the memory keeps",
}
_ARGUMENTS = {hook: list(inspect.signature(getattr(Part(), hook)).parameters) for hook in HOOKS}
_CLOSE = 0.8  # By difflib's ratio, "losses" is this close to "loss", and "logits" less so to "log".


def require_config(config: object) -> None:
    """Refuse anything else, such as the name of an experiment."""
    if not isinstance(config, Config):
        raise InputError(f"config must be a Config, as jaxcl.load_config gives, not {config!r}.")


def validate(config: Config) -> Config:
    """Return `config` with each value in its field's type, or raise an error naming the field."""
    require_config(config)
    config = converted(config)
    if not isinstance(config.recipes, Mapping):
        raise InputError(
            f"recipes must map names to methods, not be {config.recipes!r}. "
            "To change a setting, name it in full, as in recipes.er_ed.distillation.weight."
        )
    recipes = {name: _validate_recipe(config, name) for name in config.recipes}
    config = dataclasses.replace(config, recipes=recipes)
    for field, values in ("seeds", config.seeds), ("methods", config.methods):
        if not values:
            raise InputError(f"{field} is empty, so there is nothing to run.")
        value, count = collections.Counter(values).most_common(1)[0]
        if count > 1:
            raise InputError(f"{field} has {value!r} more than once.")
    config = dataclasses.replace(config, sweep=validate_axes(config))
    for name in config.methods:
        its_config = for_method(config, name)
        _check_settings(its_config, name)
        _check_method(its_config, name)
    check_runs(config)
    return config


def _check_settings(config: Config, name: str) -> None:
    """Refuse fields that contradict each other, once a method's overrides are applied."""
    if config.evaluation.dense_steps and config.evaluation.every != 1:
        raise InputError(
            f"evaluation.dense_steps and evaluation.every={config.evaluation.every} are two "
            "schedules. Set the first to None, or the second to 1."
        )
    if config.model.name not in NAMES:
        raise unknown("model.name", config.model.name, NAMES)
    if config.model.network is not None and config.model.name != Model.name:
        raise InputError(
            f"model.network takes the place of model.name, which is {config.model.name}. "
            f"Set model.network to None, or leave model.name at {Model.name}."
        )
    if config.memory.per_class and config.memory.policy != "class_balanced":
        raise InputError("memory.per_class needs memory.policy=class_balanced.")
    for field in "later_learning_rate", "schedule":
        if config.stream.online and getattr(config.optimizer, field) is not None:
            raise InputError(
                f"optimizer.{field} needs task boundaries, and an online stream has none. "
                "Set it to None."
            )
    swept = {p for axis in config.sweep if name in (axis.methods or [name]) for p in axis.values}
    swept = {path.removeprefix(f"recipes.{name}.") for path in swept}
    if config.memory.per_class and "memory.size" in swept:
        raise InputError("memory.per_class takes the place of memory.size. Sweep that instead.")
    if config.optimizer.transform and "optimizer.momentum" in swept:
        raise InputError("optimizer.momentum is SGD's, and optimizer.transform takes SGD's place.")


def _check_method(config: Config, name: str) -> None:
    """Refuse a method that does not suit the config, or whose parts do not suit each other."""
    method = method_named(config.recipes, name)
    traits = Traits(method)
    if traits.needs_boundaries and config.stream.online:
        raise InputError(
            f"{name} needs task boundaries, and an online stream has none. "
            "Leave out the method or :online."
        )
    switches.check(name, method, config.memory.per_class or config.memory.size)
    admitting = list(map(needs_of, parts_with(method, "admit")))
    plans = traits.plans_tasks and method.replay
    admits_by_task = method.replay and any(needs.boundaries for needs in admitting)
    if ((plans or admits_by_task) and traits.stores_each_step) or (plans and traits.chooses_replay):
        raise InputError(
            f"{name} plans its tasks from its memory, so it can neither store rows after each "
            "step (store_early, note) nor choose which to replay."
        )
    if plans and any(needs.inputs for needs in admitting):
        raise InputError(
            f"{name} plans its tasks from its memory before any training, so the part that has "
            "admit must do without inputs, and say so: needs = Needs(inputs=False)."
        )
    for hook, job in _EXCLUSIVE.items():
        rivals = [type(part).__name__ for part in parts_with(method, hook)]
        if len(rivals) > 1:
            listed = " and ".join(rivals)
            raise InputError(f"Only one part of {name} can {job}, and {listed} each have {hook}.")


def _validate_recipe(config: Config, name: Any) -> Method:
    """Return one of `config.recipes` with each setting and override in its field's type."""
    method = config.recipes[name]
    # The name becomes a folder and a CSV cell, also where file names ignore case.
    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9_-]{0,63}", name)):
        raise InputError(
            f"{name!r} cannot name a method: start with a lower-case letter, "
            "and go on with those, digits, _ or -."
        )
    if not isinstance(method, Method):
        raise InputError(
            f"recipes.{name} must be a method, such as jaxcl.methods.er_ed(), not {method!r}."
        )
    _check_parts(name, method.parts)
    if not (isinstance(method.overrides, tuple) and all(map(_is_override, method.overrides))):
        raise InputError(
            f"The overrides of {name} must be a dict of fields of model, optimizer, augmentation "
            f"and memory, or the stream's {', '.join(_STREAM_FIELDS)}, not {method.overrides!r}."
        )
    config = override(config, f"recipes.{name}", converted(method, f"recipes.{name}."))
    for path, value in method.overrides:
        config = override(config, f"recipes.{name}.{path}", value)
    return config.recipes[name]


def _is_override(pair: Any) -> bool:
    section, _, field = str(pair[0] if isinstance(pair, tuple) else "").partition(".")
    if section == "stream":
        return field in _STREAM_FIELDS
    return section in METHOD_SECTIONS and field.isidentifier()


def _check_parts(name: str, parts: Any) -> None:
    if not (isinstance(parts, tuple | list) and parts and all(isinstance(p, Part) for p in parts)):
        raise InputError(
            f"The parts of {name} must be a list such as [CrossEntropy(), Mine()], not {parts!r}."
        )
    taken = {*METHOD_SECTIONS, *(field.name for field in dataclasses.fields(Method))}
    for part in parts:
        if part.name in taken or not re.fullmatch(r"\w+", part.name):
            raise InputError(
                f"In {name}, {type(part).__name__} cannot be called {part.name!r}: that is taken, "
                'or not a word. Give its class another, as in name = "mine".'
            )
        taken.add(part.name)
        _check_hooks(part)
        for path, leaf in named(part).items():
            if isinstance(leaf, str) or callable(leaf):
                raise InputError(
                    f"{type(part).__name__}.{path} is no number, and so cannot be traced. "
                    "Declare it with static(default=...)."
                )


def _check_hooks(part: Part) -> None:
    """Refuse a part with a hook that could not be called, or that would never run."""
    kind = type(part)
    fields = {field.name for field in dataclasses.fields(kind)}
    # What the class itself calls is a helper, and no misspelt hook.
    unused = set(dir(kind)) - set(dir(Part)) - fields - _names_used_by(kind)
    unused = {name for name in unused if not name.startswith("_") and callable(getattr(kind, name))}
    for hook, arguments in _ARGUMENTS.items():
        written = f"{hook}(self, {', '.join(arguments)})"
        if has_hook(part, hook):
            if not _takes_in_order(getattr(part, hook), arguments):
                raise InputError(
                    f"{kind.__name__}.{hook} overrides a hook, and so must take the arguments of "
                    f"{written}, in that order. If it is not meant as that hook, rename it."
                )
            continue
        bases = [base for base in kind.__mro__ if base is not Part and hook in vars(base)]
        hidden = [base.__name__ for base in bases if callable(getattr(base, hook))]
        if hook in fields and (hidden or callable(getattr(part, hook))):
            raise InputError(
                f"{kind.__name__}.{hook} is a field, and stands in the place of a hook. Rename the "
                f"field. To have the hook, define {written}."
            )
        if hidden:
            raise InputError(
                f"{hidden[0]}.{hook} would never run, since Part's comes before it. "
                f"List {hidden[0]} first among the bases of {kind.__name__}."
            )
        for name in sorted(unused):
            if _resembles(getattr(part, name), name, hook):
                raise InputError(
                    f"{kind.__name__}.{name} looks like a hook, but is none and would not run as "
                    f"one. Did you mean {written}? If it is a helper, call it _{name}."
                )
    if "needs" not in fields and not isinstance(getattr(part, "needs", Needs()), Needs):
        raise InputError(f"{kind.__name__}.needs must be a Needs(...). Rename anything else.")


def _takes_in_order(function: Any, arguments: list[str]) -> bool:
    # Parameters may have any names, but the hook's own in another order would get the wrong values.
    names = _receivers(function, arguments)
    return bool(names) and all(arguments[i] == n for i, n in enumerate(names) if n in arguments)


def _resembles(function: Any, name: str, hook: str) -> bool:
    """Tell whether a method takes a hook's arguments, under a close name or by their names."""
    names = _receivers(function, _ARGUMENTS[hook])
    is_close = difflib.SequenceMatcher(None, name.lower(), hook).ratio() >= _CLOSE
    return bool(names) and (is_close or (len(names) > 1 and names == _ARGUMENTS[hook]))


def _receivers(function: Any, arguments: list[str]) -> list[str]:
    """List the parameters that would get these arguments: none, if the call would fail."""
    try:
        return list(inspect.signature(function).bind(*arguments).arguments)
    except (TypeError, ValueError):
        return []


def _names_used_by(kind: type) -> set[str]:
    """Return the attributes and globals that a class's methods read."""
    members = (member for base in kind.__mro__ for member in vars(base).values())
    functions = filter(inspect.isfunction, map(inspect.unwrap, members))
    return {name for function in functions for name in _names_in(function.__code__)}


def _names_in(code: types.CodeType) -> set[str]:
    """Return the attributes and globals that some code reads, in its inner functions too."""
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*map(_names_in, inner))
