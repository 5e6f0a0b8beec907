"""Joining a blueprint with pretrained weights: their preprocessing, and where each one goes."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcl.core.state import Shared, Weights, by_name, overlaid
from jaxcl.errors import InputError
from jaxcl.models.freezing import partition
from jaxcl.models.network import Network
from jaxcl.models.pretrained import Pretrained, transformers
from jaxcl.models.resizing import Resize
from jaxcl.models.settings import Model
from jaxcl.prepare.blueprint import Blueprint
from jaxcl.prepare.model_checks import check_blueprint
from jaxcl.utils.pytree import Tree, dotted


class GivenWeights(NamedTuple):
    """Pretrained weights, by what becomes of them."""

    encoder: Weights | None = None  # They run once for each example.
    frozen: Shared | None = None  # They run in each step, and never change.
    initial: Weights = Weights({}, {})  # They are trained.


def complete(blueprint: Blueprint, pretrained: Pretrained | None) -> Blueprint:
    """With what the weights and the config say in place of the data's own normalisation.

    Raises `InputError` if they do not suit the inputs or each other.
    """
    model, changes = blueprint.model, dict[str, Any]()
    if pretrained:
        changes["mean"], changes["std"] = pretrained.normalisation or (
            blueprint.mean,
            blueprint.std,
        )
        changes |= {"relu_cap": pretrained.relu_cap, "transformer": pretrained.transformer}
        loaded = dotted(pretrained.weights.params) if model.network else ["layers"]
        changes["pretrained_names"] = tuple(loaded)
    if pretrained and pretrained.transformer and model.attention_heads:
        heads = model.attention_heads
        changes["transformer"] = dataclasses.replace(pretrained.transformer, heads=heads)
    if model.input_dtype == "int32":
        changes["dtype"] = "int32"
    for field in (field for field in ("mean", "std") if getattr(model, field)):
        scale = 255 if blueprint.dtype == "uint8" else 1
        changes[field] = tuple(scale * value for value in getattr(model, field))
    changes["resize"] = _resize(model, pretrained.resize if pretrained else None)
    check_blueprint(blueprint := dataclasses.replace(blueprint, **changes), pretrained)
    return blueprint


def side_taken(model: Model, pretrained: Pretrained | None) -> int | None:
    """Find the side of the images that the network takes, before any crop. None is any side.

    The user's own weights say nothing of it, and so need not be given.
    """
    resize = _resize(model, pretrained.resize if pretrained else None)
    if resize:
        return resize.scaled_side
    return pretrained.side if pretrained else None


def given_weights(blueprint: Blueprint, pretrained: Pretrained | None) -> GivenWeights:
    if pretrained is None:
        return GivenWeights()
    if blueprint.transformer and blueprint.resize:
        pretrained = transformers.at_grid(
            pretrained, blueprint.resize.size // blueprint.transformer.patch
        )
    lower = blueprint.encoder
    encoder = _encoder_weights(blueprint, lower, pretrained.weights) if lower else None
    if blueprint.model.tuning == "head":
        return GivenWeights(encoder)
    frozen = blueprint.network.frozen_shapes
    frozen = frozen and Shared(_those_of(frozen.params, pretrained.weights.params))
    return GivenWeights(
        encoder, frozen, _weights_of(blueprint.network.weight_shapes, pretrained.weights)
    )


def _encoder_weights(blueprint: Blueprint, encoder: Network, pretrained: Weights) -> Weights:
    weights = _weights_of(encoder.weight_shapes, pretrained)
    if not blueprint.model.network:
        return weights
    if encoder.output_shapes.features is None:
        raise InputError("With model.tuning=head, the network must return (logits, features).")
    shapes, wider = encoder.weight_shapes, dataclasses.replace(encoder, classes=3).weight_shapes
    for name in sorted(by_name(shapes).keys() - by_name(weights)):
        if by_name(shapes)[name].shape == by_name(wider)[name].shape:
            source = blueprint.model.weights
            raise InputError(f"model.tuning=head freezes {name}, which {source} lacks.")
    unused_head = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), shapes)
    return overlaid(unused_head, weights)


def _resize(model: Model, usual: Resize | None) -> Resize | None:
    if usual:
        return dataclasses.replace(
            usual, size=model.image_size or usual.size, crop=model.crop or usual.crop
        )
    if model.crop and not model.image_size:
        raise InputError("model.crop needs model.image_size, the side of what it keeps.")
    return Resize(model.image_size, model.crop) if model.image_size else None


def _weights_of(like: Weights, given: Weights) -> Weights:
    return Weights(
        _those_of(like.params, given.params), _those_of(like.statistics, given.statistics)
    )


def _those_of(like: Tree, given: Tree) -> Tree:
    return partition(given, list(dotted(like)))[0]
