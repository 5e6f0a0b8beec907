"""An exported model: a folder with its weights, and with a program that needs only JAX."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcl.core.state import HEAD, PARTS, Head
from jaxcl.data.column_names import Names
from jaxcl.data.files import reading
from jaxcl.errors import InputError
from jaxcl.methods.parts.streaming_heads import LinearHead, MahalanobisHead, RandomHead
from jaxcl.prepare.blueprint import Blueprint
from jaxcl.serving import bundles, model_folder
from jaxcl.serving.model_folder import PROGRAM, WEIGHTS
from jaxcl.serving.predictor import Predictor, Trained, serving
from jaxcl.storage import files
from jaxcl.storage.files import AnyPath

# Their names and fields are a stored format.
_HEADS: dict[str, Any] = {
    kind.__name__: kind for kind in (Head, LinearHead, RandomHead, MahalanobisHead)
}


def export(
    trained: Trained,
    class_names: Sequence[str],
    folder: str | os.PathLike[str],
    origin: Any,
    columns: Names = None,
    temperature: float | None = None,
    replace: bool = False,
) -> AnyPath:
    """`origin` is plain data that says where the model came from."""
    place = files.locate(folder)
    model_folder.check(place, replace)
    params = {name: layer for name, layer in trained.weights.params.items() if name != PARTS}
    trained = trained.replace(weights=trained.weights.replace(params=params))
    about = {"class_names": class_names, "blueprint": trained.blueprint.as_json(), "origin": origin}
    with jax.enable_x64(False), _without_locations():
        program = _program(jax.device_put(trained), len(class_names))
    kind = type(params[HEAD]) if HEAD in params else Head
    about["head" if kind in _HEADS.values() else "users_head"] = kind.__qualname__
    about |= {"columns": columns, "program_sha256": model_folder.checksum(program)}
    about["temperature"] = temperature
    write = model_folder.replace if replace else model_folder.create
    write(place, program, bundles.packed("model", about, trained))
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
            wanted = about.get("program_sha256")
            about, arrays = bundles.read(place, "model")
            if about.get("program_sha256") == wanted:
                raise


def _predictor(
    place: AnyPath,
    about: dict[str, Any],
    arrays: dict[str, np.ndarray],
    network: Callable[..., Any] | None,
) -> Predictor:
    users = about["blueprint"]["model"]["network"]
    blueprint = Blueprint.from_json(about["blueprint"], network if users else None)
    names, columns = about["class_names"], about.get("columns")
    temperature = about.get("temperature")
    if about.get("users_head") or (users and network is None):
        function = _deserialised(place, about)
        return Predictor(
            function,
            blueprint.shape,
            blueprint.dtype,
            names,
            columns=columns,
            _temperature=temperature,
        )
    with jax.enable_x64(False):
        weights = blueprint.network.weight_shapes.replace(frozen=blueprint.network.frozen_shapes)
        prefix = f"weights-params-{HEAD}-"
        if fields := {n.removeprefix(prefix): a for n, a in arrays.items() if n.startswith(prefix)}:
            weights = weights.with_head(_HEADS[about.get("head", "Head")](**fields))
        frozen = blueprint.encoder.weight_shapes if blueprint.encoder else None
        like = Trained(blueprint, frozen, weights, jnp.zeros(blueprint.classes, bool))
        trained = jax.device_put(bundles.filled(like, arrays, place))
        return serving(trained, names, columns, temperature)


@contextlib.contextmanager
def _without_locations() -> Iterator[None]:
    """A program is handed to others, and would name the files of this machine."""
    option = "jax_traceback_in_locations_limit"
    before = jax.config.values[option]
    jax.config.update(option, 0)
    try:
        yield
    finally:
        jax.config.update(option, before)


def _program(trained: Trained, classes: int) -> bytes:
    """From any number of raw inputs to logits, with the weights as constants."""
    blueprint = trained.blueprint
    x = jax.ShapeDtypeStruct(
        (*jax.export.symbolic_shape("rows"), *blueprint.shape), blueprint.dtype
    )

    def logits(x: Array) -> Array:
        return trained.logits(x)[:, :classes]

    def row_by_row(x: Array) -> Array:
        return lax.map(lambda row: logits(row[None])[0], x)

    lowered = functools.partial(jax.export.export, platforms=("cpu", "cuda", "tpu"))
    try:
        return bytes(lowered(jax.jit(logits))(x).serialize())
    except (TypeError, jax.errors.InconclusiveDimensionOperation):  # A user's own, with len(x).
        return bytes(lowered(jax.jit(row_by_row))(x).serialize())


def _deserialised(place: AnyPath, about: dict[str, Any]) -> Callable[..., Any]:
    """The program that belongs to the weights at `place`."""
    code = about.get("users_head") or about["blueprint"]["model"]["network"]
    remedy = "Replace it with a fresh copy."
    if not about.get("users_head"):
        remedy += f" Or pass the network, as in load_model(path, network={code})."
    path = place.parent / PROGRAM
    if (content := model_folder.read_program(place.parent, about.get("program_sha256"))) is None:
        if not files.exists(path):
            raise InputError(
                f"The model has your own {code} in it, and {path} is missing. {remedy}"
            )
        raise InputError(
            f"{path} is damaged, or is another model's: it does not match the checksum in "
            f"{WEIGHTS}. {remedy}"
        )
    with reading(str(path)):
        return jax.jit(jax.export.deserialize(bytearray(content)).call)
