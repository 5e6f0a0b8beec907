"""The `model` section joined with a stream and with any pretrained weights."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcl.config import hashing
from jaxcl.config.fields import as_dict
from jaxcl.config.schema import Compute
from jaxcl.core.state import FrozenParams, Weights, by_name, overlaid
from jaxcl.data.inputs import Inputs, Lazy, blocks
from jaxcl.errors import InputError
from jaxcl.kernels.normalisation import portable
from jaxcl.models.freezing import partition
from jaxcl.models.network import Network
from jaxcl.models.pretrained import Pretrained, transformers
from jaxcl.models.resizing import Resize
from jaxcl.models.settings import Model
from jaxcl.prepare.blueprint import Blueprint
from jaxcl.prepare.latent_cache import Latents
from jaxcl.prepare.model_checks import check_blueprint
from jaxcl.prepare.preflight import naming_the_line
from jaxcl.streams import domains
from jaxcl.streams.stream import TaskStream
from jaxcl.utils.pytree import Tree, dotted

_ID_LIMIT = 2**24  # From here on, two whole numbers share a float32.


class GivenWeights(NamedTuple):
    """Pretrained weights, by what becomes of them."""

    encoder: Weights | None = None  # They run once for each example.
    frozen: FrozenParams | None = None  # They run in each step, and never change.
    initial: Weights = Weights({}, {})  # They are trained.


class PreparedModel(NamedTuple):
    network: Network
    stream: TaskStream  # With any `latents` for its inputs.
    given: GivenWeights
    pretrained: Pretrained | None
    inputs: Inputs  # For training, as the first layer is given them.
    latents: Latents | None = None
    encoder_code: str = ""  # A hash of the user's code that computes the latents.


def prepare_model(
    model: Model, compute: Compute, stream: TaskStream, load: Callable[[Model, Any], Pretrained]
) -> PreparedModel:
    """Build the network for a stream. `load` gives the pretrained weights for inputs of a shape."""
    data = stream.dataset
    rescales = any(model.mean or ()) or any(std != 1 for std in model.std or ())
    if stream.settings.scenario == "permuted" and not data.has_images and rescales:
        raise InputError(
            "stream.scenario=permuted standardises features before it moves them, so model.mean "
            "and model.std would apply a second time. Set them to 0 and 1."
        )
    if model.input_dtype == "int32":
        data = data.with_inputs(_as_ids).with_summary(data.summary)
        stream = stream.with_dataset(data)
    inputs = data.shape, data.train.x.dtype.name, *data.normalisation
    with naming_the_line("The network") if model.network else contextlib.nullcontext():
        pretrained = load(model, data.shape) if model.weights else None
        blueprint = complete(Blueprint(model, compute, *inputs, data.classes), pretrained)
        given = given_weights(blueprint, pretrained)
    prepared = PreparedModel(blueprint.network, stream, given, pretrained, data.train.x)
    if pretrained is None or blueprint.encoder is None or given.encoder is None:
        return prepared
    code = ""
    if model.network:
        with portable():
            x = jax.ShapeDtypeStruct((2, *data.shape), data.train.x.dtype)
            code = hashing.hash_trace(jax.jit(blueprint.encoder.encode).trace(given.encoder, x))
    layer = "features" if model.tuning == "head" else model.latent_layer
    identity: list[Any] = [domains.identity(data, stream.settings), pretrained.fingerprint, layer]
    if code or blueprint.resize or model.mean or model.std:  # Or else the weights tell all that.
        identity += [blueprint.mean, blueprint.std, as_dict(blueprint.resize), code]
    if model.attention_heads:
        identity.append(model.attention_heads)
    latents = Latents(data, identity, blueprint.encoder, given.encoder)
    stream = stream.with_dataset(latents.dataset)
    return prepared._replace(stream=stream, latents=latents, encoder_code=code)


def complete(blueprint: Blueprint, pretrained: Pretrained | None) -> Blueprint:
    """Put the preprocessing of the weights and of the config in place of the data's own.

    Raises `InputError` if they do not suit the inputs or each other.
    """
    model = blueprint.model
    changes: dict[str, Any] = {"resize": _resize(model, pretrained)}
    if pretrained:
        if pretrained.normalisation:
            changes["mean"], changes["std"] = pretrained.normalisation
        changes.update(relu_cap=pretrained.relu_cap, transformer=pretrained.transformer)
        if pretrained.transformer and model.attention_heads:
            heads = model.attention_heads
            changes["transformer"] = dataclasses.replace(pretrained.transformer, heads=heads)
        names = dotted(pretrained.weights.params) if model.network else ["layers"]
        changes["pretrained_names"] = tuple(names)
    if model.input_dtype == "int32":
        changes["dtype"] = "int32"
    scale = 255 if blueprint.dtype == "uint8" else 1
    for field, values in ("mean", model.mean), ("std", model.std):
        if values:
            changes[field] = tuple(scale * value for value in values)
    blueprint = dataclasses.replace(blueprint, **changes)
    check_blueprint(blueprint, pretrained)
    return blueprint


def side_taken(model: Model, pretrained: Pretrained | None) -> int | None:
    """Find the side of the images that the network takes, before any crop. None is any side.

    The user's own weights say nothing of it, and so need not be given.
    """
    resize = _resize(model, pretrained)
    if resize:
        return resize.scaled_side
    return pretrained.side if pretrained else None


def given_weights(blueprint: Blueprint, pretrained: Pretrained | None) -> GivenWeights:
    """Divide the pretrained weights among the encoder, the frozen layers and the trained ones."""
    if pretrained is None:
        return GivenWeights()
    if blueprint.transformer and blueprint.resize:
        grid = blueprint.resize.size // blueprint.transformer.patch
        pretrained = transformers.at_grid(pretrained, grid)
    weights = pretrained.weights
    encoder = _encoder_weights(blueprint.model, blueprint.encoder, weights)
    if blueprint.model.tuning == "head":
        return GivenWeights(encoder)
    frozen = blueprint.network.frozen_shapes
    frozen = frozen and FrozenParams(_select(frozen.params, weights.params))
    return GivenWeights(encoder, frozen, _select_weights(blueprint.network, weights))


def _encoder_weights(model: Model, encoder: Network | None, pretrained: Weights) -> Weights | None:
    if encoder is None:
        return None
    weights = _select_weights(encoder, pretrained)
    if not model.network:
        return weights
    if encoder.output_shapes.features is None:
        raise InputError("With model.tuning=head, the network must return (logits, features).")
    # Only the head may be missing. It is what changes its shape with the number of classes.
    shapes = by_name(encoder.weight_shapes)
    wider = by_name(dataclasses.replace(encoder, classes=3).weight_shapes)
    for name in sorted(shapes.keys() - by_name(weights)):
        if shapes[name].shape == wider[name].shape:
            raise InputError(f"model.tuning=head freezes {name}, which {model.weights} lacks.")
    unused_head = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), encoder.weight_shapes)
    return overlaid(unused_head, weights)


def _resize(model: Model, pretrained: Pretrained | None) -> Resize | None:
    if pretrained and pretrained.resize:
        size = model.image_size or pretrained.resize.size
        crop = model.crop or pretrained.resize.crop
        return dataclasses.replace(pretrained.resize, size=size, crop=crop)
    if model.crop and not model.image_size:
        raise InputError("model.crop needs model.image_size, the side of what it keeps.")
    return Resize(model.image_size, model.crop) if model.image_size else None


def _select_weights(network: Network, given: Weights) -> Weights:
    like = network.weight_shapes
    return Weights(_select(like.params, given.params), _select(like.statistics, given.statistics))


def _select(like: Tree, given: Tree) -> Tree:
    return partition(given, list(dotted(like)))[0]


def _as_ids(x: Inputs) -> Lazy:
    """Convert bytes or floats to int32 as they are read, or refuse them if that is not exact."""
    for block in blocks(x):
        wrong = block[(block != block.round()) | (np.abs(block, dtype=np.float32) >= _ID_LIMIT)]
        if len(wrong):
            raise InputError(
                f"model.input_dtype=int32 takes whole numbers below {_ID_LIMIT:,}, and the data "
                f"has {wrong[0]:.9g}. Number the ids from 0, or set model.input_dtype=float."
            )
    dtype = np.dtype(np.int32)
    return Lazy(lambda rows: x[rows].astype(dtype), np.arange(len(x)), x.shape[1:], dtype)
