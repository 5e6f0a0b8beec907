"""The files that a directory's monitored runs share: config, provenance and results.csv."""

import datetime
import importlib.metadata
import itertools
import json
import platform
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from jaxcl.data.labels import natural_key
from jaxcl.errors import InputError
from jaxcl.monitor.scoring import Scorer
from jaxcl.results import metrics
from jaxcl.results.results import Results
from jaxcl.storage import files
from jaxcl.storage.description import FORMAT_VERSION, Description, completed
from jaxcl.storage.locks import Lock
from jaxcl.storage.trace import Measure, Record, RunId, Trace
from jaxcl.storage.workdir import Workdir
from jaxcl.utils.text import csv_text

_BLOCK_ACCURACIES = 2**20


def stored_labels(workdir: Workdir) -> dict[str, list[Any]]:
    """Return the `classes` and `domains` of the directory's monitored runs, if it has any."""
    return (workdir._stored() or {}).get("monitor", {})


def stored_domains(workdir: Workdir, own: RunId) -> tuple[str, ...]:
    """Return the domains that another run of the directory has scores for, if one does."""
    methods = (workdir._stored() or {}).get("methods", ())
    paths = (path for method in methods for path in workdir.run_paths(method) if path != own.path)
    heads = (found[0] for found in map(workdir.head, paths) if found)
    return next((head.domain_names for head in heads if len(head.baseline)), ())


def describe(scorer: Scorer | Measure, method: str, seed: int) -> Description:
    """Return the config.json of a directory with only this run."""
    labels: dict[str, Any] = {"classes": [], "domains": []}
    if isinstance(scorer, Measure):
        labels["metric"] = scorer._asdict()
    else:
        labels = {"classes": scorer.classes, "domains": scorer.domains}
    runs = {"methods": [method], "seeds": [seed], "recipes": {}, "data_fingerprint": None}
    return completed({"format_version": FORMAT_VERSION, "monitor": labels, **runs})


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
            lines = [Results(workdir.path, config, [])._columns]
            for method in config["methods"]:
                paths = sorted(workdir.run_paths(method), key=natural_key)  # By seed.
                lines += [list(row.values()) for p in paths for row in _rows(workdir, config, p)]
            files.write(workdir.path / "results.csv", csv_text(lines).encode())
    except InputError as error:
        warnings.warn(f"results.csv was not brought up to date: {error}", stacklevel=1)


def _rows(workdir: Workdir, config: Description, path: str) -> list[dict[str, Any]]:
    """Return a run's row if it has ended. Unlike `jaxcl.load`, this holds one file at a time."""
    found = workdir.head(path)
    if found is None:
        return []
    head, parts = found
    if head.metric and head.status == "done":  # Its trace is small.
        return Results(workdir.path, config, [workdir.record(path) or head]).rows
    # `at_chance` reads the last evaluation, which may lie in a part.
    backwards = itertools.chain([head], (workdir.part(head, name) for name in reversed(parts)))
    record = next((piece for piece in backwards if len(piece.step)), head)
    results = Results(workdir.path, config, [record])
    if parts and head.status == "done":
        pieces = itertools.chain((workdir.part(head, name) for name in parts), [head])
        results._computed[record, head.models[0]] = metrics.compute(_blocks(pieces))
    return results.rows


def _blocks(pieces: Iterable[Record]) -> Iterator[Trace]:
    """Cut a run into traces so short that the training process stays small."""
    for piece in pieces:
        size = max(_BLOCK_ACCURACIES // (len(piece.probe_size) + len(piece.task_end)), 1)
        for first in range(0, len(piece.step), size):
            rows = slice(first, first + size)
            block = piece.replace(step=piece.step[rows], probe_correct=piece.probe_correct[rows])
            yield block.trace(block.models[0])


def _version() -> str | None:
    try:
        return importlib.metadata.version("jaxcl")
    except importlib.metadata.PackageNotFoundError:
        return None
