"""A Flax module as pure functions of plain pytrees, which is all that the engine sees."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from jaxcl.core.state import HEAD, PARTS, FrozenParams, Output, Renorm, Weights, unit
from jaxcl.errors import InputError
from jaxcl.models import adapters, freezing
from jaxcl.models.backbones import BACKBONES
from jaxcl.models.freezing import Freezing
from jaxcl.models.layers import RENORM, assigned
from jaxcl.models.mlp import MLP, Linear
from jaxcl.models.resizing import Resize
from jaxcl.models.resnet import full_resnet18, resnet32, slim_resnet18
from jaxcl.models.transformer import Transformer
from jaxcl.utils import code_version
from jaxcl.utils.pytree import Tree

ARCHITECTURES: dict[str, Callable[..., Any]] = {
    "linear": Linear,
    "mlp": MLP,
    "slim_resnet18": slim_resnet18,
    "full_resnet18": full_resnet18,
    "resnet32": resnet32,
    **BACKBONES,
}
NAMES = *ARCHITECTURES, "vit"  # A transformer is built as its checkpoint says.
_FAR = 1e6  # Deviations, whose square float32 still holds.
NEED_IMAGES = slim_resnet18, full_resnet18, resnet32, *BACKBONES.values()


@dataclasses.dataclass(frozen=True)
class Network:
    """A network's architecture and preprocessing. Equal ones share their compiled programs.

    `adapters` says which arguments `architecture` and its module are given.
    """

    architecture: Callable[..., Any]
    shape: tuple[int, ...]
    classes: int
    width: int | None = None  # None is the architecture's own.
    mean: tuple[float, ...] = (0.0,)  # Of the stored inputs, per channel or feature.
    std: tuple[float, ...] = (1.0,)
    dtype: str = "float32"  # Of the forward and backward passes. What is stored stays float32.
    precision: str = "highest"  # Of matrix products and convolutions.
    version: Hashable = None  # Of `architecture`, if that is the user's.
    resize: Resize | None = None
    freezing: Freezing = Freezing()  # What it freezes must come as `Weights.frozen` in each call.
    cosine_scale: float | None = None
    takes_ids: bool = False  # The module gets int32 inputs as they are.
    clip: float | None = None  # What a standardised value nears, and never passes.

    def init(self, key: Array) -> Weights:
        with code_version.scope(self.version):
            return self._trained_part(self._adapter.init(key), key)

    def train(
        self,
        weights: Weights,
        x: Array,
        valid: Array,
        renorm: Renorm | None = None,
        key: Array | None = None,
    ) -> tuple[Output, Tree]:
        """Return the output for x[rows, *shape], and the normalisation statistics after it.

        valid[rows] marks the rows that are no padding, and `key` is for dropout.
        """
        with assigned(RENORM, renorm):
            return self._call(weights, x, valid, key)

    def infer(self, weights: Weights, x: Array) -> Output:
        """Return the output in inference mode. No state comes back, so no run is changed."""
        return self._call(weights, x, None, None)[0]

    def predict(self, weights: Weights, x: Array) -> Array:
        return self.infer(weights, x).logits

    def encode(self, weights: Weights, x: Array) -> Array:
        """Return what frozen layers hand on: their output or, if they have a head, its input."""
        output = self.infer(weights, x)
        return output.features if self.classes and output.features is not None else output.logits

    @functools.cached_property
    def weight_shapes(self) -> Weights:
        if not self.freezing.frozen:
            return self._adapter.shapes
        return jax.eval_shape(self._trained_part, self._adapter.shapes, jax.random.key(0))

    @property
    def frozen_shapes(self) -> FrozenParams | None:
        frozen, _ = freezing.partition(self._adapter.shapes.params, self.freezing.frozen)
        return FrozenParams(frozen) if frozen else None

    @property
    def input_shape(self) -> tuple[int, ...]:
        """Return the shape of one example, as the module gets it."""
        return (self.resize.size, self.resize.size, self.shape[-1]) if self.resize else self.shape

    @property
    def encoding_shape(self) -> tuple[int, ...]:
        output = self.output_shapes
        return (output.features if self.classes and output.features else output.logits).shape[1:]

    @property
    def output_shapes(self) -> Output:
        """Return the shapes of the output for one row."""
        return self._traced[1]

    @property
    def parameters(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.weight_shapes.params))

    @functools.cached_property
    def spatial(self) -> bool:
        """Tell whether it computes at many positions, so that a few rows fill a device."""
        # Read from the program, so that it does not matter which layer convolves.
        convolves = "conv_general_dilated" in str(self._traced[0])
        return convolves or self.resize is not None or isinstance(self.architecture, Transformer)

    @functools.cached_property
    def multiplications(self) -> int:
        """Count those of one row, in matrix products and convolutions. A loop counts once."""
        return _multiplications(self._traced[0].jaxpr)

    @functools.cached_property
    def _traced(self) -> tuple[Any, Output]:
        x = jax.ShapeDtypeStruct((1, *self.shape), jnp.float32)
        weights = self.weight_shapes.replace(frozen=self.frozen_shapes)
        return jax.make_jaxpr(self.infer, return_shape=True)(weights, x)

    @functools.cached_property
    def _adapter(self) -> adapters.NnxAdapter | adapters.LinenAdapter:
        with code_version.scope(self.version):
            dtype = jnp.int32 if self.takes_ids else jnp.float32
            example = jax.ShapeDtypeStruct(self.input_shape, dtype)
            return adapters.adapter_for(
                self.architecture, example, self.classes, self.width, self.freezing.fixed
            )

    def _trained_part(self, weights: Weights, key: Array) -> Weights:
        return weights.replace(params=self.freezing.trained_part(weights.params, key))

    def _call(
        self, weights: Weights, x: Array, valid: Array | None, key: Array | None
    ) -> tuple[Output, Tree]:
        layers = {k: v for k, v in weights.params.items() if k not in (HEAD, PARTS)}
        if weights.frozen:
            with jax.default_matmul_precision(self.precision):
                layers = freezing.join_params(layers, weights.frozen.params)
        cast = weights.replace(params=jax.tree.map(lambda a: a.astype(self.dtype), layers))
        x = x.astype(jnp.int32) if self.takes_ids else self._normalised(x)
        with jax.default_matmul_precision(self.precision), code_version.scope(self.version):
            result, statistics = self._adapter.call(cast, x, valid, key)
            output = self._output(result, x.shape[0])
            if weights.params.get(HEAD):
                output = output.replace(logits=weights.params[HEAD].logits(output.features))
            elif self.cosine_scale:
                output = output.replace(logits=self.cosine_scale * _cosines(layers, output))
        return output, statistics

    def standardised(self, x: Any, scale: tuple[Any, Any] | None = None) -> Any:
        """Standardise float32 inputs of NumPy or of JAX."""
        mean, std = scale or self._scale
        if self.clip is None:
            return (x - mean) / std
        z = (x - mean).clip(-_FAR * std, _FAR * std) / std
        return z / (1 + (z / self.clip) ** 2) ** 0.5

    @functools.cached_property
    def _scale(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.mean, np.float32), np.array(self.std, np.float32)

    def _normalised(self, x: Array) -> Array:
        # Stored runs of a user's network have a hash of this trace, so it must not change.
        scale = jnp.array(self.mean, jnp.float32), jnp.array(self.std, jnp.float32)
        x = self.resize.apply(x.astype(jnp.float32)) if self.resize else x.astype(jnp.float32)
        return self.standardised(x, scale).astype(self.dtype)

    def _output(self, result: Any, rows: int) -> Output:
        is_tuple = isinstance(result, tuple) and len(result) in (2, 3)
        logits, features, exposed = (*result, None)[:3] if is_tuple else (result, None, None)
        # The frozen layers of a backbone have no classes, and give latents.
        if self.classes and getattr(logits, "shape", None) != (rows, self.classes):
            raise InputError(
                f"The network must return logits of shape (rows, {self.classes}), or (logits, "
                f"features). For {rows} rows it gave {jax.tree.map(jnp.shape, result)}."
            )
        flat = jax.tree.map(lambda a: a.reshape(rows, -1).astype(jnp.float32), (features, exposed))
        return Output(jnp.asarray(logits, jnp.float32), *flat)


def _cosines(layers: Tree, output: Output) -> Array:
    kernel = layers.get("head", {}).get("kernel")
    if kernel is None or output.features is None:
        raise InputError(
            "model.cosine_scale needs a network that returns (logits, features), and whose last "
            "layer is named head."
        )
    # `unit` would give a head that starts at zero an enormous gradient.
    lengths = jnp.sqrt(jnp.maximum(jnp.square(kernel).sum(0), 1e-4))
    return unit(output.features) @ kernel / lengths


def _multiplications(program: Any) -> int:
    total = 0
    for equation in program.eqns:
        inner = [_multiplications(each) for each in core.jaxprs_in_params(equation.params)]
        total += max(inner, default=0)  # Of branches, one is taken.
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            weights = equation.invars[1].aval.shape
            layout = equation.params["dimension_numbers"]
            summed = layout[0][1] if equation.primitive.name == "dot_general" else layout[1][1:]
            total += equation.outvars[0].aval.size * math.prod(weights[axis] for axis in summed)
    return total
