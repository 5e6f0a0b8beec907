"""All that can be known to be wrong with a config before its data is read."""

import collections
import dataclasses

from jaxcl.config.axes import check_runs, validate_axes
from jaxcl.config.fields import converted, for_method
from jaxcl.config.method_checks import check_method, validate_recipes
from jaxcl.config.schema import Config, Model, method_named
from jaxcl.errors import InputError, unknown
from jaxcl.models.network import NAMES


def validate(config: Config) -> Config:
    """`config` with each value in its field's own type, or an error that names the field."""
    if not isinstance(config, Config):
        raise InputError(f"Expected a jaxcl.config.Config, as load_config gives, not {config!r}.")
    config = validate_recipes(converted(config))
    for field, values in ("seeds", config.seeds), ("methods", config.methods):
        if not values:
            raise InputError(f"{field} is empty, so there is nothing to run.")
        value, count = collections.Counter(values).most_common(1)[0]
        if count > 1:
            raise InputError(f"{field} has {value!r} more than once.")
    if config.evaluation.dense_steps and config.evaluation.every != 1:
        raise InputError(
            f"evaluation.dense_steps and evaluation.every={config.evaluation.every} are two "
            "schedules. Set the first to None, or the second to 1."
        )
    config = dataclasses.replace(config, sweep=validate_axes(config))
    for name in config.methods:
        _check_settings(its_config := for_method(config, name))
        check_method(name, method_named(its_config.recipes, name), its_config)
        _check_sweep(name, its_config)
    check_runs(config)
    return config


def _check_settings(config: Config) -> None:
    """With the overrides of one method."""
    if config.model.name not in NAMES:
        raise unknown("model.name", config.model.name, NAMES)
    if config.model.network is not None and config.model.name != Model().name:
        raise InputError(
            f"model.network takes the place of model.name, which is {config.model.name}. "
            f"Set model.network to None, or leave model.name at {Model().name}."
        )
    if config.memory.per_class and config.memory.policy != "class_balanced":
        raise InputError("memory.per_class needs memory.policy=class_balanced.")
    for field in "later_learning_rate", "schedule":
        if config.stream.online and getattr(config.optimizer, field) is not None:
            raise InputError(
                f"optimizer.{field} needs task boundaries, and an online stream has none. "
                "Set it to None."
            )


def _check_sweep(name: str, config: Config) -> None:
    """With the overrides of the method `name`."""
    swept = {p for axis in config.sweep if name in (axis.methods or [name]) for p in axis.values}
    if config.memory.per_class and "memory.size" in swept:
        raise InputError("memory.per_class takes the place of memory.size. Sweep that instead.")
    if config.optimizer.transform and "optimizer.momentum" in swept:
        raise InputError("optimizer.momentum is SGD's, and optimizer.transform takes SGD's place.")
