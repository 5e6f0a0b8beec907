"""The networks of dense layers: a linear probe, and the MLP of Split-MNIST."""

import math

from flax import nnx
from jax import Array

from jaxcl.models.layers import linear


class Linear(nnx.Module):
    """A linear classifier, whose features are its inputs. See `MLP` for its arguments."""

    def __init__(self, shape: tuple[int, ...], classes: int, rngs: nnx.Rngs):
        self.head = linear(math.prod(shape), classes, rngs)

    def __call__(self, x: Array) -> tuple[Array, Array]:
        features = x.reshape(x.shape[0], -1)
        return self.head(features), features


class MLP(nnx.Module):
    """Two hidden layers of equal width, with ReLU. It gives `(logits, features)`.

    Args:
        shape: The shape of one input, which is flattened.
        classes: The units of its last layer, `head`.
        rngs: The generators of the initial weights.
        width: The units of each hidden layer.
    """

    def __init__(self, shape: tuple[int, ...], classes: int, rngs: nnx.Rngs, width: int = 400):
        self.first = linear(math.prod(shape), width, rngs)
        self.second = linear(width, width, rngs)
        self.head = linear(width, classes, rngs)

    def __call__(self, x: Array) -> tuple[Array, Array]:
        x = nnx.relu(self.first(x.reshape(x.shape[0], -1)))
        features = nnx.relu(self.second(x))
        return self.head(features), features
