"""The files that a directory's monitored runs share: config, provenance and results.csv."""

import datetime
import importlib.metadata
import itertools
import json
import platform
import warnings
from collections.abc import Iterator
from typing import Any

from jaxcl.errors import InputError
from jaxcl.monitor import long_runs
from jaxcl.monitor.scoring import Scorer
from jaxcl.monitor.tasks import MODEL
from jaxcl.results.results import Results
from jaxcl.storage import files
from jaxcl.storage.description import FORMAT_VERSION, Description, upgraded
from jaxcl.storage.locks import Lock
from jaxcl.storage.workdir import Workdir
from jaxcl.utils.text import csv_text


def stored_labels(workdir: Workdir) -> dict[str, list[Any]]:
    """Return the `classes` and `domains` of the directory's monitored runs, if it has any."""
    return (workdir._stored() or {}).get("monitor", {})


def describe(scorer: Scorer, method: str, seed: int) -> Description:
    """The config.json of a directory with only this run."""
    return upgraded(
        {
            "format_version": FORMAT_VERSION,
            "monitor": {"classes": scorer.classes, "domains": scorer.domains},
            "methods": [method],
            "seeds": [seed],
            "recipes": {},
            "data_fingerprint": None,
        }
    )


def register(workdir: Workdir, wanted: Description, resume_at: int | None) -> None:
    """Add the run that `wanted` describes to config.json and provenance.json."""
    workdir.open(wanted)
    command = {
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "runs": {wanted["methods"][0]: wanted["seeds"]},
        "resume_at": resume_at,
        "versions": {"python": platform.python_version(), "jaxcl": _version()},
        "host": platform.node(),
    }
    data = {
        "class_names": list(map(str, wanted["monitor"]["classes"])),
        "domain_names": list(map(str, wanted["monitor"]["domains"])),
    }
    file = workdir.path / "provenance.json"
    with workdir.edit_lock():
        content = files.read(file) or b'{"commands": []}'
        try:
            commands = [*json.loads(content)["commands"], command]
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{file} is damaged ({error!r}). Move it away to go on.") from error
        workdir.write_json(file.name, {"data": data, "commands": commands})


def write_csv(workdir: Workdir) -> None:
    """Rewrite results.csv. A failure is a warning, as the caller's own trace is safe by now."""
    try:
        # A lock of its own: with long runs this takes seconds, and need not keep one from opening.
        with Lock(workdir.path / "locks", "table", ["results.csv"], patient=True):
            config = workdir.description()
            columns = Results(workdir.path, config, [])._columns
            lines = [list(row.values()) for row in _rows(workdir, config)]
            files.write(workdir.path / "results.csv", csv_text([columns, *lines]).encode())
    except InputError as error:
        warnings.warn(f"results.csv was not brought up to date: {error}", stacklevel=1)


def _rows(workdir: Workdir, config: Description) -> Iterator[dict[str, Any]]:
    """Those of `jaxcl.load`, with no more than one file of one run in memory."""
    for method in config["methods"]:
        rows = [row for path in workdir.run_paths(method) for row in _row(workdir, config, path)]
        yield from sorted(rows, key=lambda row: row["seed"])


def _row(workdir: Workdir, config: Description, path: str) -> list[dict[str, Any]]:
    """A run's row, if it has ended."""
    if (found := workdir.head(path)) is None:
        return []
    head, parts = found
    pieces = itertools.chain((workdir.part(head, name) for name in parts), [head])
    # `at_chance` reads the last evaluation, which may lie in a part.
    latest = itertools.chain([head], (workdir.part(head, name) for name in reversed(parts)))
    record = next((piece for piece in latest if len(piece.step)), head)
    results = Results(workdir.path, config, [record])
    if parts and head.status == "done":
        results._computed[record, MODEL] = long_runs.compute(head, pieces)
    return results.rows


def _version() -> str | None:
    try:
        return importlib.metadata.version("jaxcl")
    except importlib.metadata.PackageNotFoundError:
        return None
