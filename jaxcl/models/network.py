"""A Flax module as pure functions of plain pytrees, which is all that the engine sees."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from jaxcl.core.state import HEAD, PARTS, Output, Renorm, Weights
from jaxcl.errors import InputError
from jaxcl.models import adapters
from jaxcl.models.backbones import BACKBONES
from jaxcl.models.layers import renormalising
from jaxcl.models.mlp import MLP
from jaxcl.models.resnet import full_resnet18, resnet32, slim_resnet18
from jaxcl.utils import code_version
from jaxcl.utils.pytree import Tree

ARCHITECTURES: dict[str, Callable[..., Any]] = {
    "mlp": MLP,
    "slim_resnet18": slim_resnet18,
    "full_resnet18": full_resnet18,
    "resnet32": resnet32,
    **BACKBONES,
}
NEED_IMAGES = slim_resnet18, full_resnet18, resnet32, *BACKBONES.values()


@dataclasses.dataclass(frozen=True)
class Network:
    """Compared by value, so that equal networks share their compiled programs.

    `adapters` says how `architecture` is called, and how the module that it builds is.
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

    def init(self, key: Array) -> Weights:
        with code_version.scope(self.version):
            return self._adapter.init(key)

    def train(
        self,
        weights: Weights,
        x: Array,
        valid: Array,
        renorm: Renorm | None = None,
        key: Array | None = None,
    ) -> tuple[Output, Tree]:
        """The output, and the normalisation statistics after this batch. `key` is for dropout."""
        with renormalising(renorm):
            return self._call(weights, x, valid, key)

    def infer(self, weights: Weights, x: Array) -> Output:
        """In inference mode. No state comes back, so evaluating cannot change a run."""
        return self._call(weights, x, None, None)[0]

    def predict(self, weights: Weights, x: Array) -> Array:
        return self.infer(weights, x).logits

    @property
    def weight_shapes(self) -> Weights:
        return self._adapter.shapes

    @property
    def output_shapes(self) -> Output:
        """For one row."""
        return self._traced[1]

    @property
    def parameters(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.weight_shapes.params))

    @functools.cached_property
    def convolutional(self) -> bool:
        """Read from the program, so that it does not matter which layer convolves."""
        return "conv_general_dilated" in str(self._traced[0])

    @functools.cached_property
    def multiplications(self) -> int:
        """For one row, in matrix products and convolutions. A loop counts once."""
        return _multiplications(self._traced[0].jaxpr)

    @functools.cached_property
    def _traced(self) -> tuple[Any, Output]:
        x = jax.ShapeDtypeStruct((1, *self.shape), jnp.float32)
        return jax.make_jaxpr(self.infer, return_shape=True)(self.weight_shapes, x)

    @functools.cached_property
    def _adapter(self) -> adapters.Nnx | adapters.Linen:
        with code_version.scope(self.version):
            return adapters.adapter_for(self.architecture, self.shape, self.classes, self.width)

    def _call(
        self, weights: Weights, x: Array, valid: Array | None, key: Array | None
    ) -> tuple[Output, Tree]:
        layers = {
            name: layer for name, layer in weights.params.items() if name not in (HEAD, PARTS)
        }
        cast = weights.replace(params=jax.tree.map(lambda a: a.astype(self.dtype), layers))
        mean, std = jnp.array(self.mean, jnp.float32), jnp.array(self.std, jnp.float32)
        x = ((x.astype(jnp.float32) - mean) / std).astype(self.dtype)
        with jax.default_matmul_precision(self.precision), code_version.scope(self.version):
            result, statistics = self._adapter.call(cast, x, valid, key)
            output = self._output(result, x.shape[0])
            if head := weights.params.get(HEAD):
                output = output.replace(logits=head.logits(output.features))
        return output, statistics

    def _output(self, result: Any, rows: int) -> Output:
        logits, features = (
            result if isinstance(result, tuple) and len(result) == 2 else (result, None)
        )
        # The frozen layers of a backbone have no classes, and give latents.
        if self.classes and getattr(logits, "shape", None) != (rows, self.classes):
            raise InputError(
                f"The network must return logits of shape (rows, {self.classes}), or (logits, "
                f"features). For {rows} rows it gave {jax.tree.map(jnp.shape, result)}."
            )
        features = None if features is None else features.reshape(rows, -1).astype(jnp.float32)
        return Output(logits.astype(jnp.float32), features)


def _multiplications(program: Any) -> int:
    total = 0
    for equation in program.eqns:
        inner = [_multiplications(each) for each in core.jaxprs_in_params(equation.params)]
        total += max(inner, default=0)  # Of branches, one is taken.
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            weights, layout = equation.invars[1].aval.shape, equation.params["dimension_numbers"]
            summed = layout[0][1] if equation.primitive.name == "dot_general" else layout[1][1:]
            total += equation.outvars[0].aval.size * math.prod(weights[axis] for axis in summed)
    return total
