"""Read and write the files of a work directory.

Each file is replaced atomically. A run's trace names the checkpoints that it can resume from and is
written after them, so the two agree whenever the process dies.

A monitored run's trace file may hold only its latest steps. It then names the parts that hold the
earlier ones. Those too are written first, and never change.
"""

import dataclasses
import datetime
import io
import json
import os
import re
import uuid
import warnings
import zipfile
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jaxcl.errors import InputError
from jaxcl.storage import description, files, locks, migrations
from jaxcl.storage.description import Description
from jaxcl.storage.files import AnyPath
from jaxcl.storage.locks import Lock
from jaxcl.storage.trace import Record

_CHECKPOINT = re.compile(r"step-\d+-([0-9a-f]+)(-\d+)?(\.orbax-checkpoint-tmp.*)?")
_BY_STEP = "loss", "step", "probe_correct"  # The arrays of a part.


class Workdir:
    def __init__(self, path: str | os.PathLike[str]):
        self.path = files.locate(path)

    def description(self) -> Description:
        """Read `config.json`, in the present format."""
        stored = self._stored()
        if stored is None:
            raise InputError(f"{self.path} is not a work directory: it has no config.json.")
        return stored

    def check(
        self, wanted: Description, redo: Sequence[str], accept_edits: bool = False
    ) -> Description | None:
        """Refuse to mix experiments. Return the stored description, if there is one."""
        if os.path.isfile(self.path):
            raise InputError(f"{self.path} is a file, not a folder. Choose another --workdir.")
        stored = self._stored()
        if stored is None:
            ours = "results.csv", "provenance.json", "traces", "checkpoints"
            found = [entry.name for entry in files.entries(self.path) if entry.name in ours]
            if not found:
                return None
            stored = self._stored()  # Another shard may have made all of them since the first look.
            if stored is None:
                raise InputError(
                    f"{self.path} has a {found[0]} but no config.json. Choose another --workdir."
                )
        reason = description.conflict(stored, wanted, redo, accept_edits)
        if reason:
            advice = migrations.how_to_go_on(stored, wanted, redo)
            raise InputError(f"{self.path} holds {reason}{advice}")
        return stored

    def open(
        self, wanted: Description, redo: Sequence[str] = (), accept_edits: bool = False
    ) -> None:
        """Create the directory, or add the wanted runs to those that it has."""
        with self.edit_lock():
            stored = self.check(wanted, redo, accept_edits) or wanted
            unproven = description.code_that_is("same source", stored, wanted, redo)
            if unproven:
                warnings.warn(
                    f"jaxcl or JAX has changed, so {', '.join(unproven)} could be compared only by "
                    "its source, which is the same. If it reads files or the environment as it "
                    "runs, and those have changed, use --redo.",
                    stacklevel=1,
                )
            self._set_aside(redo)
            self.write_json("config.json", description.merged(stored, wanted, redo))

    def claim(self, keys: Iterable[str]) -> Lock:
        """Make the lock for training these runs."""
        return Lock(self.path / "locks", "runs", keys)

    def edit_lock(self) -> Lock:
        """Make the lock for reading and rewriting the files that all processes share."""
        return Lock(self.path / "locks", "edit", ["json"], patient=True)

    def holders(self) -> set[str]:
        return locks.owners(self.path / "locks")

    def run_paths(self, method: str) -> list[str]:
        """List the `RunId.path` of each trace. A copy such as "seed-0 (1).npz" is not a run."""
        names = []
        for entry in files.entries(self.path / "traces" / method):
            names.append(f"{method}/{entry.name}")
            if re.fullmatch(r"[0-9a-f]{16}", entry.name):  # The runs of one swept setting.
                names += [f"{method}/{entry.name}/{file.name}" for file in files.entries(entry)]
        return [name[:-4] for name in names if re.search(r"/seed-\d+\.npz$", name)]

    def record(self, path: str) -> Record | None:
        """Read a run's whole trace. None if it has none."""
        while head := self.head(path):
            record, parts = head
            if not parts:
                return record
            try:
                pieces = [vars(self.part(record, name)) for name in parts] + [vars(record)]
                return record.replace(
                    **{key: np.concatenate([piece[key] for piece in pieces]) for key in _BY_STEP}
                )
            except InputError:
                # Its writer may have replaced the parts meanwhile.
                again = self.head(path)
                if again and again[1] == parts:
                    raise
        return None

    def head(self, path: str) -> tuple[Record, list[str]] | None:
        """Read a run's trace file alone, with the names of the parts that come before it."""
        file = self.path / "traces" / f"{path}.npz"
        content = files.read(file)
        if content is None:
            return None
        with files.decoding(file, "Remove it, and the same command repeats that run."):
            record, parts = _parsed(content)
        return (record, parts) if record.id.path == path else None

    def write_record(self, record: Record, parts: Sequence[str] = ()) -> None:
        arrays = vars(record) | ({"parts": parts} if parts else {})
        _write_arrays(self.path / "traces" / f"{record.id.path}.npz", arrays)

    def part(self, record: Record, name: str) -> Record:
        """Read a part, and return `record` with the part's steps in place of its own."""
        file = self._parts_folder(record) / name
        content = files.read(file)
        try:
            stored = _arrays(content or b"")
            return record.replace(**{key: stored[key] for key in _BY_STEP})
        except Exception as error:
            raise InputError(
                f"{file} is missing or damaged. Remove {record.id.path}.npz to give that run up."
            ) from error

    def write_part(self, record: Record, last_step: int) -> str:
        """Store `record`'s steps as a part, and return its name."""
        name = f"{last_step}-{uuid.uuid4().hex[:8]}.npz"
        _write_arrays(self._parts_folder(record) / name, {k: vars(record)[k] for k in _BY_STEP})
        return name

    def remove_parts(self, record: Record, keep: Sequence[str] = ()) -> None:
        folder = self._parts_folder(record)
        unneeded = [file for file in files.entries(folder) if file.name not in keep]
        for path in unneeded if keep else [folder]:
            files.remove(path)

    def checkpoint(self, method: str, name: str) -> AnyPath:
        return self.path / "checkpoints" / method / name

    def tidy(
        self, methods: Iterable[str], records: Callable[[], Iterable[Record]], me: str
    ) -> None:
        """Delete the checkpoints that no run needs: superseded, or left over from a kill.

        One whose writer holds a lock may be about to be named. So the order of reading matters:
        checkpoints, then locks, then traces.
        """
        found = [path for m in methods for path in files.entries(self.path / "checkpoints" / m)]
        writers = self.holders() - {me}
        needed = {(r.method, name) for r in records() for name in r.checkpoints}
        for path in found:
            ours = _CHECKPOINT.fullmatch(path.name)
            if ours and ours[1] not in writers and (path.parent.name, path.name) not in needed:
                files.remove(path)

    def write_json(self, name: str, content: Any) -> None:
        files.write(self.path / name, (json.dumps(content, indent=2) + "\n").encode())

    def _parts_folder(self, record: Record) -> AnyPath:
        return self.path / "traces" / f"{record.id.path}.parts"

    def _stored(self) -> Description | None:
        file = self.path / "config.json"
        content = files.read(file)
        if content is None:
            return None
        with files.decoding(file, "Or else it is not jaxcl's."):
            stored = json.loads(content)
            migrations.refuse_newer(stored, self.path)
            missing = {"methods", "seeds", "recipes", "data_fingerprint"} - set(stored)
            if missing:
                raise KeyError(min(missing))
            return migrations.upgraded(stored)

    def _set_aside(self, methods: Sequence[str]) -> None:
        """Move these methods' runs to a work directory of their own."""
        now = datetime.datetime.now(datetime.UTC)
        aside = self.path / "set-aside" / f"{now:%Y%m%dT%H%M%S.%fZ}"
        folders = [f"{kind}/{name}" for kind in ("traces", "checkpoints") for name in methods]
        folders = [folder for folder in folders if files.entries(self.path / folder)]
        if not folders:
            return
        for name in "config.json", "provenance.json":
            content = files.read(self.path / name)
            if content:
                files.write(aside / name, content)
        for folder in folders:
            files.move(self.path / folder, aside / folder)


