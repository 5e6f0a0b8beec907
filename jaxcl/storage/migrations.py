"""Bring what an older format stored up to the present one, so that other code knows only that.

Traces need nothing here: the arrays that older ones lack have defaults in `Record`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxcl.errors import InputError
from jaxcl.storage import description
from jaxcl.storage.description import FORMAT_VERSION, Description

# The config fields that each format added, with the values that older runs had in effect.
_ADDED: dict[int, dict[str, dict[str, Any]]] = {
    2: {
        "stream": {"class_order": "natural"},
        "compute": {"dtype": "float32", "matmul_precision": "highest"},
    },
    3: {
        "data": {"image_size": None, "channels": None},
        "stream": {
            **dict.fromkeys(("first_task_classes", "classes_per_task", "task_classes")),
            "scenario": "classes",
            "visits": 1,
            "domain_order": "natural",
            "rotation": 9.0,
            "blur": 0.0,
        },
        "augmentation": {"crop_padding": 0, "flip": False},
        "evaluation": {"task_incremental": False, "probe_per_class": None},
    },
    4: {
        "stream": {"first_task_epochs": None, "run": 0},
        "model": {"weights": None, "latent_layer": None},
        "memory": {"dtype": "float32"},
        "optimizer": {"later_learning_rate": None},
        "evaluation": {"probe": "held_out", "test_every": 1},
    },
    5: {
        "model": {"network": None},
        "optimizer": {"transform": None},
        "evaluation": {"gradients": False, "logits": False, "dense_steps": None},
    },
    6: {
        "stream": {"disjoint": 0.5},
        "optimizer": {"schedule": None},
        "memory": {"per_class": None},
        "evaluation": {"last_pass_only": False},
        "model": {
            "tuning": "all",
            "lora_rank": 8,
            "prompts": 10,
            "prompt_length": 5,
            "prompts_used": 5,
            **dict.fromkeys(("frozen", "image_size", "crop", "mean", "std", "cosine_scale")),
        },
        "augmentation": {
            **{"resized_crop": None, "color_jitter": 0.0, "grayscale": 0.0},
            **{"rand_augment": 0, "magnitude": 9, "transform": None},
        },
    },
    7: {
        "data": {
            **dict.fromkeys(("layout", "label_column", "exclude", "header", "decimal", "encoding")),
            **dict.fromkeys(("split", "repeats", "trust", "sample", "text_column", "encoder")),
        },
        "stream": {"drop_last": False},
        "evaluation": {"loss": False},
        "model": {"prompt_init": "wide", "attention_heads": None, "input_dtype": None},
        "optimizer": {"base_batch_size": None},
    },
}
# The same for a method, and for its parts. A part is known by its name and by the fields that it
# had, so that subclasses count too. Format 6 stored None for what are now these defaults.
_SWITCHES = "serve_ema", "nearest_mean", "augment", "store_early"
_ADDED_TO_METHODS = {"repeats": 1, **dict.fromkeys(_SWITCHES, False)}
_ASYMMETRIC = {"new_weight": 0.5, "replay_weight": 0.5, "keep_unseen": False}
_ADDED_TO_PARTS: dict[str, tuple[set[str], dict[str, Any]]] = {
    "rand_augment": ({"operations", "magnitude"}, {"recolor": True}),
    "discriminant": ({"shrinkage", "window", "momentum"}, {"share": None}),
    "contrast": ({"temperature", "resized_crop"}, {"one_pass": False}),
    "interference": ({"candidates"}, {"other_classes": False}),
    "cross_entropy": (set(_ASYMMETRIC), _ASYMMETRIC),
}
# The same for the header of each kind of bundle.
_NO_TALLY = {"arrived": (), "agreed": ()}
_ADDED_TO_HEADERS: dict[str, dict[str, Any]] = {
    "model": {
        **dict.fromkeys(("layout", "columns", "users_head", "temperature", "program_sha256")),
        **dict.fromkeys(("reader", "label_type", "threshold")),
        "head": "Head",
    },
    "learner": {
        **dict.fromkeys(("layout", "columns", "served", "probe_names", "waiting_names")),
        **dict.fromkeys(("reader", "label_type")),
        **_NO_TALLY,
        "policy": {},
    },
}
# What `steady`, `scr` and `l2p` did before format 7, in fields that no command could then set.
_FORMER = {
    "rand_augment.recolor": True,
    "discriminant.share": None,
    "contrast.one_pass": False,
    "means.distance": "cosine",
    "on_frozen_features": "ranpac",
    "model.prompt_init": "wide",
    "optimizer.base_batch_size": None,
}
# A command could set this one, so it goes back only as a part of `steady`'s former head.
_FORMER_SHRINKAGE = "discriminant.shrinkage", 0.5, 0.2
_EXACT_ENCODER = {"exact_encoder": True}  # What holds wherever the field was not stored.
# Each with its former default, and today's.
_COMPUTE = {"matmul_precision": ("highest", "default"), "exact_encoder": (True, False)}
# The fields in which a shipped experiment or method has changed. A refusal gives their flags.
_CHANGED = (
    *_FORMER,
    "discriminant.shrinkage",
    "stream.drop_last",
    "augmentation.crop_padding",
    "augmentation.flip",
    "optimizer.learning_rate",
)


def refuse_newer(stored: Mapping[str, Any], place: object) -> None:
    """Raise `InputError` if a later jaxcl wrote this description or header."""
    if int(stored["format_version"]) > FORMAT_VERSION:
        raise InputError(
            f"{place} has format version {stored['format_version']}, and this jaxcl reads up to "
            f"{FORMAT_VERSION}. Upgrade jaxcl."
        )


def upgraded(stored: Description) -> Description:
    """Return the content of a `config.json` in the present format."""
    version = int(stored["format_version"])
    new = description.completed({"first_format": version, **stored})
    if description.is_monitored(new):
        return new
    new["compute"] = _EXACT_ENCODER | new.get("compute", {})
    for later in range(min(version + 1, FORMAT_VERSION), FORMAT_VERSION + 1):
        for section, fields in _ADDED[later].items():
            new[section] = fields | new.get(section, {})
    if version >= 7:
        return new
    new["recipes"] = {name: _upgraded_recipe(old) for name, old in new["recipes"].items()}
    # Of format 6's three hashes of the source, only that of the files can still be computed.
    entries = new["code_fingerprints"].items()
    new["source_fingerprints"] |= {path: entry["files"] for path, entry in entries if entry}
    is_swept = "data.train_per_class" in description.swept_fields(new)
    if new["own_data"] and (is_swept or new["data"]["train_per_class"]):
        new["data"]["sample"] = "first"
    return new


def _upgraded_recipe(stored: Description) -> Description:
    recipe: Description = _ADDED_TO_METHODS | stored
    for name, (known_by, added) in _ADDED_TO_PARTS.items():
        part = recipe.get(name, {})
        # That class once had no fields to be known by.
        if known_by <= part.keys() or part.get("kind") == "AsymmetricCrossEntropy":
            recipe[name] = part | {key: added[key] for key in added if part.get(key) is None}
    overrides = description.overrides_in(recipe)
    if "key_pull" in recipe and overrides:
        overrides |= {"model.prompt_init": "wide", "optimizer.base_batch_size": None}
        recipe["overrides"] = sorted(map(list, overrides.items()))
    return recipe


def as_begun(stored: Description, wanted: Description, redo: Sequence[str]) -> dict[str, Any]:
    """Find the settings, by path, with which runs stored before format 7 go on as they began."""
    if stored["first_format"] >= 7 or description.is_monitored(stored):
        return {}
    settings: dict[str, Any] = {}
    if stored["data"]["sample"] == "first" and wanted["data"]["sample"] is None:
        settings["data.sample"] = "first"
    for field, (former, present) in _COMPUTE.items():
        if (stored["compute"][field], wanted["compute"][field]) == (former, present):
            settings[f"compute.{field}"] = former
    for name, changes in description.method_differences(stored, wanted, redo).items():
        is_steadys = ("discriminant.share", None, 0.11) in changes
        for path, there, here in changes:
            shrinks_less = is_steadys and (path, there, here) == _FORMER_SHRINKAGE
            if (path, there) in _FORMER.items() or shrinks_less:
                settings[f"recipes.{name}.{path}"] = there
    return settings


def how_to_go_on(stored: Description, wanted: Description, redo: Sequence[str]) -> str:
    """Return a sentence to add to a refusal that changed defaults explain, or else ""."""
    if description.is_monitored(stored) or description.is_monitored(wanted):
        return ""
    old_data, new_data = description.common_fingerprints(stored, wanted)
    if stored["first_format"] < 7 and stored["own_data"] and old_data != new_data:
        return (
            " If the files are the same, the stored runs had their repeats and, for a pretrained "
            "network, smaller images: go on with --config.data.repeats=keep, or with "
            "--config.data.image_size set to the side in provenance.json. CHANGELOG.md lists "
            "the few files that were misread, whose runs cannot go on."
        )
    found = [("", change) for change in description.shared_differences(stored, wanted)]
    for name, changes in description.method_differences(stored, wanted, redo).items():
        found += [(f"recipes.{name}.", change) for change in changes]
    flags = []
    for prefix, (path, there, _) in found:
        if path not in _CHANGED or there == description.SWEPT:
            return ""
        flags.append(f"--config.{prefix}{path}={there}")
    return f" The stored runs go on as they began with {' '.join(flags)}" if flags else ""


def upgraded_header(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the header of an exported model or a saved learner, with every present key."""
    header = _ADDED_TO_HEADERS[stored["kind"]] | stored
    blueprint = header["blueprint"]
    header["blueprint"] = blueprint | {"compute": _EXACT_ENCODER | blueprint["compute"]}
    if header["kind"] == "learner":
        header["config"] = upgraded(header["config"])
        if header["served"]:
            header["served"] = _NO_TALLY | header["served"]
    return header


def upgraded_data(stored: dict[str, Any], state: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Return a data set's entry in `provenance.json`, with every present key.

    Before format 5, only the memory in a run's `state` tells what type the inputs had.
    """
    has_bytes = "memory-rows-x" in state and state["memory-rows-x"].dtype == np.uint8
    dtype = "uint8" if has_bytes else "float32"
    return {"dtype": dtype, "crc32": None, "text_columns": ()} | stored


def stored_leaf(arrays: Mapping[str, Any], name: str) -> Any:
    """Return an array of a state, or None. Older files have a part's once, for both models."""
    return arrays.get(name, arrays.get(name.replace(".ema", "")))


def has_checksums(checkpoint: str) -> bool:
    """Tell by a checkpoint's name whether it has checksums. Format 1's is shorter, and has none."""
    return checkpoint.count("-") > 2
