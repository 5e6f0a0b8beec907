"""All that can be known to be wrong with a config before its data is read."""

import collections
import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from jaxcl.augmentation import Augmentation
from jaxcl.config.axes import checked_axes
from jaxcl.config.fields import converted
from jaxcl.config.schema import Config, method_named
from jaxcl.errors import InputError, unknown
from jaxcl.methods.base import Method
from jaxcl.models.backbones import BACKBONES
from jaxcl.models.network import ARCHITECTURES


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
    for name in config.methods:
        if method_named(config.recipes, name).needs_boundaries and config.stream.online:
            raise InputError(
                f"{name} needs task boundaries, and an online stream has none. "
                "Leave out the method or :online."
            )
    if config.stream.online and config.optimizer.later_learning_rate is not None:
        raise InputError(
            "optimizer.later_learning_rate needs task boundaries, and an online stream has none. "
            "Set it to None."
        )
    return dataclasses.replace(config, sweep=checked_axes(config))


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
    return {name: converted(method, f"recipes.{name}.") for name, method in recipes.items()}
