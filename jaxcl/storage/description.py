"""The content of `config.json`: bringing it up to date, comparing it and adding to it."""

import datetime
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxcl.storage import edits

Description = dict[str, Any]
Difference = tuple[str, Any, Any]  # A dotted path, the stored value and the wanted one.

FORMAT_VERSION = 7

# What a later command may add to, as opposed to what all the runs of a directory share.
_LISTS = "methods", "seeds", "sweep", "planned", "accepted_edits"
_MAPS = (
    *("recipes", "selected", "swept_data_fingerprints", "name_fingerprints"),
    *("source_fingerprints", "code_fingerprints", "weight_fingerprints"),
)
_READING = (
    *("image_size", "layout", "label_column", "exclude", "header", "decimal"),
    *("split", "repeats", "trust"),
)
_SWEPT = "as swept"
# Like recipes, they may hold the user's code.
CODE_FIELDS = "model.network", "optimizer.transform", "optimizer.schedule", "augmentation.transform"
_BUILT_IN_CODE = {"optimizer.transform": ("adam", "muon"), "optimizer.schedule": ("cosine",)}

# The fields that each format added, with the values that older runs had in effect.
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
            **{
                "tuning": "all",
                "lora_rank": 8,
                "prompts": 10,
                "prompt_length": 5,
                "prompts_used": 5,
            },
            **dict.fromkeys(("frozen", "image_size", "crop", "mean", "std", "cosine_scale")),
        },
        "augmentation": {
            **{"resized_crop": None, "color_jitter": 0.0, "grayscale": 0.0},
            **{"rand_augment": 0, "magnitude": 9, "transform": None},
        },
    },
    7: {
        "stream": {"drop_last": False},
        "model": {"prompt_init": "wide"},
        "optimizer": {"base_batch_size": None},
    },
}
_ADDED_TO_RECIPES: dict[int, dict[str, Any]] = {
    5: {"repeats": 1}
    | dict.fromkeys(("serve_ema", "nearest_mean", "augment", "store_early"), False)
}
# What `steady`, `scr` and `l2p` did before format 7, in fields that no command could then set.
_FORMER = {
    "rand_augment.recolor": True,
    "contrast.one_pass": False,
    "model.prompt_init": "wide",
    "optimizer.base_batch_size": None,
}
# The fields in which a shipped experiment or method has changed. A refusal gives their flags.
_CHANGED = (
    *_FORMER,
    "stream.drop_last",
    "augmentation.crop_padding",
    "augmentation.flip",
    "optimizer.learning_rate",
)


def upgraded(stored: Description) -> Description:
    """In the present format."""
    for version in range(int(stored["format_version"]) + 1, FORMAT_VERSION + 1):
        stored = stored | {key: stored.get(key, {}) | new for key, new in _ADDED[version].items()}
        recipes = {name: _upgraded_recipe(old, version) for name, old in stored["recipes"].items()}
        stored |= {"recipes": recipes}
        if version == 7 and stored.get("own_data") and _has_few_per_class(stored):
            stored |= {"data": stored["data"] | {"sample": "first"}}
    return {
        "first_format": int(stored["format_version"]),
        **stored,
        "format_version": FORMAT_VERSION,
        **{key: list(stored.get(key, ())) for key in _LISTS},
        **{key: dict(stored.get(key, {})) for key in _MAPS},
        "own_data": bool(stored.get("own_data")),
        "redos": int(stored.get("redos", 0)),
    }


def _has_few_per_class(stored: Description) -> bool:
    return bool(stored["data"]["train_per_class"]) or "data.train_per_class" in swept_fields(stored)


def _upgraded_recipe(recipe: Description, version: int) -> Description:
    recipe = recipe | _ADDED_TO_RECIPES.get(version, {})
    if version != 7:
        return recipe
    # A part is known by its name and its fields, so that subclasses count too.
    if {"operations", "magnitude"} <= set(recipe.get("rand_augment", ())):
        recipe["rand_augment"] = recipe["rand_augment"] | {"recolor": True}
    if {"temperature", "resized_crop"} <= set(recipe.get("contrast", ())):
        recipe["contrast"] = recipe["contrast"] | {"one_pass": False}
    if "key_pull" in recipe and (overrides := overrides_in(recipe)):
        overrides |= {"model.prompt_init": "wide", "optimizer.base_batch_size": None}
        recipe["overrides"] = sorted(map(list, overrides.items()))
    return recipe


def as_begun(stored: Description, wanted: Description, redo: Sequence[str]) -> dict[str, Any]:
    """Find the settings, by path, with which runs stored before format 7 go on as they began."""
    if stored["first_format"] >= 7 or is_monitored(stored):
        return {}
    was_first = stored["data"].get("sample") == "first" and wanted["data"]["sample"] is None
    return ({"data.sample": "first"} if was_first else {}) | {
        f"recipes.{name}.{path}": there
        for name in wanted["recipes"]
        if name not in redo
        for path, there, _ in _recipe_differences(stored, wanted, name)
        if (path, there) in _FORMER.items()
    }


