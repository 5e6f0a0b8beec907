"""The residual networks of the continual-learning literature."""

import functools
import math
from typing import Any

from flax import nnx
from jax import Array
from jax.nn.initializers import Initializer

from jaxcl.models.layers import VALID, ConvNorm, he_fan_out, linear, torch_uniform


class BasicBlock(nnx.Module):
    """Two 3x3 convolutions and a shortcut, which is projected where the shape changes."""

    def __init__(
        self, inputs: int, outputs: int, stride: int, init: Initializer, rngs: nnx.Rngs, **conv: Any
    ):
        layer = functools.partial(ConvNorm, init=init, rngs=rngs)
        self.first = layer(inputs, outputs, 3, stride, **conv)
        self.second = layer(outputs, outputs, 3, 1, **conv)
        self.shortcut = layer(inputs, outputs, 1, stride, **conv) if stride > 1 else None

    def __call__(self, x: Array, valid: Array | None) -> Array:
        shortcut = x if self.shortcut is None else self.shortcut(x, valid)
        return self.second(self.first(x, valid, relu=True), valid, shortcut, relu=True)


class ResNet(nnx.Module):
    """Stages of `depth` blocks. Each later stage halves the size and doubles the width."""

    def __init__(
        self,
        shape: tuple[int, ...],
        classes: int,
        rngs: nnx.Rngs,
        *,
        width: int,
        stages: int,
        depth: int,
        pool: int,
        init: Initializer,
    ):
        *size, channels = shape
        self.stem = ConvNorm(channels, width, 3, 1, init, rngs)
        blocks = []
        for index in range(stages * depth):
            stride = 2 if index > 0 and index % depth == 0 else 1
            blocks.append(BasicBlock(width, width * stride, stride, init, rngs))
            width = width * stride
            size = [math.ceil(n / stride) for n in size]
        self.blocks = nnx.List(blocks)
        self.pool = min(pool, *size)
        self.head = linear(width * math.prod(n // self.pool for n in size), classes, rngs)

    def __call__(self, x: Array, valid: Array | None = None) -> tuple[Array, Array]:
        valid = VALID.get() if valid is None else valid  # A wrapper need not hand it down.
        x = self.stem(x, valid, relu=True)
        for block in self.blocks:
            x = block(x, valid)
        features = _average_pool(x, self.pool).reshape(x.shape[0], -1)
        return self.head(features), features


def _average_pool(x: Array, size: int) -> Array:
    """Average over whole windows, and drop the rest. At 84 px, 11 × 11 becomes 2 × 2."""
    rows = x.shape[1] // size
    columns = x.shape[2] // size
    x = x[:, : rows * size, : columns * size]
    return x.reshape(x.shape[0], rows, size, columns, size, -1).mean((2, 4))


def slim_resnet18(shape: tuple[int, ...], classes: int, rngs: nnx.Rngs, width: int = 20) -> ResNet:
    """Build ResNet-18 with a third of the channels (Lopez-Paz and Ranzato, 2017).

    Args:
        shape: The shape of one image: height, width and channels.
        classes: The units of its last layer, `head`.
        rngs: The generators of the initial weights.
        width: The first stage's channels.

    Returns:
        An NNX module, which gives `(logits, features)` for `x[rows, *shape]`.
    """
    return ResNet(shape, classes, rngs, width=width, stages=4, depth=2, pool=4, init=torch_uniform)


def full_resnet18(shape: tuple[int, ...], classes: int, rngs: nnx.Rngs, width: int = 64) -> ResNet:
    """Build the full-width ResNet-18 for small images. See `slim_resnet18` for the arguments."""
    return slim_resnet18(shape, classes, rngs, width)


def resnet32(shape: tuple[int, ...], classes: int, rngs: nnx.Rngs, width: int = 16) -> ResNet:
    """Build He et al.'s (2016) CIFAR network, with projection shortcuts. See `slim_resnet18`."""
    return ResNet(shape, classes, rngs, width=width, stages=3, depth=5, pool=8, init=he_fan_out)
