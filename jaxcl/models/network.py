"""A Flax module as pure functions of plain pytrees, which is all that the engine sees."""

import dataclasses
import functools
import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxcl.models.backbones import BACKBONES
from jaxcl.models.layers import renormalising
from jaxcl.models.mlp import MLP
from jaxcl.models.resnet import resnet32, slim_resnet18
from jaxcl.pytree import Tree
from jaxcl.state import Renorm, Weights

ARCHITECTURES: dict[str, Callable[..., nnx.Module]] = {
    "mlp": MLP,
    "slim_resnet18": slim_resnet18,
    "resnet32": resnet32,
    **BACKBONES,
}
NEED_IMAGES = slim_resnet18, resnet32, *BACKBONES.values()


@dataclasses.dataclass(frozen=True)
class Network:
    """Compared by value, so that equal networks share their compiled programs.

    `architecture(shape, classes, rngs)` builds the module. It is called as `module(x)`, or as
    `module(x, valid)` if it takes that argument: the real rows in training, None in inference.
    """

    architecture: Callable[..., nnx.Module]
    shape: tuple[int, ...]
    classes: int
    width: int | None = None  # None is the architecture's own.
    mean: tuple[float, ...] = (0.0,)  # Of the stored inputs, per channel or feature.
    std: tuple[float, ...] = (1.0,)
    dtype: str = "float32"  # Of the forward and backward passes. What is stored stays float32.
    precision: str = "highest"  # Of matrix products and convolutions.

    def init(self, key: Array) -> Weights:
        return _weights(self._build(key))

    def train(
        self, weights: Weights, x: Array, valid: Array, renorm: Renorm | None = None
    ) -> tuple[Array, Tree]:
        """The logits, and the normalisation statistics after this batch."""
        with renormalising(renorm):
            logits, module = self._call(weights, x, valid)
        return logits, _weights(module).statistics

    def predict(self, weights: Weights, x: Array) -> Array:
        """The logits in inference mode. No state comes back, so evaluating cannot change a run."""
        return self._call(weights, x, None)[0]

    @property
    def weight_shapes(self) -> Weights:
        return _weights(self._abstract)

    @property
    def parameters(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.weight_shapes.params))

    @functools.cached_property
    def convolutional(self) -> bool:
        """Read from the program, so that it does not matter which layer convolves."""
        x = jax.ShapeDtypeStruct((1, *self.shape), jnp.float32)
        return "conv_general_dilated" in str(jax.make_jaxpr(self.predict)(self.weight_shapes, x))

    @functools.cached_property
    def _abstract(self) -> nnx.Module:
        return nnx.eval_shape(lambda: self._build(jax.random.key(0)))

    def _build(self, key: Array) -> nnx.Module:
        options = {} if self.width is None else {"width": self.width}
        return self.architecture(self.shape, self.classes, nnx.Rngs(key), **options)

    def _call(self, weights: Weights, x: Array, valid: Array | None) -> tuple[Array, nnx.Module]:
        params = jax.tree.map(lambda a: a.astype(self.dtype), weights.params)
        module = nnx.merge(nnx.graphdef(self._abstract), params, weights.statistics)
        assert callable(module)
        mean, std = jnp.array(self.mean, jnp.float32), jnp.array(self.std, jnp.float32)
        x = ((x.astype(jnp.float32) - mean) / std).astype(self.dtype)
        takes_valid = "valid" in inspect.signature(module).parameters
        with jax.default_matmul_precision(self.precision):
            logits = module(x, valid) if takes_valid else module(x)
        return logits.astype(jnp.float32), module


def _weights(module: nnx.Module) -> Weights:
    params, statistics = nnx.state(module, nnx.Param, ...)
    return Weights(nnx.to_pure_dict(params), nnx.to_pure_dict(statistics))
