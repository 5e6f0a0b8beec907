"""Save and restore states as Orbax checkpoints: named arrays, with one row per run, not pickled.

Orbax is imported late, since that takes seconds and reading results does not need it.
"""

import contextlib
import json
import logging
import os
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxcl.errors import InputError
from jaxcl.storage import bundles, files, migrations
from jaxcl.storage.files import AnyPath
from jaxcl.utils.pytree import Tree, named

# Written last. Orbax cannot tell a damaged file from a failure to reach it, and misses some damage.
_CHECKSUMS = "checksums.json"


class DamagedCheckpoint(Exception):
    """The checkpoint is missing, cut short or altered."""


def save(path: AnyPath, states: Tree) -> None:
    """Write a tree of NumPy arrays [runs, ...]. A failure leaves nothing behind."""
    import orbax.checkpoint as ocp

    arrays = named(states)
    if jax.process_index() > 0:
        arrays = jax.tree.map(_as_replica, arrays)
    try:
        with files.writing(path), _local_folder(path) as local:
            with _failing_quietly(), _checkpointer() as checkpointer:
                checkpointer.save(local, args=ocp.args.PyTreeSave(arrays))
            written = [file.relative_to(local) for file in local.rglob("*") if file.is_file()]
            checksums = {name.as_posix(): _checksum(local / name, sync=True) for name in written}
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
    """Read the states in these rows, each with the structure, shapes and types of `like`."""
    stored = read(path)
    remedy = f" Use --redo {path.parent.name} to set these runs aside and start them again."
    states = ({name: array[row] for name, array in stored.items()} for row in rows)
    return [bundles.filled(like, state, f"the checkpoint {path}", remedy) for state in states]


def read(path: AnyPath) -> dict[str, np.ndarray]:
    """Read all arrays [runs, ...] by name.

    Only proven damage raises `DamagedCheckpoint`, since falling back discards steps.
    """
    import orbax.checkpoint as ocp

    try:
        with _local_folder(path) as local, _checkpointer() as checkpointer:
            if local != path:
                files.copy(path, local)
            if migrations.has_checksums(path.name):
                _verify(local)
            names = checkpointer.metadata(local).item_metadata.tree
            on_host = dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray))
            return checkpointer.restore(local, args=ocp.args.PyTreeRestore(restore_args=on_host))
    except (DamagedCheckpoint, MemoryError):
        raise
    except Exception as error:
        reason = str(error).partition("\n")[0][:200]
        raise InputError(
            f"Cannot resume from {path} ({type(error).__name__}: {reason}). If that lasts, use "
            f"--redo {path.parent.name} to set these runs aside and start them again."
        ) from error


def _checkpointer() -> Any:
    """Make a checkpointer that waits for no other host, as each saves its own runs."""
    import orbax.checkpoint as ocp

    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    handlers = ocp.type_handlers
    own_replica = handlers.ArrayHandler(
        primary_host=me, replica_id=None, use_replica_parallel=False
    )
    registry = handlers.create_type_handler_registry(
        (np.ndarray, handlers.NumpyHandler(deepcopy_host_arrays=False)), (jax.Array, own_replica)
    )
    handler = ocp.PyTreeCheckpointHandler(
        multiprocessing_options=alone, type_handler_registry=registry
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _as_replica(array: np.ndarray) -> jax.Array:
    """Present an array as this host's replica of one that it shares with process 0.

    On other hosts than that, Orbax skips NumPy arrays and refuses local JAX arrays. Nothing is
    sent, and nothing takes an accelerator's memory.
    """
    mesh = Mesh([jax.local_devices()[0], jax.local_devices(process_index=0)[0]], "hosts")
    sharding = NamedSharding(mesh, PartitionSpec(), memory_kind="pinned_host")
    return jax.make_array_from_callback(array.shape, sharding, lambda _: array)


@contextlib.contextmanager
def _failing_quietly() -> Iterator[None]:
    """Hide the traceback that Orbax prints for each write that it abandons, as on a full disk."""
    report = sys.unraisablehook

    def report_others(event: Any) -> None:
        if str(event.exc_value) != "Event loop is closed":
            report(event)

    def is_no_error(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR

    sys.unraisablehook = report_others
    logging.getLogger("absl").addFilter(is_no_error)
    try:
        yield
    except Exception:
        time.sleep(1)  # For those writes to end, which Orbax does not wait for.
        raise
    finally:
        sys.unraisablehook = report
        logging.getLogger("absl").removeFilter(is_no_error)


@contextlib.contextmanager
def _local_folder(path: AnyPath) -> Iterator[Path]:
    """Yield `path` if Orbax can be trusted with it, and else a temporary folder.

    Orbax reads [brackets] as a pattern and silently leaves the checkpoint incomplete, takes /gs/x
    for a bucket, and reaches buckets with clients and credentials other than fsspec's.
    """
    if isinstance(path, Path) and "[" not in str(path) and str(epath.Path(path)) == str(path):
        yield path
    else:
        with tempfile.TemporaryDirectory() as staging:
            yield Path(staging, "state")


def _verify(folder: Path) -> None:
    name = _CHECKSUMS
    try:
        for name, checksum in json.loads((folder / _CHECKSUMS).read_bytes()).items():
            if _checksum(folder / name) != checksum:
                raise DamagedCheckpoint(f"{name} is cut short or altered")
    except (FileNotFoundError, ValueError) as error:
        raise DamagedCheckpoint(f"{name} is missing or unreadable") from error


def _checksum(file: Path, sync: bool = False) -> int:
    """Compute a file's CRC-32. With `sync`, also wait until the file is on the disk."""
    crc = 0
    with file.open("r+b" if sync else "rb") as content:
        while block := content.read(2**24):
            crc = zlib.crc32(block, crc)
        if sync:
            os.fsync(content.fileno())
    return crc
