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
