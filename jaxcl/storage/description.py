"""A work directory's description, which is its `config.json`: reading, comparing and merging."""

import datetime
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxcl.storage import edits

Description = dict[str, Any]
Difference = tuple[str, Any, Any]  # A dotted path, the stored value and the wanted one.

FORMAT_VERSION = 7
SWEPT = "as swept"  # Stands for a swept field's value in a `Difference`.

# What a later command may add to, as opposed to what all the runs of a directory share.
_LISTS = "methods", "seeds", "sweep", "planned", "accepted_edits"
_MAPS = (
    *("recipes", "selected", "swept_data_fingerprints", "name_fingerprints"),
    *("source_fingerprints", "code_fingerprints", "weight_fingerprints"),
)
# The fields of `data` that only say where it is and how to read it.
_READING = (
    *("source", "image_size", "layout", "label_column", "exclude", "header", "decimal"),
    *("split", "repeats", "trust", "text_column", "encoder", "encoding"),
)
# Like recipes, they may hold the user's code.
CODE_FIELDS = "model.network", "optimizer.transform", "optimizer.schedule", "augmentation.transform"
_BUILT_IN_CODE = {"optimizer.transform": ("adam", "muon"), "optimizer.schedule": ("cosine",)}


def completed(given: Description) -> Description:
    """Add the bookkeeping keys that a description lacks, as for a new directory."""
    return {
        "first_format": FORMAT_VERSION,
        **given,
        "format_version": FORMAT_VERSION,
        **{key: list(given.get(key, ())) for key in _LISTS},
        **{key: dict(given.get(key, {})) for key in _MAPS},
        "own_data": bool(given.get("own_data")),
        "redos": int(given.get("redos", 0)),
    }


def is_monitored(description: Mapping[str, Any]) -> bool:
    """Tell whether `jaxcl.Monitor` recorded the runs. Then no data, model or setting is stored."""
    return "monitor" in description


def identity(description: Mapping[str, Any]) -> Description:
    """Return the settings that all runs of one directory share, except where they are swept."""
    about = "format_version", "first_format", "data_fingerprint", "own_data", "redos"
    free = "checkpoint", *about, *_LISTS, *_MAPS
    return {key: value for key, value in description.items() if key not in free}