def is_monitored(description: Mapping[str, Any]) -> bool:
    """Whether `jaxcl.Monitor` recorded the runs. Then no data, model or other setting is stored."""
    return "monitor" in description


def identity(description: Mapping[str, Any]) -> Description:
    """The settings that all the runs of one directory share, except where they are swept."""
    about = "format_version", "first_format", "data_fingerprint", "own_data", "redos"
    free = "checkpoint", *about, *_LISTS, *_MAPS
    return {key: value for key, value in description.items() if key not in free}


def overrides_in(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """What a stored method sets for itself, by path. An older one may have a part of that name."""
    return dict(pairs) if isinstance(pairs := recipe.get("overrides"), list) else {}


def stand_in(recipe: Mapping[str, Any], model: Mapping[str, Any]) -> str | None:
    """The streaming head that runs in a method's place, if one does."""
    if not (head := recipe.get("on_frozen_features")):
        return None
    fields = {f"model.{key}": value for key, value in model.items()} | overrides_in(recipe)
    frozen = fields["model.tuning"] == "head" or fields["model.name"] == "linear"
    return head if frozen else None


def is_code(path: str, stored: Any) -> bool:
    """Whether a stored value only names a function, which must be given again."""
    return path in CODE_FIELDS and stored not in (None, *_BUILT_IN_CODE.get(path, ()))


def swept_fields(description: Mapping[str, Any]) -> list[str]:
    return list(dict.fromkeys(path for axis in description["sweep"] for path in axis["values"]))


def conflict(
    stored: Description, wanted: Description, redo: Sequence[str], accept_edits: bool = False
) -> str | None:
    """Why the wanted runs cannot join the stored ones, with the remedy."""
    if is_monitored(stored) or is_monitored(wanted):
        return _conflict_with_monitor(stored, wanted)
    data = [_named_fingerprints(description) for description in (stored, wanted)]
    old, new = ({key: each[key] for key in data[0].keys() & data[1].keys()} for each in data)
    if old.get("data_fingerprint", "there") == new.get("data_fingerprint", "here"):
        # The same data may have moved, or be named by another path.
        stored = stored | {"data": stored["data"] | {"source": wanted["data"]["source"]}}
    if old == new and any("data_fingerprint" in key for key in old):
        # Settings that only say how to read it do not make it other data.
        free = (key for key in _READING if f"data.{key}" not in swept_fields(stored))
        stored = stored | {"data": stored["data"] | {key: wanted["data"][key] for key in free}}
    dtype = wanted["model"]["input_dtype"]
    if {stored["model"].get("input_dtype"), dtype} == {None, "float"}:  # Both normalise.
        stored = stored | {"model": stored["model"] | {"input_dtype": dtype}}
    shared = list(differences(identity(stored) | old, identity(wanted) | new))
    own = {n: _recipe_differences(stored, wanted, n) for n in wanted["recipes"] if n not in redo}
    go_on = _flags_to_go_on(shared, own)
    if stored["first_format"] < 7 and stored["own_data"] and old != new:
        go_on = (
            " If the files are the same, the stored runs had their repeats and, for a pretrained "
            "network, smaller images: go on with --config.data.repeats=keep, or with "
            "--config.data.image_size set to the side in provenance.json."
        )
    if shared:
        return f"another experiment: {_in_words(shared)}. Choose another --workdir.{go_on}"
    if wanted["own_data"] and not any(
        "data_fingerprint" in key for key in old
    ):  # A path may hold anything by now.
        return (
            "runs on other settings of data, so nothing shows that it is the same data. "
            "Keep one of the earlier values in the sweep, or choose another --workdir."
        )
    for name, changes in own.items():
        if changes:
            return f"runs of another {name}: {_in_words(changes)}. {_remedy([name])}{go_on}"
    for path in () if accept_edits else code_that_is("edited", stored, wanted, redo):
        return (
            f"runs from before the source code of {path.removeprefix('recipes.')} changed. "
            f"{_remedy(_users_of(path, stored))} If the edit cannot change a result, go on with "
            "--accept-edits."
        )
    return None


def _recipe_differences(stored: Description, wanted: Description, name: str) -> list[Difference]:
    """Compare a method in both. Where it does not override a field, it has the shared value."""
    if name not in stored["recipes"]:
        return []
    paths = overrides_in(stored["recipes"][name]) | overrides_in(wanted["recipes"][name])
    swept = {*swept_fields(stored), *swept_fields(wanted)}

    def in_effect(description: Description) -> Description:
        def shared(path: str) -> Any:
            section, field = path.split(".")
            return _SWEPT if path in swept else description[section][field]

        recipe = description["recipes"][name]
        own = overrides_in(recipe)
        rest = {key: value for key, value in recipe.items() if key != "overrides" or not own}
        return rest | {path: shared(path) for path in paths} | own

    return list(differences(in_effect(stored), in_effect(wanted)))


def _flags_to_go_on(shared: list[Difference], own: Mapping[str, list[Difference]]) -> str:
    """Name the flags that remove these differences, if all are in fields of `_CHANGED`."""
    by_prefix = {"": shared} | {f"recipes.{name}.": changes for name, changes in own.items()}
    found = [(prefix, *each) for prefix, changes in by_prefix.items() for each in changes]
    if any(path not in _CHANGED or there == _SWEPT for _, path, there, _ in found):
        return ""
    flags = " ".join(f"--config.{prefix}{path}={there}" for prefix, path, there, _ in found)
    return f" The stored runs go on as they began with {flags}"


def _conflict_with_monitor(stored: Description, wanted: Description) -> str | None:
    together = "`jaxcl report` takes both directories."
    if not is_monitored(wanted):
        return f"runs that jaxcl.Monitor recorded. Choose another --workdir: {together}"
    if not is_monitored(stored):
        return f"jaxcl's own runs. Give the Monitor another directory: {together}"
    for kind, there, here in differences(stored["monitor"], wanted["monitor"]):
        odd = min(set(there) ^ set(here), key=str)
        return (
            f"runs whose probe has other {kind}: {odd!r} is only "
            f"{'there' if odd in there else 'here'}. Choose another directory."
        )
    return None


def code_that_is(
    verdict: str, stored: Description, wanted: Description, redo: Sequence[str]
) -> list[str]:
    """The paths with this `edits.verdict`, among those that runs which are kept have used."""
    kept = [path for path in _code_paths(wanted) if not set(_users_of(path, stored)) <= set(redo)]
    return [path for path in kept if edits.verdict(stored, wanted, path) == verdict]


def merged(stored: Description, wanted: Description, redo: Sequence[str] = ()) -> Description:
    """`stored` with the wanted methods, seeds and axes added, and without what is redone."""
    hashes, replaced = stored["source_fingerprints"], _code_paths(wanted)
    code = {
        path: edits.merged(stored["code_fingerprints"].get(path), wanted["code_fingerprints"][path])
        for path in code_that_is("same", stored, wanted, redo)
        if path in wanted["code_fingerprints"]
    }
    wanted = wanted | {"code_fingerprints": wanted["code_fingerprints"] | code}
    if accepted := code_that_is("edited", stored, wanted, redo):
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        wanted |= {"accepted_edits": [{"time": now, "code": accepted}]}
    stored = stored | {
        "source_fingerprints": {
            path: entry for path, entry in hashes.items() if path not in replaced
        },
        "planned": [grid for grid in stored["planned"] if grid["method"] not in redo],
        "selected": {name: entry for name, entry in stored["selected"].items() if name not in redo},
    }
    return {
        **wanted,
        **{k: [*stored[k], *(item for item in wanted[k] if item not in stored[k])] for k in _LISTS},
        **{key: stored[key] | wanted[key] for key in _MAPS},
        "seeds": sorted({*stored["seeds"], *wanted["seeds"]}),
        "data_fingerprint": wanted["data_fingerprint"] or stored["data_fingerprint"],
        "first_format": stored["first_format"],
        "redos": stored["redos"] + bool(redo),
    }


def differences(old: Any, new: Any, path: str = "") -> Iterator[Difference]:
    """The dotted path and both values, wherever two nested dicts differ."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from differences(old.get(key), new.get(key), f"{path}.{key}".lstrip("."))
    elif old != new:
        yield path, old, new


def _code_paths(description: Description) -> list[str]:
    return [*CODE_FIELDS, *(f"recipes.{name}" for name in description["methods"])]


def _users_of(path: str, stored: Description) -> list[str]:
    return stored["methods"] if path in CODE_FIELDS else [path.removeprefix("recipes.")]


def data_fingerprints(description: Description) -> set[str]:
    swept = description["swept_data_fingerprints"].values()
    return {description["data_fingerprint"], *swept} - {None}


def _named_fingerprints(description: Description) -> dict[str, str]:
    swept = description["swept_data_fingerprints"].items()
    named = {f"data_fingerprint with {setting}": value for setting, value in swept}
    for setting, value in description["name_fingerprints"].items():
        named[f"the hash of class and domain names{setting and f' with {setting}'}"] = value
    for source, value in description["weight_fingerprints"].items():
        named[f"the hash of the weights {source}"] = value
    named["data_fingerprint"] = description["data_fingerprint"]
    return {name: value for name, value in named.items() if value}


def _in_words(changes: Sequence[Difference]) -> str:
    return "; ".join(
        f"{path} is {json.dumps(there)} there and {json.dumps(here)} here"
        for path, there, here in changes
    )


def _remedy(methods: Sequence[str]) -> str:
    return f"Choose another --workdir, or set them aside with --redo {','.join(methods)}."
