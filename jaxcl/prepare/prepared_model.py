"""The `model` section joined with a stream: its network, its weights, and the inputs it gets."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxcl.config import jaxpr_hash
from jaxcl.config.fields import as_dict
from jaxcl.config.schema import Compute
from jaxcl.data.inputs import Inputs
from jaxcl.kernels.normalisation import portable
from jaxcl.models.network import Network
from jaxcl.models.pretrained import Pretrained
from jaxcl.models.settings import Model
from jaxcl.prepare import whole_numbers
from jaxcl.prepare.blueprint import Blueprint
from jaxcl.prepare.given_weights import GivenWeights, complete, given_weights
from jaxcl.prepare.latent_cache import Latents
from jaxcl.prepare.preflight import naming_the_line
from jaxcl.streams import domains
from jaxcl.streams.stream import Stream


class PreparedModel(NamedTuple):
    network: Network
    stream: Stream  # With any `latents` for its inputs.
    given: GivenWeights
    pretrained: Pretrained | None
    inputs: Inputs  # For training, as the first layer is given them.
    latents: Latents | None = None
    encoder_code: str = ""  # A hash of the user's code that computes the latents.

    @property
    def fingerprint(self) -> str | None:
        return self.pretrained.fingerprint if self.pretrained else None


def prepare_model(
    model: Model, compute: Compute, stream: Stream, load: Callable[[Model, Any], Pretrained]
) -> PreparedModel:
    """`load` gives the pretrained weights for inputs of a shape."""
    if model.input_dtype == "int32":
        stream = stream.with_dataset(whole_numbers.as_int32(stream.dataset))
    data = stream.dataset
    inputs = data.shape, data.train.x.dtype.name, *data.normalisation
    with naming_the_line("The network") if model.network else contextlib.nullcontext():
        pretrained = load(model, data.shape) if model.weights else None
        blueprint = complete(Blueprint(model, compute, *inputs, data.classes), pretrained)
        given = given_weights(blueprint, pretrained)
    prepared = PreparedModel(blueprint.network, stream, given, pretrained, data.train.x)
    if blueprint.encoder is None or given.encoder is None:
        return prepared
    encoder, code = blueprint.encoder, ""
    if model.network:
        with portable():
            x = jax.ShapeDtypeStruct((2, *data.shape), data.train.x.dtype)
            code = jaxpr_hash.hash_trace(jax.jit(encoder.encode).trace(given.encoder, x))
    layer = "features" if model.tuning == "head" else model.latent_layer
    identity: list[Any] = [domains.identity(data, stream.settings), prepared.fingerprint, layer]
    if code or blueprint.resize or model.mean or model.std:  # Or else the weights tell all that.
        identity += [blueprint.mean, blueprint.std, as_dict(blueprint.resize), code]
    if model.attention_heads:
        identity.append(model.attention_heads)
    latents = Latents(data, identity, encoder, given.encoder)
    stream = stream.with_dataset(latents.dataset)
    return prepared._replace(stream=stream, latents=latents, encoder_code=code)