def overrides_in(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config fields that a stored method sets for itself, by path."""
    pairs = recipe.get("overrides")
    return dict(pairs) if isinstance(pairs, list) else {}  # A dict is a part of that name.


def stand_in(recipe: Mapping[str, Any], model: Mapping[str, Any]) -> str | None:
    """Name the streaming head that runs in a method's place, if one does."""
    head = recipe.get("on_frozen_features")
    if not head:
        return None
    fields = {f"model.{key}": value for key, value in model.items()} | overrides_in(recipe)
    is_frozen = fields["model.tuning"] == "head" or fields["model.name"] == "linear"
    return head if is_frozen else None


def code_paths(methods: Sequence[str]) -> list[str]:
    """List the paths at which a config with these methods may hold the user's code."""
    return [*CODE_FIELDS, *(f"recipes.{name}" for name in methods)]


def is_code(path: str, stored: Any) -> bool:
    """Tell whether a stored value only names a function, which the user must give again."""
    return path in CODE_FIELDS and stored not in (None, *_BUILT_IN_CODE.get(path, ()))


def swept_fields(description: Mapping[str, Any]) -> list[str]:
    return list(dict.fromkeys(path for axis in description["sweep"] for path in axis["values"]))


def data_fingerprints(description: Description) -> set[str]:
    swept = description["swept_data_fingerprints"].values()
    return {description["data_fingerprint"], *swept} - {None}


def conflict(
    stored: Description, wanted: Description, redo: Sequence[str], accept_edits: bool = False
) -> str | None:
    """Say why the wanted runs cannot join the stored ones, with the remedy. None if they can."""
    if is_monitored(stored) or is_monitored(wanted):
        return _conflict_with_monitor(stored, wanted)
    shared = shared_differences(stored, wanted)
    if shared:
        return f"another experiment: {_in_words(shared)}. Choose another --workdir."
    if wanted["own_data"] and not _is_same_data(stored, wanted):  # A path may hold anything by now.
        return (
            "runs on other settings of data, so nothing shows that it is the same data. "
            "Keep one of the earlier values in the sweep, or choose another --workdir."
        )
    for name, changes in method_differences(stored, wanted, redo).items():
        if changes:
            return f"runs of another {name}: {_in_words(changes)}. {_remedy([name])}"
    edited = code_that_is("edited", stored, wanted, redo)
    if edited and not accept_edits:
        return (
            f"runs from before the source code of {edited[0].removeprefix('recipes.')} changed. "
            f"{_remedy(_users_of(edited[0], stored))} If the edit cannot change a result, or you "
            "have only upgraded jaxcl, go on with --accept-edits."
        )
    return None


def shared_differences(stored: Description, wanted: Description) -> list[Difference]:
    """Compare the settings and the data that all runs share.

    A setting is free to differ if the network gets the same inputs either way.
    """
    free = set()
    if _is_same_data(stored, wanted):
        free = {f"data.{key}" for key in _READING} - set(swept_fields(stored))
    if "int32" not in (stored["model"]["input_dtype"], wanted["model"]["input_dtype"]):
        free.add("model.input_dtype")  # None and "float" both normalise.
    old_data, new_data = common_fingerprints(stored, wanted)
    found = differences(identity(stored) | old_data, identity(wanted) | new_data)
    return [change for change in found if ".".join(change[0].split(".")[:2]) not in free]


def method_differences(
    stored: Description, wanted: Description, redo: Sequence[str]
) -> dict[str, list[Difference]]:
    """Compare each method that both descriptions have and that is not redone."""
    swept = {*swept_fields(stored), *swept_fields(wanted)}
    found = {}
    for name, recipe in wanted["recipes"].items():
        if name in stored["recipes"] and name not in redo:
            paths = list(overrides_in(stored["recipes"][name]) | overrides_in(recipe))
            old, new = (_in_effect(each, name, paths, swept) for each in (stored, wanted))
            found[name] = list(differences(old, new)) or order_differences(old, new)
    return found


def order_differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Difference]:
    """Compare the order of two stored methods' parts, in which their hooks run."""
    there, here = _part_names(old), _part_names(new)
    is_reordered = there != here and set(there) == set(here)
    return [("the order of the parts", there, here)] if is_reordered else []


def common_fingerprints(stored: Description, wanted: Description) -> tuple[Description, ...]:
    """Return each description's hashes of the data, names and weights that both have hashed."""
    old, new = map(_named_fingerprints, (stored, wanted))
    return tuple({key: each[key] for key in old if key in new} for each in (old, new))


