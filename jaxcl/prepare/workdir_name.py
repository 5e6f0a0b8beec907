"""The default work directory of a config. The same command must always find the same one."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from jaxcl.config import axes
from jaxcl.config.fields import as_dict
from jaxcl.config.schema import Config
from jaxcl.data import sources
from jaxcl.methods.recipes import BUILT_IN
from jaxcl.storage.description import Description, differences, identity


def default_workdir(config: Config, description: Description) -> Path:
    """Name a directory by what differs from the defaults, so that a new field renames nothing.

    Methods of the user's own do not count: adding one should not repeat the baselines. Nor do
    the values on an axis, which like seeds only choose among runs.
    """
    redefined = {name: method for name, method in config.recipes.items() if name in BUILT_IN}
    changes = [
        *differences(identity(as_dict(Config())), identity(description)),
        *differences(as_dict({name: BUILT_IN[name]() for name in redefined}), as_dict(redefined)),
    ]
    fields: dict[str, Any] = {path: value for path, _, value in changes}
    shared = [axis for axis in config.sweep if BUILT_IN.keys() & (axis.methods or BUILT_IN)]
    swept = {p for axis in shared for p in axis.values if axes.owner(p) in (None, *BUILT_IN)}
    if swept:
        fields["sweep"] = sorted(swept)
    if not any(path.startswith("data.") for path in swept):
        fields["data_fingerprint"] = description["data_fingerprint"]
    name = str(config.data.source)
    if sources.is_own(config.data):  # However its path is spelt, and wherever it lies.
        name = Path(os.path.abspath(name)).stem
        fields["data.source"] = None
    name = re.sub(r"\W+", "_", name).strip("_")[:40] or "data"
    digest = hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:8]
    words = name, "online" if config.stream.online else "", "sweep" if swept else "", digest
    return Path("runs", "-".join(filter(None, words)))
