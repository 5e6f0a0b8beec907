"""All that can be known to be wrong with a method before it is traced."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from jaxcl.config.fields import METHOD_SECTIONS, converted, override
from jaxcl.config.hook_signatures import check_hooks
from jaxcl.config.schema import Config
from jaxcl.errors import InputError
from jaxcl.methods import switches
from jaxcl.methods.base import Part
from jaxcl.methods.method import Method
from jaxcl.methods.traits import needs_of, parts_with, traits_of
from jaxcl.utils.pytree import named

_STREAM_FIELDS = "epochs", "first_task_epochs", "batch_size"
_EXCLUSIVE = {  # What each hook decides, in which a second part could have no say.
    "choose": "choose what is replayed",
    "task_batches": "compose the batches",
    "admit": "decide what the memory keeps",
}


def validate_recipes(config: Config) -> Config:
    """`config` with each setting of its recipes in its field's own type."""
    if not isinstance(config.recipes, Mapping):
        raise InputError(
            f"recipes must map names to methods, not be {config.recipes!r}. "
            "To change a setting, name it in full, as in recipes.er_ed.distillation.weight."
        )
    given, config = config.recipes, dataclasses.replace(config, recipes={})
    for name, method in given.items():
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
        plain = converted(method.replace(parts=tuple(method.parts)), f"recipes.{name}.")
        config = override(config, f"recipes.{name}", plain)
        for path, value in _overrides(name, method):
            config = override(config, f"recipes.{name}.{path}", value)
    return config


def check_method(name: str, method: Method, config: Config) -> None:
    """That it suits the rest of the config, and that its parts suit each other."""
    traits = traits_of(method)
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
        if len(rivals := parts_with(method, hook)) > 1:
            listed = " and ".join(type(part).__name__ for part in rivals)
            raise InputError(f"Only one part of {name} can {job}, and {listed} each have {hook}.")


def _overrides(name: str, method: Method) -> tuple[tuple[str, Any], ...]:
    def is_allowed(path: str) -> bool:
        section, *field = path.split(".")
        free = section in METHOD_SECTIONS and all(part.name != section for part in method.parts)
        # The tasks must be the same for all methods.
        return free and len(field) == 1 and (section != "stream" or field[0] in _STREAM_FIELDS)

    pairs = method.overrides
    if not isinstance(pairs, tuple) or not all(
        isinstance(p, tuple) and is_allowed(str(p[0])) for p in pairs
    ):
        raise InputError(
            f"The overrides of {name} must be a dict of fields of model, optimizer, augmentation "
            f"and memory, or the stream's {', '.join(_STREAM_FIELDS)}, not {pairs!r}."
        )
    return pairs


def _check_parts(name: str, parts: Any) -> None:
    if not (isinstance(parts, tuple | list) and parts and all(isinstance(p, Part) for p in parts)):
        raise InputError(
            f"The parts of {name} must be a list such as [CrossEntropy(), Mine()], not {parts!r}."
        )
    taken = {f.name for f in dataclasses.fields(Method) if f.name != "overrides"}
    for part in parts:
        if part.name in taken or not re.fullmatch(r"\w+", part.name):
            raise InputError(
                f"In {name}, {type(part).__name__} cannot be called {part.name!r}: that is taken, "
                'or not a word. Give its class another, as in name = "mine".'
            )
        taken.add(part.name)
        check_hooks(part)
        for path, leaf in named(part).items():
            if isinstance(leaf, str) or callable(leaf):
                raise InputError(
                    f"{type(part).__name__}.{path} is no number, and so cannot be traced. "
                    "Declare it with static(default=...)."
                )