def last_step_of(part: str) -> int:
    return int(part.partition("-")[0])


def _write_arrays(file: AnyPath, arrays: dict[str, Any]) -> None:
    content = io.BytesIO()
    np.savez_compressed(content, **arrays)
    files.write(file, content.getvalue())


def _arrays(content: bytes) -> dict[str, Any]:
    """Read an .npz file. `np.load` would miss damage, as it stops short of each checksum."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        # A damaged length in the archive's directory makes one entry swallow those after it.
        if any(b".npy" in entry.comment + entry.extra for entry in archive.infolist()):
            raise ValueError("its list of arrays is cut short")
        return {name[:-4]: np.load(io.BytesIO(archive.read(name))) for name in archive.namelist()}


def _parsed(content: bytes) -> tuple[Record, list[str]]:
    """Parse a trace file into its record and the names of its parts."""
    stored = _arrays(content)
    parts = stored["parts"].tolist() if "parts" in stored else []
    arrays = {f.name: stored[f.name] for f in dataclasses.fields(Record) if f.name in stored}
    values = {name: array if array.ndim else array.item() for name, array in arrays.items()}
    for name in {"models", "scalar_names", "domain_names"} & set(values):
        values[name] = tuple(values[name].tolist())
    record = Record(**values)
    if record.status != "unfinished" and not record.metric:
        # The counts are most of a trace, and mostly fit in a byte.
        smallest = np.min_scalar_type(record.probe_size.max())
        record = record.replace(probe_correct=record.probe_correct.astype(smallest))
    return record, parts
