"""Experiment files: their config, their variants, and the figures that their runs should give."""

import collections
import dataclasses
import functools
import os
import sys
import traceback
import types
import uuid
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from jaxcl.config.axes import pinned, validate_axes, without
from jaxcl.config.checks import validate
from jaxcl.config.fields import as_dict, for_method, lost_to_stand_in, names, override
from jaxcl.config.schema import Config, method_named
from jaxcl.errors import InputError, unknown
from jaxcl.methods.recipes import er_ace, mir, rar
from jaxcl.results import ledger, metrics
from jaxcl.results.ledger import Figure
from jaxcl.utils.paths import EXPERIMENTS, shipped

# The usual online protocol: each row is seen once, in batches of 10 + 10, with plain SGD.
_SINGLE_PASS = {
    "stream.epochs": 1,
    "stream.batch_size": 10,
    "memory.batch_size": 10,
    "optimizer.momentum": 0,
}
_PUBLISHED = dict[str, dict[str, dict[str, float | tuple[float, float]]]]
_WHOLE_COPIES = "original", "PNG", "JPEG"  # Of the data behind the manual's figures.
_MANUALS_METRICS = "acc", "wc_acc", "class_acc", "class_min_acc"
_TRAINING = "data", "stream", "model", "memory", "optimizer", "augmentation"
_SCORING = "probe", "probe_per_class", "task_incremental"
_SCHEDULE = "every", "dense_steps", "last_pass_only"
_FOLDERS: set[Path] = set()  # Those of the user's experiments that this process has run.


def load_config(
    experiment: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
) -> Config:
    """Load the config of `FILE[:VARIANT,...]`, where FILE may be the name of a shipped experiment.

    `overrides` maps dotted paths to values, and is applied after the variants:

        load_config("split_mnist:online", {"memory.size": 500})

    A field that is overridden is no longer swept.
    """
    name, chosen = _split_variants(os.fspath(experiment))
    file = _locate(name)
    defined, config = _execute(file)
    own = defined.get("VARIANTS", {})
    if not (isinstance(own, Mapping) and all(isinstance(each, Mapping) for each in own.values())):
        raise InputError(f'In {file}, VARIANTS must look like {{"small": {{"stream.epochs": 3}}}}.')
    for variant in chosen:
        variants = _variants(own, config)
        if variant not in variants:
            raise unknown("variant", variant, variants)
        config = _apply(config, variants[variant])
    config = validate(_apply(config, overrides) if overrides else config)
    for message in _without_effect(config, overrides or {}):
        warnings.warn(message, stacklevel=2)
    return config


def _split_variants(experiment: str) -> tuple[str, list[str]]:
    name, colon, variants = experiment.rpartition(":")
    if not colon or os.path.isfile(experiment) or variants.endswith(".py"):
        name = experiment
        variants = ""
    # A clone's path to a shipped experiment also works from a wheel, where there is no such folder.
    if not os.path.exists("experiments"):
        by_path = {Path("experiments", file.name): short for short, file in shipped().items()}
        name = by_path.get(Path(name), name)
    return name, names(variants)


def _locate(name: str) -> Path:
    known = shipped()
    path = known.get(name, Path(os.path.expanduser(name)))
    if os.path.isfile(path):
        return path
    if path.suffix or len(path.parts) > 1:
        raise InputError(
            f"There is no experiment file {path.absolute()}. "
            f"The shipped experiments go by their bare names: {', '.join(known)}."
        )
    raise unknown("experiment", name, known)


