"""The commands that make a directory's runs again."""

import shlex
from collections.abc import Iterator
from typing import Any

from jaxcl.report.scene import provenance
from jaxcl.results import Results
from jaxcl.storage.description import CODE_FIELDS, Description, differences, identity

_BASE = "digits"


def commands(results: Results) -> list[str]:
    """As they were typed or, for runs made from Python, as the config implies."""
    typed = [entry.get("arguments") for entry in provenance(results).get("commands", [])]
    if typed and all(typed):
        return list(dict.fromkeys(shlex.join(["jaxcl", *arguments]) for arguments in typed))
    config = results.config
    flags, beyond = list(_flags(config)), list(_beyond_flags(config))
    note = [f"# It lacks what no flag can say: {', '.join(beyond)}."] * bool(beyond)
    return [*note, shlex.join(["jaxcl", "run", "--config", _BASE, *flags])]


def _flags(config: Description) -> Iterator[str]:
    # These import JAX, which takes seconds that most reports can do without.
    from jaxcl.config.fields import as_dict
    from jaxcl.config.loading import load_config
    from jaxcl.methods.recipes import BUILT_IN

    base = as_dict(load_config(_BASE))
    shipped = {name: as_dict(BUILT_IN[name]()) for name in config["recipes"] if name in BUILT_IN}
    own = {name: config["recipes"][name] for name in shipped}
    wanted = {key: value for key, value in identity(config).items() if key in base}
    changes = differences({key: base[key] for key in wanted}, wanted)
    for path, _, value in [*changes, *differences(shipped, own, "recipes")]:
        if path not in CODE_FIELDS and not isinstance(value, dict):
            yield f"--config.{path}={_typed(value)}"
    yield f"--methods={','.join(config['methods'])}"
    yield f"--seeds={_typed(config['seeds'])}"
    for axis in filter(_is_plain, config["sweep"]):
        yield from (f"--sweep={path}={_typed(values)}" for path, values in axis["values"].items())
    yield from {f"--select={choice['metric']}" for choice in config["selected"].values()}


def _beyond_flags(config: Description) -> Iterator[str]:
    from jaxcl.methods.recipes import BUILT_IN

    own = [f"recipes.{name}" for name in config["methods"] if name not in BUILT_IN]
    coded = [path for path in CODE_FIELDS if config[path.split(".")[0]][path.split(".")[1]]]
    yield from dict.fromkeys([*own, *coded, *config["source_fingerprints"]])
    if config["own_data"]:
        yield "your data, unless data.source is its path"
    if not all(map(_is_plain, config["sweep"])):
        yield "axes that are joint, or for some methods only"


def _is_plain(axis: dict[str, Any]) -> bool:
    return len(axis["values"]) == 1 and not axis["methods"]


def _typed(value: Any) -> str:
    if not isinstance(value, list):
        return str(value)
    return ("/" if any(isinstance(item, list) for item in value) else ",").join(map(_typed, value))
