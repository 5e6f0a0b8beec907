"""An exported model: a folder with its weights, and with a program that needs only JAX.

The weights name their program by its checksum and are written after it, so a reader gets both
files of one model whenever the writer dies.
"""

import contextlib
import functools
import hashlib
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcl.core.state import HEAD, PARTS, Head
from jaxcl.errors import InputError
from jaxcl.methods.parts.streaming_heads import AngleHead, LinearHead, MahalanobisHead, RandomHead
from jaxcl.prepare.blueprint import Blueprint
from jaxcl.serving import readers
from jaxcl.serving.predictor import Manner, Predictor, Trained, predictor_for
from jaxcl.storage import bundles, files
from jaxcl.storage.files import AnyPath
from jaxcl.utils.pytree import named

WEIGHTS = "model.safetensors"
PROGRAM = "model.jax"
_STAGED = re.compile(r"model-[0-9a-f]{16}\.jax")  # A program that is about to replace `PROGRAM`.
_REPLACING = threading.Lock()
# Their names and fields are a stored format.
_HEADS: dict[str, Any] = {
    kind.__name__: kind for kind in (Head, LinearHead, RandomHead, MahalanobisHead, AngleHead)
}


def export(
    trained: Trained,
    class_names: Sequence[str],
    folder: str | os.PathLike[str],
    origin: Any,
    manner: Manner,
    replace: bool = False,
) -> AnyPath:
    """Write a model to `folder`. `origin` is plain data that says where the model came from."""
    place = files.locate(folder)
    _check_folder(place, replace)
    params = {name: layer for name, layer in trained.weights.params.items() if name != PARTS}
    trained = trained.replace(weights=trained.weights.replace(params=params))
    with jax.enable_x64(False), _without_locations():
        program = _program(jax.device_put(trained), len(class_names))
    head = type(params[HEAD]) if HEAD in params else Head
    reader, readers_arrays = readers.stored(manner.reader)
    about = {
        "class_names": class_names,
        "blueprint": trained.blueprint.as_json(),
        "origin": origin,
        "head" if head in _HEADS.values() else "users_head": head.__qualname__,
        "program_sha256": _sha256(program),
        **manner._asdict() | {"reader": reader},
    }
    weights = bundles.packed("model", about, named(trained) | readers_arrays)
    if replace:
        _replace(place, program, weights)
    elif files.read(place / PROGRAM) in (None, program):  # An export that died can be repeated.
        _write_both(place / PROGRAM, program, weights)
    else:
        raise _taken(place, PROGRAM)
    return place


def load_model(
    path: str | os.PathLike[str], *, network: Callable[..., Any] | None = None
) -> Predictor:
    """Open the folder that `jaxcl export` or `Learner.export` wrote, or its model.safetensors.

    A network of your own runs from the folder's model.jax, unless you pass it as `network`.
    A kind of `Head` of your own always does.
    """
    place = files.locate(path)
    place = place / WEIGHTS if files.is_folder(place) else place
    about, arrays = bundles.read(place, "model")
    while True:
        try:
            return _predictor(place, about, arrays, network)
        except InputError:  # An export may have replaced the program since the weights were read.
            wanted = about["program_sha256"]
            about, arrays = bundles.read(place, "model")
            if about["program_sha256"] == wanted:
                raise


def _program(trained: Trained, classes: int) -> bytes:
    """Serialise the function from raw inputs [rows, ...] to logits, with constant weights."""
    shape = *jax.export.symbolic_shape("rows"), *trained.blueprint.shape
    x = jax.ShapeDtypeStruct(shape, trained.blueprint.dtype)

    def logits(x: Array) -> Array:
        return trained.logits(x)[:, :classes]

    def row_by_row(x: Array) -> Array:
        return lax.map(lambda row: logits(row[None])[0], x)

    lowered = functools.partial(jax.export.export, platforms=("cpu", "cuda", "tpu"))
    try:
        return bytes(lowered(jax.jit(logits))(x).serialize())
    except (TypeError, jax.errors.InconclusiveDimensionOperation):  # A user's own, with len(x).
        return bytes(lowered(jax.jit(row_by_row))(x).serialize())


@contextlib.contextmanager
def _without_locations() -> Iterator[None]:
    """Keep the names of this machine's files out of a program, which is handed to others."""
    option = "jax_traceback_in_locations_limit"
    before = jax.config.values[option]
    jax.config.update(option, 0)
    try:
        yield
    finally:
        jax.config.update(option, before)