def _execute(path: Path) -> tuple[dict[str, Any], Config]:
    """Run an experiment file, and return its globals and its config."""
    # Not imported: cached bytecode would miss an edit made within the same second.
    module = types.ModuleType(f"jaxcl_experiment_{uuid.uuid4().hex}")
    module.__file__ = os.path.abspath(path)
    sys.modules[module.__name__] = module  # Dataclasses look their module up.
    folder = path.parent.resolve()
    if folder != EXPERIMENTS.resolve():  # Shipped experiments import nothing beside them.
        for other in _FOLDERS - {folder}:
            _check_no_namesake(folder, other)
        _FOLDERS.add(folder)
    sys.path.append(str(folder))  # It may import a file beside it.
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
        config = module.get_config() if hasattr(module, "get_config") else None
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise InputError(f"{where}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(str(folder))
    if not isinstance(config, Config):
        raise InputError(
            f"{path} needs a function get_config() that returns a jaxcl.config.Config."
        )
    return vars(module), config


def _check_no_namesake(folder: Path, other: Path) -> None:
    """Refuse a file that would be given another experiment's module in place of its own."""
    for name, module in list(sys.modules.items()):
        theirs = _module_file(folder, name) and _module_file(other, name)
        if theirs and theirs == os.path.realpath(getattr(module, "__file__", None) or ""):
            raise InputError(
                f"{folder} has a module {name}, and this process has imported that of {other}. "
                "Rename one, or load each experiment in a process of its own."
            )


def _module_file(folder: Path, name: str) -> str | None:
    stem = os.path.join(folder, *name.split("."))
    files = filter(os.path.isfile, (os.path.join(stem, "__init__.py"), f"{stem}.py"))
    return next(map(os.path.realpath, files), None)


def _variants(own: Mapping[str, Any], config: Config) -> dict[str, Mapping[str, Any]]:
    """Add the variants that every file has to a file's own. `config` is as it stands."""
    # A file's own "online" adds to the built-in one, and so cannot forget to switch it on.
    online = {"stream.online": True, **own.get("online", {})}
    single_pass = {**online, **_SINGLE_PASS, **own.get("single_pass", {})}
    original = {}
    for recipe in er_ace, mir, rar:  # Each keeps what was set for it, such as a tuned rate.
        method = recipe(original=True)
        so_far = method_named(config.recipes, recipe.__name__)
        overrides = dict(method.overrides) | dict(so_far.overrides)
        original[f"recipes.{recipe.__name__}"] = method.replace(overrides=overrides)
    built_in = {"native": {"compute.matmul_precision": "default"}, "original": original}
    return {**built_in, **own, "online": online, "single_pass": single_pass}


def _apply(config: Config, changes: Mapping[str, Any]) -> Config:
    """Make the changes, and drop any sweep over their fields, which would overrule them."""
    for path, value in changes.items():
        config = override(config, path, value)
    if not config.sweep or "sweep" in changes:
        return config
    axes = validate_axes(config)
    for path in changes.keys() - {"recipes"}:  # Other recipes keep the sweeps over their settings.
        axes = without(axes, path)
    config = dataclasses.replace(config, sweep=axes)
    return functools.reduce(pinned, changes, config)


def _without_effect(config: Config, overrides: Mapping[str, Any]) -> Iterator[str]:
    """Yield a warning for each override that misses a method."""
    changed = {path.split(".")[1] for path in overrides if path.startswith("recipes.")}
    for name in sorted(changed - set(config.methods)):
        yield f"recipes.{name} is set, but {name} is not among the methods."
    settings = [path for path in overrides if not path.endswith(".on_frozen_features")]
    for name in config.methods:
        for path, value in method_named(config.recipes, name).overrides:
            if path in overrides and f"recipes.{name}.{path}" not in overrides:
                yield (
                    f"{name} sets {path} for itself, and keeps {as_dict(value)}. "
                    f"To change that, set recipes.{name}.{path}, or sweep {path}."
                )
        yield from lost_to_stand_in(config, name, settings)


class Expected(NamedTuple):
    """The figures that a paper or the manual gives for one method, and what they were run with."""

    source: str
    experiment: str
    overrides: Mapping[str, str]
    method: str
    model: str | None  # None for the one that the method serves.
    figures: Mapping[str, Figure]

    def config(self) -> Config:
        config = load_config(self.experiment, {**self.overrides, "methods": self.method})
        return for_method(config, self.method)


def published(experiment: str) -> Iterator[Expected]:
    """Yield the figures in an experiment file's `PUBLISHED`, for all its variants."""
    name, _ = _split_variants(experiment)
    defined, _ = _execute(_locate(name))
    try:
        by_variants = TypeAdapter(_PUBLISHED).validate_python(defined.get("PUBLISHED", {}))
    except ValidationError:
        example = '{"online": {"er": {"acc": (37.8, 1.4)}}}'
        raise InputError(f"In {name}, PUBLISHED must look like {example}.") from None
    for variants, by_method in by_variants.items():
        for method, row in by_method.items():
            for metric in row:
                if metric not in metrics.NAMES:
                    raise unknown("metric in PUBLISHED", metric, metrics.NAMES)
            figures = {m: Figure(*v) if isinstance(v, tuple) else Figure(v) for m, v in row.items()}
            variant = f"{name}:{variants}" if variants else name
            yield Expected("published", variant, {}, method, None, figures)


def recorded(experiment: str) -> Iterator[Expected]:
    """Yield the manual's figures for all of an experiment's variants, if from the whole data."""
    file = Path(_split_variants(experiment)[0])
    name = file.stem if file.resolve().parent == EXPERIMENTS.resolve() else str(file)
    rows = collections.defaultdict(list)
    for line in ledger.read():
        if line.experiment.split(":")[0] == name and line.data in _WHOLE_COPIES:
            setting = tuple(line.setting.items())
            rows[line.data, line.experiment, setting, line.method, line.model].append(line)
    for (data, variant, setting, method, model), lines in rows.items():
        figures = {m: figure for m in _MANUALS_METRICS if (figure := ledger.pooled(lines, m))}
        yield Expected(f"manual, {data} data", variant, dict(setting), method, model, figures)


def train_alike(one: Config, other: Config, method: str) -> bool:
    """Tell whether two results of `for_method` train and score alike, on any copy of the data."""

    def essence(config: Config) -> Any:
        fields = as_dict(config)
        fields["data"] |= {"source": None, "sample": None}
        recipe = as_dict(method_named(config.recipes, method).replace(overrides=()))
        scoring = [fields["evaluation"][key] for key in _SCORING]
        return [fields[section] for section in _TRAINING], scoring, recipe

    return bool(essence(one) == essence(other))


def evaluate_alike(one: Config, other: Config) -> bool:
    return all(getattr(one.evaluation, key) == getattr(other.evaluation, key) for key in _SCHEDULE)
