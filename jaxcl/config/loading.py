"""Experiment files: a `get_config()`, and optionally `VARIANTS`, each a set of overrides."""

import dataclasses
import os
import sys
import traceback
import types
import uuid
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxcl.config.axes import validate_axes, without
from jaxcl.config.checks import validate
from jaxcl.config.fields import as_dict, lost_to_stand_in, names, override
from jaxcl.config.schema import Config, method_named
from jaxcl.errors import InputError, unknown
from jaxcl.methods.recipes import er_ace, mir, rar
from jaxcl.utils.paths import EXPERIMENTS

# The usual online protocol: each row is seen once, in batches of 10 + 10, with plain SGD.
_SINGLE_PASS = {
    "stream.epochs": 1,
    "stream.batch_size": 10,
    "memory.batch_size": 10,
    "optimizer.momentum": 0,
}


def load_config(
    experiment: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
) -> Config:
    """The config of `FILE[:VARIANT,...]`, where FILE may be the name of a shipped experiment.

    `overrides` maps dotted paths to values, and is applied after the variants:

        load_config("split_mnist:online", {"memory.size": 500})

    A field that is overridden is no longer swept.
    """
    name, chosen = split_variants(os.fspath(experiment))
    defined, config = _execute(file := _locate(name))
    variants = _variants(defined.get("VARIANTS", {}), file)
    for variant in chosen:
        if variant not in variants:
            raise unknown("variant", variant, variants)
    for changes in [*(variants[variant] for variant in chosen), overrides or {}]:
        for path, value in changes.items():
            config = override(config, path, value)
        config = _pinned(config, changes)
    config = validate(config)
    changed = {path.split(".")[1] for path in overrides or {} if path.startswith("recipes.")}
    for name in sorted(changed - set(config.methods)):
        warnings.warn(f"recipes.{name} is set, but {name} is not among the methods.", stacklevel=2)
    for name in config.methods:
        for path, value in method_named(config.recipes, name).overrides:
            own = f"recipes.{name}.{path}"
            if path in (overrides or {}) and own not in (overrides or {}):
                warnings.warn(
                    f"{name} sets {path} for itself, and keeps {as_dict(value)}. "
                    f"To change that, set {own}, or sweep {path}.",
                    stacklevel=2,
                )
    settings = [path for path in overrides or {} if not path.endswith(".on_frozen_features")]
    for name in config.methods:
        for message in lost_to_stand_in(config, name, settings):
            warnings.warn(message, stacklevel=2)
    return config


def _pinned(config: Config, changes: Mapping[str, Any]) -> Config:
    """`config` with no sweep over the fields just changed, which would overrule the changes."""
    if not config.sweep or "sweep" in changes:
        return config
    axes = validate_axes(config)
    for path in changes:
        # A variant that brings other recipes keeps the sweeps over their settings.
        axes = axes if path == "recipes" else without(axes, path)
    return dataclasses.replace(config, sweep=axes)


def shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(EXPERIMENTS.glob("*.py"))}


def definitions(name: str) -> dict[str, Any]:
    """The globals of an experiment file."""
    return _execute(_locate(name))[0]


def split_variants(experiment: str) -> tuple[str, list[str]]:
    name, colon, variants = experiment.rpartition(":")
    if not colon or os.path.isfile(experiment) or variants.endswith(".py"):
        name, variants = experiment, ""
    # A clone's path to a shipped experiment also works from a wheel, where there is no such folder.
    by_path = {Path("experiments", file.name): short for short, file in shipped().items()}
    if not os.path.exists("experiments"):
        name = by_path.get(Path(name), name)
    return name, names(variants)


def _locate(name: str) -> Path:
    if name in shipped():
        return shipped()[name]
    path = Path(os.path.expanduser(name))
    if os.path.isfile(path):
        return path
    if path.suffix or len(path.parts) > 1:
        raise InputError(
            f"There is no experiment file {path.absolute()}. "
            f"The shipped experiments go by their bare names: {', '.join(shipped())}."
        )
    raise unknown("experiment", name, shipped())


def _execute(path: Path) -> tuple[dict[str, Any], Config]:
    # Not imported: cached bytecode would miss an edit made within the same second.
    module = types.ModuleType(f"jaxcl_experiment_{uuid.uuid4().hex}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # Dataclasses look their module up.
    sys.path.append(folder := str(path.parent.absolute()))  # It may import a file beside it.
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
        config = module.get_config() if hasattr(module, "get_config") else None
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        where = f"{path}{lines[-1] if lines else ''}"
        raise InputError(f"{where}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(folder)
    if not isinstance(config, Config):
        raise InputError(
            f"{path} needs a function get_config() that returns a jaxcl.config.Config."
        )
    return vars(module), config


def _variants(variants: Any, path: Path) -> dict[str, Mapping[str, Any]]:
    """The file's own, and those that every file has."""
    if not isinstance(variants, Mapping) or not all(
        isinstance(changes, Mapping) for changes in variants.values()
    ):
        raise InputError(f'In {path}, VARIANTS must look like {{"small": {{"stream.epochs": 3}}}}.')
    # A file's own "online" adds to the built-in one, and so cannot forget to switch it on.
    online = {"stream.online": True, **variants.get("online", {})}
    single_pass = {**online, **_SINGLE_PASS, **variants.get("single_pass", {})}
    native = {"compute.matmul_precision": "default"}
    original = {f"recipes.{each.__name__}": each(original=True) for each in (er_ace, mir, rar)}
    built_in = {"native": native, "original": original}
    return {**built_in, **variants, "online": online, "single_pass": single_pass}