def check_room(folder: AnyPath, name: str, replace: bool) -> None:
    """Refuse a place that is no folder, or that has this file and is to keep it."""
    if os.path.isfile(folder):
        raise InputError(f"{folder} is a file. A model is exported to a folder.")
    if not replace and files.exists(folder / name):
        raise _taken(folder, name)


def _check_folder(folder: AnyPath, replace: bool) -> None:
    """Refuse a place that cannot take a model, before the work of making one."""
    check_room(folder, WEIGHTS, replace)
    if not files.exists(folder / WEIGHTS):
        return
    if bundles.kind_of(files.read(folder / WEIGHTS) or b"") != "model":
        raise InputError(
            f"{folder / WEIGHTS} is not a model that jaxcl exported, so it is not replaced. "
            "Remove it, or choose another folder."
        )


def _replace(folder: AnyPath, program: bytes, weights: bytes) -> None:
    """Replace a model. The new program waits under another name until the weights are written."""
    with _REPLACING:
        _write_both(_staged(folder, _sha256(program)), program, weights)
        files.write(folder / PROGRAM, program)
        for file in files.entries(folder):
            if _STAGED.fullmatch(file.name):
                files.remove(file)


def _write_both(file: AnyPath, program: bytes, weights: bytes) -> None:
    """Write the program to `file` and the weights beside it, or else leave no new program."""
    was_there = files.exists(file)
    files.write(file, program)
    try:
        files.write(file.parent / WEIGHTS, weights)
    except InputError:
        if not was_there:
            with contextlib.suppress(InputError):  # The first failure is the one to report.
                files.remove(file)
        raise


def _predictor(
    place: AnyPath,
    about: dict[str, Any],
    arrays: dict[str, np.ndarray],
    network: Callable[..., Any] | None,
) -> Predictor:
    users_network = about["blueprint"]["model"]["network"]
    blueprint = Blueprint.from_json(about["blueprint"], network if users_network else None)
    manner = Manner(*(about[field] for field in Manner._fields))
    reader = readers.restored(about["reader"], arrays)
    manner = manner._replace(columns=manner.columns and tuple(manner.columns), reader=reader)
    if about["users_head"] or (users_network and network is None):
        return Predictor(
            _read_program(place.parent, about),
            blueprint.shape,
            blueprint.dtype,
            about["class_names"],
            _manner=manner,
        )
    prefix = f"weights-params-{HEAD}-"
    head = {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}
    with jax.enable_x64(False):
        weights = blueprint.network.weight_shapes.replace(frozen=blueprint.network.frozen_shapes)
        if head:
            weights = weights.with_head(_HEADS[about["head"]](**head))
        encoder = blueprint.encoder.weight_shapes if blueprint.encoder else None
        like = Trained(blueprint, encoder, weights, jnp.zeros(blueprint.classes, bool))
        trained = jax.device_put(bundles.filled(like, arrays, place))
        return predictor_for(trained, about["class_names"], manner)


class _Program:
    """A serialised function, which can be called and pickled."""

    def __init__(self, content: bytes):
        self._content = content
        self._call = jax.jit(jax.export.deserialize(bytearray(content)).call)

    def __call__(self, x: np.ndarray) -> Array:
        return self._call(x)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Program, (self._content,)


def _read_program(folder: AnyPath, about: dict[str, Any]) -> Callable[..., Any]:
    """Load the program whose checksum `about` has, or any if it has none."""
    wanted = about["program_sha256"]
    path = folder / PROGRAM
    # In this order, since the first is removed only after the second has been written.
    for file in (_staged(folder, wanted), path) if wanted else (path,):
        content = files.read(file)
        if content is not None and wanted in (None, _sha256(content)):
            with files.decoding(file):
                return _Program(content)
    code = about["users_head"] or about["blueprint"]["model"]["network"]
    remedy = "Replace it with a fresh copy."
    if not about["users_head"]:
        remedy += f" Or pass the network, as in load_model(path, network={code})."
    if content is None:
        raise InputError(f"The model has your own {code} in it, and {path} is missing. {remedy}")
    raise InputError(
        f"{path} is damaged, or is another model's: it does not match the checksum in "
        f"{WEIGHTS}. {remedy}"
    )


def _sha256(program: bytes) -> str:
    return hashlib.sha256(program).hexdigest()


def _staged(folder: AnyPath, sha256: str) -> AnyPath:
    return folder / f"model-{sha256[:16]}.jax"


def _taken(folder: AnyPath, name: str) -> InputError:
    return InputError(f"{folder} already has a {name}. Remove it, or choose another folder.")
