"""Whether the user's code is the one that a directory's runs were made with.

`code_fingerprints` has an entry for each method, the network and the optimiser: None for jaxcl's
own code, or else the hashes of its `traces` by setting, of their `tracer`, and of its source.
"""

from collections.abc import Mapping
from typing import Any, Literal

Entry = dict[str, Any]


def verdict(
    stored: Mapping[str, Any], wanted: Mapping[str, Any], path: str
) -> Literal["same", "same source", "edited"]:
    """It is "same source" where an upgrade has changed the traces, and nothing shows an edit."""
    if not all(path in each["code_fingerprints"] for each in (stored, wanted)):
        old, new = (each["source_fingerprints"].get(path) for each in (stored, wanted))
        # A method may be new, or from format 1, which has no hashes.
        return "same" if old == new or (not old and path.startswith("recipes.")) else "edited"
    old, new = (each["code_fingerprints"][path] for each in (stored, wanted))
    if not (old and new):
        return "same" if old == new else "edited"
    before, now = old["traces"], new["traces"]
    if shared := before.keys() & now.keys():
        if all(before[setting] == now[setting] for setting in shared):
            return "same"
    elif now and set(now.values()) <= set(before.values()):
        return "same"
    if old["tracer"] == new["tracer"] and shared:
        return "edited"
    if old["reached"] != new["reached"]:
        return "edited"
    if old["tracer"] == new["tracer"]:  # Other settings, which may well be written in the file.
        return "same"
    return "same source" if old["files"] == new["files"] else "edited"


def merged(old: Entry | None, new: Entry | None) -> Entry | None:
    """Of the same code. The traces of other settings are kept while they can be compared."""
    if old and new and old["tracer"] == new["tracer"]:
        return new | {"traces": old["traces"] | new["traces"]}
    return new
