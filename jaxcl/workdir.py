"""The files of a work directory. `docs/results.md` describes the format.

Each file is replaced atomically. A run's trace names the checkpoint that it belongs with and is
written after it, so the two agree whenever the process dies.
"""

import dataclasses
import datetime
import io
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxcl.errors import InputError
from jaxcl.trace import Record

FORMAT_VERSION = 1


def identity(description: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that all the runs of one directory share."""
    free = "format_version", "seeds", "methods", "recipes", "checkpoint"
    return {key: value for key, value in description.items() if key not in free}


class Workdir:
    def __init__(self, path: str | os.PathLike[str]):
        if "://" in os.fspath(path):
            raise InputError(f"The work directory must be a local path, not {path}.")
        self.path = Path(os.path.expanduser(path)).absolute()

    def description(self) -> dict[str, Any]:
        """The content of `config.json`."""
        file = self.path / "config.json"
        if not os.path.isfile(file):
            raise InputError(f"{self.path} is not a work directory: it has no config.json.")
        try:
            description = json.loads(file.read_bytes())
            version = int(description["format_version"])
            if version <= FORMAT_VERSION:
                _ = description["methods"], description["seeds"], description["recipes"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{file} is damaged, or is not jaxcl's ({error!r}).") from error
        if version > FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format version {version}, and this jaxcl reads up to "
                f"{FORMAT_VERSION}. Upgrade jaxcl."
            )
        return description

    def check(self, wanted: Mapping[str, Any], redo: Sequence[str]) -> dict[str, Any] | None:
        """Refuse to mix experiments. Returns the stored description, if there is one."""
        if not os.path.isfile(self.path / "config.json"):
            if os.path.isfile(self.path):
                raise InputError(f"{self.path} is a file, not a folder. Choose another --workdir.")
            ours = "results.csv", "provenance.json", "traces", "checkpoints"
            if clash := [name for name in ours if os.path.lexists(self.path / name)]:
                raise InputError(
                    f"{self.path} has a {clash[0]} but no config.json. Choose another --workdir."
                )
            return None
        stored = self.description()
        if changes := _in_words(identity(stored), identity(wanted)):
            raise InputError(
                f"{self.path} holds another experiment: {changes}. Choose another --workdir."
            )
        for name, recipe in wanted["recipes"].items():
            changes = _in_words(stored["recipes"].get(name, recipe), recipe)
            if changes and name not in redo:
                raise InputError(
                    f"{self.path} holds runs of another {name}: {changes}. "
                    f"Choose another --workdir, or set them aside with --redo {name}."
                )
        return stored

    def open(self, wanted: Mapping[str, Any], redo: Sequence[str]) -> None:
        """Create the directory, or add the wanted seeds and methods to those that it has."""
        stored = self.check(wanted, redo) or wanted
        merged = {
            "format_version": FORMAT_VERSION,
            **wanted,
            "seeds": sorted({*stored["seeds"], *wanted["seeds"]}),
            "methods": list(dict.fromkeys([*stored["methods"], *wanted["methods"]])),
            "recipes": {**stored["recipes"], **wanted["recipes"]},
        }
        try:
            self._set_aside(redo)
            self.write_json("config.json", merged)
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.path}: {error.strerror}. Choose another --workdir."
            ) from error

    def _set_aside(self, methods: Sequence[str]) -> None:
        """Move these methods' runs to a work directory of their own."""
        now = datetime.datetime.now(datetime.UTC)
        aside = self.path / "set-aside" / f"{now:%Y%m%dT%H%M%S.%fZ}"
        for folder in (Path(kind, name) for kind in ("traces", "checkpoints") for name in methods):
            if (self.path / folder).exists():
                (aside / folder.parent).mkdir(parents=True, exist_ok=True)
                for file in self.path.glob("*.json"):
                    shutil.copyfile(file, aside / file.name)
                (self.path / folder).rename(aside / folder)

    def records(self, method: str) -> list[Record]:
        files = (self.path / "traces" / method).glob("seed-*.npz")
        records = {file: _read_record(file) for file in files}
        # A copy such as "seed-0 (1).npz" must not count as another run.
        own = [record for file, record in records.items() if file == self.path / _file(record)]
        return sorted(own, key=lambda record: record.seed)

    def write_record(self, record: Record) -> None:
        content = io.BytesIO()
        np.savez_compressed(content, **vars(record))
        self.write(_file(record), content.getvalue())

    def checkpoint(self, method: str, name: str) -> Path:
        return self.path / "checkpoints" / method / name

    def discard_checkpoint(self, method: str, name: str) -> None:
        """Delete a checkpoint that has been superseded, unless some run still needs it."""
        needed = {record.checkpoint for record in self.records(method)}
        for path in (self.path / "checkpoints" / method).iterdir():
            if path.name == name and name not in needed:
                shutil.rmtree(path)

    def write_json(self, name: str, content: Any) -> None:
        self.write(name, (json.dumps(content, indent=2) + "\n").encode())

    def write(self, name: str, content: bytes) -> None:
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
        try:
            with temporary.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def _file(record: Record) -> str:
    return f"traces/{record.method}/seed-{record.seed}.npz"


def _read_record(file: Path) -> Record:
    try:
        with np.load(file, allow_pickle=False) as stored:
            arrays = {field.name: stored[field.name] for field in dataclasses.fields(Record)}
    except Exception as error:
        raise InputError(
            f"{file} is damaged ({error}). Remove it, and the same command will repeat that run."
        ) from error
    values = {name: array if array.ndim else array.item() for name, array in arrays.items()}
    return Record(**values).replace(models=tuple(arrays["models"].tolist()))


def differences(old: Any, new: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The dotted path and both values, wherever two nested dicts differ."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from differences(old.get(key), new.get(key), f"{path}.{key}".lstrip("."))
    elif old != new:
        yield path, old, new


def _in_words(stored: Any, wanted: Any) -> str:
    return "; ".join(
        f"{path} is {json.dumps(there)} there and {json.dumps(here)} here"
        for path, there, here in differences(stored, wanted)
    )
