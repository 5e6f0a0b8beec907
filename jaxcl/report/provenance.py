"""What a work directory says of its data and of the commands that filled it."""

import json
from typing import Any

from jaxcl.results.results import Results
from jaxcl.storage import files


def provenance(results: Results) -> dict[str, Any]:
    """Read provenance.json. Empty if it is missing or damaged: a report needs only the traces."""
    try:
        stored = json.loads(files.read(results.workdir / "provenance.json") or "{}")
    except ValueError:
        return {}
    return stored if isinstance(stored, dict) else {}


def remarks(results: Results) -> list[str]:
    """List what was said of the data, and of the streams that the directory's methods met."""
    stored = provenance(results)
    data = [stored.get("data", {}), *stored.get("other_data", ())]
    notes = [note for each in data for note in each.get("notes", ())]
    for command in stored.get("commands", ()):
        by_method = command.get("notes", {})
        notes += [note for name in results.config["methods"] for note in by_method.get(name, ())]
    return list(dict.fromkeys(notes))
