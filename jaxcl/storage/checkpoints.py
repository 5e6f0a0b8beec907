"""Save and restore states as Orbax checkpoints: named arrays, with one row per run, not pickled.

Orbax is imported late, since that takes seconds and reading results does not need it.
"""

import asyncio
import contextlib
import json
import os
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath

from jaxcl.errors import InputError
from jaxcl.storage import files
from jaxcl.storage.files import AnyPath
from jaxcl.utils.pytree import Tree, named, stored_leaf

# Written last. Orbax cannot tell a damaged file from a failure to reach it, and misses some damage.
_CHECKSUMS = "checksums.json"


class Damaged(Exception):
    """The checkpoint is missing, cut short or altered."""


def save(path: AnyPath, states: Tree) -> None:
    """Write stacked NumPy states. A failure leaves nothing behind."""
    try:
        with files.writing(path), _within_reach(path) as local:
            with _checkpointer() as checkpointer:
                checkpointer.save(local, named(states))
            checksums = {name: _checksum(local / name, sync=True) for name in _names(local)}
            if local != path:
                files.copy(local, path)
            files.write(path / _CHECKSUMS, json.dumps(checksums).encode())
    except InputError:
        with contextlib.suppress(Exception):
            for partial in files.entries(path.parent):
                if partial.name.partition(".")[0] == path.name:  # Orbax adds a suffix until done.
                    files.remove(partial)
        raise


def restore(path: AnyPath, like: Tree, rows: Sequence[int]) -> list[Tree]:
    """The states in these rows, each with the structure, shapes and types of `like`."""
    stored = read(path)
    wanted, structure = named(like), jax.tree.structure(like)
    stored = {name: stored_leaf(stored, name) for name in wanted}
    for name, leaf in wanted.items():
        found = stored.get(name)
        if found is None or (found.shape[1:], found.dtype) != (leaf.shape, leaf.dtype):
            raise InputError(
                f"Cannot resume from {path}: its {name} does not fit this method and network. "
                f"Use --redo {path.parent.name} to set these runs aside and start them again."
            )
    return [jax.tree.unflatten(structure, [stored[name][row] for name in wanted]) for row in rows]


def read(path: AnyPath) -> dict[str, np.ndarray]:
    """Read all arrays. Only proven damage raises `Damaged`, since falling back discards steps."""
    try:
        with _within_reach(path) as local:
            if local != path:
                files.copy(path, local)
            if path.name.count("-") > 2:  # Format 1's names are shorter, and it has no checksums.
                _verify(local)
            with _checkpointer() as checkpointer:
                return {name: np.asarray(a) for name, a in checkpointer.restore(local).items()}
    except (Damaged, MemoryError):
        raise
    except Exception as error:
        reason = str(error).partition("\n")[0][:200]
        raise InputError(
            f"Cannot resume from {path} ({type(error).__name__}: {reason}). If that lasts, use "
            f"--redo {path.parent.name} to set these runs aside and start them again."
        ) from error


def _verify(folder: Path) -> None:
    name = _CHECKSUMS
    try:
        for name, checksum in json.loads((folder / _CHECKSUMS).read_bytes()).items():
            if _checksum(folder / name) != checksum:
                raise Damaged(f"{name} is cut short or altered")
    except (FileNotFoundError, ValueError) as error:
        raise Damaged(f"{name} is missing or unreadable") from error


def _checkpointer() -> Any:
    """Each host saves its own runs in its own time, and must not wait for the others."""
    import orbax.checkpoint as ocp
    import tensorstore

    handlers, me = ocp.type_handlers, ocp.multihost.process_index()

    class OwnArrays(handlers.NumpyHandler):  # type: ignore[name-defined]
        """Orbax's own handler takes NumPy arrays for copies of process 0's, so on other hosts it
        writes nothing. And on a full disk its abandoned writes print pages of tracebacks."""

        async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
            writes = map(self._write, values, infos)
            for outcome in await asyncio.gather(*writes, return_exceptions=True):
                if outcome is not None:
                    raise outcome
            return []

        async def _write(self, value: np.ndarray, info: Any) -> None:
            spec = handlers.get_json_tspec_write(
                info, True, value.shape, value.shape, value.dtype, me, arg=ocp.SaveArgs()
            )
            store = await tensorstore.open(spec, create=True, context=info.ts_context)
            await store.write(value, can_reference_source_data_indefinitely=True)

    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    registry = handlers.create_type_handler_registry(
        (np.ndarray, OwnArrays()), (jax.Array, handlers.get_type_handler(jax.Array))
    )
    handler = ocp.PyTreeCheckpointHandler(
        multiprocessing_options=alone, type_handler_registry=registry
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


@contextlib.contextmanager
def _within_reach(path: AnyPath) -> Iterator[Path]:
    """`path` if Orbax can be trusted with it, and else a temporary folder.

    Orbax reads [brackets] as a pattern and silently leaves the checkpoint incomplete, takes /gs/x
    for a bucket, and reaches buckets with clients and credentials other than fsspec's.
    """
    if isinstance(path, Path) and "[" not in str(path) and str(epath.Path(path)) == str(path):
        yield path
    else:
        with tempfile.TemporaryDirectory() as staging:
            yield Path(staging, "state")


def _names(folder: Path) -> list[str]:
    return [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]


def _checksum(file: Path, sync: bool = False) -> int:
    crc = 0
    with file.open("r+b" if sync else "rb") as content:
        while block := content.read(2**24):
            crc = zlib.crc32(block, crc)
        if sync:
            os.fsync(content.fileno())
    return crc
