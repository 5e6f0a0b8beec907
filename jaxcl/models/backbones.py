"""The ImageNet networks, as numbered layers that can be cut anywhere."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Self

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxcl.models.convolutions import convolve
from jaxcl.models.layers import ConvNorm, he_fan_out, torch_uniform
from jaxcl.models.resnet import Block


class Unit(ConvNorm):
    """Then ReLU, which timm's MobileNet caps at 6."""

    cap: float | None = None

    def __call__(self, x: Array, valid: Array | None) -> Array:  # type: ignore[override]
        x = super().__call__(x, valid, relu=True)
        return x if self.cap is None else jnp.minimum(x, self.cap)


class Stem(Unit):
    def __call__(self, x: Array, valid: Array | None) -> Array:  # type: ignore[override]
        return nnx.max_pool(super().__call__(x, valid), (3, 3), (2, 2), ((1, 1), (1, 1)))


def _mobilenet_layer(number: int, inputs: int, rngs: nnx.Rngs) -> tuple[nnx.Module, int]:
    """A 3 × 3 convolution, and then 13 pairs of a depthwise and a pointwise one."""
    unit = functools.partial(Unit, inputs, rngs=rngs, conv_general_dilated=convolve)
    if number == 0:
        return unit(32, 3, 2, he_fan_out), 32
    if number % 2:
        stride = 2 if number in (3, 7, 11, 23) else 1
        return unit(inputs, 3, stride, torch_uniform, feature_group_count=inputs), inputs
    outputs = inputs * (2 if number in (2, 4, 8, 12, 24) else 1)
    return unit(outputs, 1, 1, he_fan_out), outputs


def _resnet_layer(number: int, inputs: int, rngs: nnx.Rngs) -> tuple[nnx.Module, int]:
    """The stem, and then 8 blocks."""
    if number == 0:
        return Stem(inputs, 64, 7, 2, he_fan_out, rngs), 64
    stride = 2 if number in (3, 5, 7) else 1
    outputs = inputs * stride
    return Block(inputs, outputs, stride, he_fan_out, rngs, conv_general_dilated=convolve), outputs


class Bottleneck(nnx.Module):
    """ResNet-50's block, with the stride in its 3 × 3 convolution."""

    def __init__(self, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs):
        unit = functools.partial(
            ConvNorm, init=he_fan_out, rngs=rngs, conv_general_dilated=convolve
        )
        self.first, self.second = (
            unit(inputs, outputs // 4, 1, 1),
            unit(outputs // 4, outputs // 4, 3, stride),
        )
        self.third = unit(outputs // 4, outputs, 1, 1)
        self.shortcut = unit(inputs, outputs, 1, stride) if inputs != outputs else None

    def __call__(self, x: Array, valid: Array | None) -> Array:
        shortcut = x if self.shortcut is None else self.shortcut(x, valid)
        x = self.second(self.first(x, valid, relu=True), valid, relu=True)
        return self.third(x, valid, shortcut, relu=True)


def _resnet50_layer(number: int, inputs: int, rngs: nnx.Rngs) -> tuple[nnx.Module, int]:
    """The stem, and then 16 blocks."""
    if number == 0:
        return _resnet_layer(number, inputs, rngs)
    stride = 2 if number in (4, 8, 14) else 1
    outputs = 256 if number == 1 else inputs * stride
    return Bottleneck(inputs, outputs, stride, rngs), outputs


@dataclasses.dataclass(frozen=True)
class Backbone:
    """Builds layers `first` to `last`, and with `head`, a global average and a linear layer."""

    layer: Callable[[int, int, nnx.Rngs], tuple[nnx.Module, int]]  # Also gives its channels.
    last: int
    first: int = 0
    head: bool = True
    cap: float | None = None
    pooled: bool = False  # With no head, end in the average all the same.

    def features(self) -> Self:
        return dataclasses.replace(self, head=False, pooled=True)

    def up_to(self, layer: int) -> Self:
        return dataclasses.replace(self, last=layer, head=False)

    def above(self, layer: int) -> Self:
        return dataclasses.replace(self, first=layer + 1)

    def __call__(self, shape: tuple[int, ...], classes: int, rngs: nnx.Rngs) -> "Layers":
        return Layers(self, 3 if self.first == 0 and shape[-1] == 1 else shape[-1], classes, rngs)


class Layers(nnx.Module):
    def __init__(self, backbone: Backbone, channels: int, classes: int, rngs: nnx.Rngs):
        layers = {}
        for number in range(backbone.first, backbone.last + 1):
            layer, channels = backbone.layer(number, channels, rngs)
            if isinstance(layer, Unit):
                layer.cap = backbone.cap
            layers[f"{number:02}"] = layer  # Two digits keep them in order.
        self.layers, self.pooled = nnx.Dict(layers), backbone.pooled
        self.head = (
            nnx.Linear(channels, classes, use_bias=False, kernel_init=torch_uniform, rngs=rngs)
            if backbone.head
            else None
        )

    def __call__(self, x: Array, valid: Array | None) -> Array | tuple[Array, Array]:
        if x.shape[-1] == 1:  # A grey image.
            x = jnp.repeat(x, 3, axis=-1)
        for number in sorted(self.layers):
            x = self.layers[number](x, valid)
        features = x.mean((1, 2))
        if self.head is None:
            return features if self.pooled else x
        return self.head(features), features


BACKBONES = {
    "mobilenet_v1": Backbone(_mobilenet_layer, last=26),
    "resnet18": Backbone(_resnet_layer, last=8),
    "resnet50": Backbone(_resnet50_layer, last=16),
}
