"""Whether the user's code is the one that a directory's runs were made with.

Its traces decide where they can be compared, and its source elsewhere. By the path of each method
or field, `source_fingerprints` has the hash of that source, and `code_fingerprints` those of its
`traces` by setting and of their `tracer`, or None for jaxcl's own code.
"""

from collections.abc import Mapping
from typing import Any, Literal


def verdict(
    stored: Mapping[str, Any], wanted: Mapping[str, Any], path: str
) -> Literal["same", "same source", "edited"]:
    """Compare the code at `path`. It is "same source" if an upgrade has changed only the traces."""
    old_source, new_source = (each["source_fingerprints"].get(path) for each in (stored, wanted))
    if path.startswith("recipes.") and not old_source and path not in stored["code_fingerprints"]:
        return "same"  # The method is new, or from format 1, which has no hashes.
    old, new = (each["code_fingerprints"].get(path) for each in (stored, wanted))
    if not (old and new):
        return "same" if old_source == new_source else "edited"
    settings = old["traces"].keys() & new["traces"].keys()
    if settings:
        is_known = all(old["traces"][each] == new["traces"][each] for each in settings)
    else:  # A network, for one, has the same trace under most settings.
        is_known = new["traces"] and set(new["traces"].values()) <= set(old["traces"].values())
    if is_known:
        return "same"
    same_tracer = old["tracer"] == new["tracer"]
    if (same_tracer and settings) or old_source != new_source:
        return "edited"
    return "same" if same_tracer else "same source"
