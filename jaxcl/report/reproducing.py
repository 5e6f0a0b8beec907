"""The commands that make a directory's runs again."""

import shlex
from typing import Any

from jaxcl.report.provenance import provenance
from jaxcl.results.results import Results
from jaxcl.storage import description
from jaxcl.storage.description import Description, differences, identity, is_code, overrides_in

_BASE = "digits"


def commands(results: Results) -> list[str]:
    """As they were typed or, for runs made from Python, as the config implies."""
    if description.is_monitored(results.config):
        return ["# jaxcl.Monitor recorded these runs. Only their own training loop can make them."]
    typed = [entry.get("arguments") for entry in provenance(results).get("commands", [])]
    if typed and all(typed):
        return list(dict.fromkeys(shlex.join(["jaxcl", *arguments]) for arguments in typed))
    config = results.config
    (fields, coded), (axes, joint) = _fields(config), _axes(config)
    flags = [f"--config.{path}={_typed(value)}" for path, value in fields.items()]
    flags += [f"--{key}={_typed(config[key])}" for key in ("methods", "seeds")]
    flags += [f"--sweep={path}={_typed(values)}" for path, values in axes.items()]
    flags += {f"--select={choice['metric']}" for choice in config["selected"].values()}
    beyond = [*coded, *(f"the sweep of {path}" for path in joint)]
    if config["own_data"]:
        beyond.append("your data, unless data.source is its path")
    note = f"# It lacks what no flag can say: {', '.join(dict.fromkeys(beyond))}."
    command = shlex.join(["jaxcl", "run", "--config", _BASE, *flags])
    return [note, command] if beyond else [command]


def _fields(config: Description) -> tuple[dict[str, Any], list[str]]:
    """Those that differ from the base's: the values, and the paths of those that are code."""
    # These import JAX, which takes seconds that most reports can do without.
    from jaxcl.config.fields import as_dict
    from jaxcl.config.loading import load_config
    from jaxcl.methods.recipes import BUILT_IN

    base = as_dict(load_config(_BASE))
    shared = [key for key in identity(config) if key in base]
    ours, theirs = ({key: each[key] for key in shared} for each in (base, config))
    fields = {path: value for path, _, value in differences(ours, theirs)}
    coded = list(config["source_fingerprints"])
    for name, recipe in config["recipes"].items():
        shipped = as_dict(BUILT_IN[name]()) if name in BUILT_IN else {}
        overrides = overrides_in(recipe).items()
        fields |= {
            f"recipes.{name}.{p}": v
            for p, v in overrides
            if (p, v) not in overrides_in(shipped).items()
        }
        changes = list(
            differences(
                shipped, recipe | {"overrides": shipped.get("overrides")}, f"recipes.{name}"
            )
        )
        if any(path.endswith(".kind") or dict in map(type, values) for path, *values in changes):
            coded.append(f"recipes.{name}")
        else:
            fields |= {path: value for path, _, value in changes}
    coded += [p for p, value in fields.items() if is_code(".".join(p.split(".")[-2:]), value)]
    return {path: value for path, value in fields.items() if path not in coded}, coded


def _axes(config: Description) -> tuple[dict[str, list[Any]], list[str]]:
    """The values of each field that `--sweep` can say, and the other swept fields."""
    axes: dict[str, list[Any]] = {}
    others = []
    for axis in config["sweep"]:
        for path, values in axis["values"].items():
            if len(axis["values"]) > 1 or axis["methods"] or any("," in _typed(v) for v in values):
                others.append(path)
            else:
                axes[path] = list(dict.fromkeys([*axes.get(path, ()), *map(_typed, values)]))
    return axes, others


def _typed(value: Any) -> str:
    if not isinstance(value, list):
        return str(value)
    return ("/" if any(isinstance(item, list) for item in value) else ",").join(map(_typed, value))
