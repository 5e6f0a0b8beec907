"""All that can be known to be wrong with a config before its data is read."""

import collections
import dataclasses
import difflib
import inspect
import re
import warnings
from collections.abc import Mapping
from typing import Any

from jaxcl.config.axes import check_runs, checked_axes
from jaxcl.config.fields import converted
from jaxcl.config.schema import Config, Model, method_named
from jaxcl.core.augmentation import Augmentation
from jaxcl.errors import InputError, unknown
from jaxcl.methods import hooks
from jaxcl.methods.base import Method, Part
from jaxcl.methods.parts.nearest_mean import NearestMean
from jaxcl.models.backbones import BACKBONES
from jaxcl.models.network import ARCHITECTURES
from jaxcl.utils.pytree import named


def checked(config: Config) -> Config:
    """`config` with each value in its field's own type, or an error that names the field."""
    if not isinstance(config, Config):
        raise InputError(f"Expected a jaxcl.config.Config, as load_config gives, not {config!r}.")
    config = dataclasses.replace(converted(config), recipes=_recipes(config.recipes))
    if config.model.name not in ARCHITECTURES:
        raise unknown("model.name", config.model.name, ARCHITECTURES)
    for field, values in ("seeds", config.seeds), ("methods", config.methods):
        if not values:
            raise InputError(f"{field} is empty, so there is nothing to run.")
        value, count = collections.Counter(values).most_common(1)[0]
        if count > 1:
            raise InputError(f"{field} has {value!r} more than once.")
    if config.model.network is not None and config.model.name != Model().name:
        raise InputError(
            f"model.network takes the place of model.name, which is {config.model.name}. "
            f"Set model.network to None, or leave model.name at {Model().name}."
        )
    for name in config.methods:
        _check_method(name, method_named(config.recipes, name), config)
    if config.stream.online and config.optimizer.later_learning_rate is not None:
        raise InputError(
            "optimizer.later_learning_rate needs task boundaries, and an online stream has none. "
            "Set it to None."
        )
    if config.evaluation.dense_steps and config.evaluation.every != 1:
        raise InputError(
            f"evaluation.dense_steps and evaluation.every={config.evaluation.every} are two "
            "schedules. Set the first to None, or the second to 1."
        )
    sweep = checked_axes(config)
    if config.optimizer.transform and any("optimizer.momentum" in axis.values for axis in sweep):
        raise InputError("optimizer.momentum is SGD's, and optimizer.transform takes SGD's place.")
    check_runs(config := dataclasses.replace(config, sweep=sweep))
    return config


def check_backbone(config: Config) -> None:
    """For one point of a grid, since these fields may be swept together."""
    model, backbone = config.model, BACKBONES.get(config.model.name)
    if backbone is None:
        if model.weights is not None or model.latent_layer is not None:
            raise InputError(
                f"model.weights and model.latent_layer are for {' and '.join(BACKBONES)}, and "
                f"model.name is {model.name}. Set them to None."
            )
        return
    if model.width is not None:
        raise InputError(f"{model.name} has its own width. Set model.width=None.")
    if model.latent_layer is None:
        return
    if model.latent_layer > backbone.last:
        raise InputError(
            f"model.latent_layer is {model.latent_layer}, and {model.name} has the layers 0 to "
            f"{backbone.last}."
        )
    if model.weights is None:
        raise InputError("model.latent_layer freezes layers, so it needs model.weights for them.")
    if config.augmentation != Augmentation():
        raise InputError(
            "augmentation changes images, and with model.latent_layer each is encoded only once. "
            "Use one or the other."
        )


def _check_method(name: str, method: Method, config: Config) -> None:
    if method.needs_boundaries and config.stream.online:
        raise InputError(
            f"{name} needs task boundaries, and an online stream has none. "
            "Leave out the method or :online."
        )
    if method.nearest_mean and not (method.replay and config.memory.size):
        raise InputError(f"recipes.{name}.nearest_mean needs a memory, and {name} has none here.")
    if method.nearest_mean and method.uses("head"):
        raise InputError(f"{name} has a head of its own, so it cannot take nearest_mean.")
    own_plan = method.replay and method.uses("keep", "batches", "admit")
    if own_plan and (method.stores_each_step or method.uses("choose")):
        raise InputError(
            f"{name} plans its tasks from its memory, so it can neither store rows after each "
            "step (store_early, note) nor choose which to replay."
        )
    for hook, job in hooks.EXCLUSIVE.items():
        if len(rivals := method.using(hook)) > 1:
            listed = " and ".join(type(part).__name__ for part in rivals)
            raise InputError(f"Only one part of {name} can {job}, and {listed} each have {hook}.")


def _check_parts(name: str, parts: Any) -> None:
    if not (isinstance(parts, tuple | list) and parts and all(isinstance(p, Part) for p in parts)):
        raise InputError(
            f"The parts of {name} must be a list such as [CrossEntropy(), Mine()], not {parts!r}."
        )
    taken = {field.name for field in dataclasses.fields(Method)} | {NearestMean.name}
    for part in parts:
        if part.name in taken or not re.fullmatch(r"\w+", part.name):
            raise InputError(
                f"In {name}, {type(part).__name__} cannot be called {part.name!r}: that is taken, "
                'or not a word. Give its class another, as in name = "mine".'
            )
        taken.add(part.name)
        if reason := hooks.confusion(type(part)):
            raise InputError(reason)
        for path, leaf in named(part).items():
            if isinstance(leaf, str) or callable(leaf):
                raise InputError(
                    f"{type(part).__name__}.{path} is no number, and so cannot be traced. "
                    "Declare it with static(default=...)."
                )
        written = [key for key, value in vars(type(part)).items() if inspect.isfunction(value)]
        public = {key for key in vars(Part) if not key.startswith("_")} - set(hooks.PRIVATE)
        for key in set(written) - set(vars(Part)):
            for hook in difflib.get_close_matches(key, public - set(written), 1, 0.88):
                warnings.warn(
                    f"{type(part).__name__}.{key} is no hook. Is it {hook}?", stacklevel=1
                )


def _recipes(recipes: Any) -> dict[str, Method]:
    if not isinstance(recipes, Mapping):
        raise InputError(
            f"recipes must map names to methods, not be {recipes!r}. "
            "To change a setting, name it in full, as in recipes.er_ed.distillation.weight."
        )
    for name, method in recipes.items():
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
    return {
        name: converted(method.replace(parts=tuple(method.parts)), f"recipes.{name}.")
        for name, method in recipes.items()
    }