def differences(old: Any, new: Any, path: str = "") -> Iterator[Difference]:
    """Yield the dotted path and both values, wherever two nested dicts differ."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(old.get(key), new.get(key), f"{path}.{key}".lstrip("."))
    elif old != new:
        yield path, old, new


def code_that_is(
    verdict: str, stored: Description, wanted: Description, redo: Sequence[str]
) -> list[str]:
    """List the paths with this `edits.verdict`, except where all their runs are redone."""
    kept = [p for p in code_paths(wanted["methods"]) if not set(_users_of(p, stored)) <= set(redo)]
    return [path for path in kept if edits.verdict(stored, wanted, path) == verdict]


def merged(stored: Description, wanted: Description, redo: Sequence[str] = ()) -> Description:
    """Add the wanted methods, seeds and axes to `stored`, and drop what is redone."""
    code = dict(wanted["code_fingerprints"])
    for path in code_that_is("same", stored, wanted, redo):
        old, new = stored["code_fingerprints"].get(path), code.get(path)
        if old and new and old["tracer"] == new["tracer"]:  # Older traces can still be compared.
            code[path] = new | {"traces": old["traces"] | new["traces"]}
    wanted = wanted | {"code_fingerprints": code}
    accepted = code_that_is("edited", stored, wanted, redo)
    if accepted:
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        wanted["accepted_edits"] = [{"time": now, "code": accepted}]
    kept: Description = stored | {
        "source_fingerprints": _without(
            stored["source_fingerprints"], code_paths(wanted["methods"])
        ),
        "selected": _without(stored["selected"], redo),
        "planned": [grid for grid in stored["planned"] if grid["method"] not in redo],
    }
    choices = kept["selected"] | wanted["selected"]
    return {
        **wanted,
        **{key: kept[key] + [new for new in wanted[key] if new not in kept[key]] for key in _LISTS},
        **{key: kept[key] | wanted[key] for key in _MAPS},
        "selected": {name: own for name, own in choices.items() if own is not None},
        "seeds": sorted({*stored["seeds"], *wanted["seeds"]}),
        "data_fingerprint": wanted["data_fingerprint"] or stored["data_fingerprint"],
        "first_format": stored["first_format"],
        "redos": stored["redos"] + bool(redo),
    }


def _conflict_with_monitor(stored: Description, wanted: Description) -> str | None:
    together = "`jaxcl report` takes both directories."
    if not is_monitored(wanted):
        return f"runs that jaxcl.Monitor recorded. Choose another --workdir: {together}"
    if not is_monitored(stored):
        return f"jaxcl's own runs. Give the Monitor another directory: {together}"
    metrics = [each["monitor"].get("metric", "accuracy") for each in (stored, wanted)]
    if metrics[0] != metrics[1]:
        return f"runs scored by {metrics[0]}, and not {metrics[1]}. Choose another directory."
    for kind, there, here in differences(stored["monitor"], wanted["monitor"]):
        odd = min(set(there) ^ set(here), key=str)
        return (
            f"runs whose probe has other {kind}: {odd!r} is only "
            f"{'there' if odd in there else 'here'}. Choose another directory."
        )
    return None


def _is_same_data(stored: Description, wanted: Description) -> bool:
    old, new = common_fingerprints(stored, wanted)
    return old == new and any(key.startswith("data_fingerprint") for key in old)


def _named_fingerprints(description: Description) -> dict[str, str]:
    """Return the hashes of data, names and weights, by what a message calls them."""
    named = {"data_fingerprint": description["data_fingerprint"]}
    for setting, value in description["swept_data_fingerprints"].items():
        named[f"data_fingerprint with {setting}"] = value
    for setting, value in description["name_fingerprints"].items():
        named[f"the hash of class and domain names{setting and f' with {setting}'}"] = value
    for source, value in description["weight_fingerprints"].items():
        named[f"the hash of the weights {source}"] = value
    return {name: value for name, value in named.items() if value}


def _in_effect(config: Description, method: str, paths: list[str], swept: set[str]) -> Description:
    """Return a method's recipe, with the value that it runs with for each of the config `paths`."""
    settings = dict(config["recipes"][method])
    overrides = overrides_in(settings)
    if overrides:
        del settings["overrides"]
    for path in paths:
        section, field = path.split(".")
        settings[path] = SWEPT if path in swept else config[section][field]
    return settings | overrides


def _part_names(recipe: Mapping[str, Any]) -> list[str]:
    pieces = (name for name, own in recipe.items() if isinstance(own, dict) and "kind" in own)
    return [name for name in pieces if name != "teacher"]


def _users_of(path: str, stored: Description) -> list[str]:
    return stored["methods"] if path in CODE_FIELDS else [path.removeprefix("recipes.")]


def _without(entries: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if key not in keys}


def _in_words(changes: Sequence[Difference]) -> str:
    return "; ".join(
        f"{path} is {json.dumps(there)} there and {json.dumps(here)} here"
        for path, there, here in changes
    )


def _remedy(methods: Sequence[str]) -> str:
    return f"Choose another --workdir, or set them aside with --redo {','.join(methods)}."
