"""The two files of an exported model, written so that a reader gets both of one model."""

import contextlib
import hashlib
import os
import re
import threading

from jaxcl.errors import InputError
from jaxcl.serving import bundles
from jaxcl.storage import files
from jaxcl.storage.files import AnyPath

WEIGHTS, PROGRAM = "model.safetensors", "model.jax"
_STAGED = re.compile(r"model-[0-9a-f]{16}\.jax")
_REPLACING = threading.Lock()


def checksum(program: bytes) -> str:
    return hashlib.sha256(program).hexdigest()


def check(folder: AnyPath, replace: bool) -> None:
    """Refuse a place that cannot take a model, before the work of making one."""
    if os.path.isfile(folder):
        raise InputError(f"{folder} is a file. A model is exported to a folder.")
    if not files.exists(folder / WEIGHTS):
        return
    if not replace:
        raise _taken(folder / WEIGHTS)
    if bundles.kind_of(files.read(folder / WEIGHTS) or b"") != "model":
        raise InputError(
            f"{folder / WEIGHTS} is not a model that jaxcl exported, so it is not replaced. "
            "Remove it, or choose another folder."
        )


def create(folder: AnyPath, program: bytes, weights: bytes) -> None:
    """The weights come last, and until they do, the same export can be repeated."""
    if files.read(folder / PROGRAM) not in (None, program):
        raise _taken(folder / PROGRAM)
    _write_both(folder / PROGRAM, program, folder / WEIGHTS, weights)


def replace(folder: AnyPath, program: bytes, weights: bytes) -> None:
    """Writing the weights is the one moment at which the model changes.

    They name their program by its checksum. The old one keeps its place until then, and the new
    one waits under another name, so each is there whenever the process dies.
    """
    with _REPLACING:
        _write_both(_staged(folder, checksum(program)), program, folder / WEIGHTS, weights)
        files.write(folder / PROGRAM, program)
        with files.writing(folder):
            for file in files.entries(folder):
                if _STAGED.fullmatch(file.name):
                    files.remove(file)


def read_program(folder: AnyPath, sha256: str | None) -> bytes | None:
    """The program with this checksum, if the folder has it. Older models name none."""
    if sha256 is None:
        return files.read(folder / PROGRAM)
    # In this order, since the first is removed only after the second has been written.
    for file in _staged(folder, sha256), folder / PROGRAM:
        if (content := files.read(file)) is not None and checksum(content) == sha256:
            return content
    return None


def _write_both(first: AnyPath, program: bytes, second: AnyPath, weights: bytes) -> None:
    """If the weights cannot be written, no new program is left."""
    was_there = files.exists(first)
    files.write(first, program)
    try:
        files.write(second, weights)
    except InputError:
        if not was_there:
            with contextlib.suppress(Exception):  # The first failure is the one to report.
                files.remove(first)
        raise


def _staged(folder: AnyPath, sha256: str) -> AnyPath:
    return folder / f"model-{sha256[:16]}.jax"


def _taken(file: AnyPath) -> InputError:
    return InputError(
        f"{file.parent} already has a {file.name}. Remove it, or choose another folder."
    )
