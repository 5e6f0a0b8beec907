"""The ImageNet networks, as numbered layers that can be cut anywhere.

`convolve` writes out what a CPU has no fast form for: small maps, and without jaxcl's kernels also
depthwise and pointwise layers.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jaxcl.kernels import library
from jaxcl.kernels.normalisation import is_portable
from jaxcl.models.layers import ConvNorm, he_fan_out, torch_uniform
from jaxcl.models.resnet import BasicBlock

_SMALL_MAP = 16  # Positions.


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

    def __call__(self, shape: tuple[int, ...], classes: int, rngs: nnx.Rngs) -> nnx.Module:
        is_grey = self.first == 0 and shape[-1] == 1
        return BackboneLayers(self, 3 if is_grey else shape[-1], classes, rngs)


class BackboneLayers(nnx.Module):
    def __init__(self, backbone: Backbone, channels: int, classes: int, rngs: nnx.Rngs):
        layers = {}
        for number in range(backbone.first, backbone.last + 1):
            layer, channels = backbone.layer(number, channels, rngs)
            if isinstance(layer, ConvNormRelu):
                layer.cap = backbone.cap
            layers[f"{number:02}"] = layer  # Two digits keep them in order.
        self.layers = nnx.Dict(layers)
        self.pooled = backbone.pooled
        dense = functools.partial(nnx.Linear, use_bias=False, kernel_init=torch_uniform, rngs=rngs)
        self.head = dense(channels, classes) if backbone.head else None

    def __call__(self, x: Array, valid: Array | None) -> Array | tuple[Array, Array]:
        if x.shape[-1] == 1:  # A grey image.
            x = jnp.repeat(x, 3, axis=-1)
        for number in sorted(self.layers):
            x = self.layers[number](x, valid)
        features = x.mean((1, 2))
        if self.head is None:
            return features if self.pooled else x
        return self.head(features), features


class ConvNormRelu(ConvNorm):
    cap: float | None = None  # timm's MobileNet caps the ReLU at 6.

    def __call__(self, x: Array, valid: Array | None) -> Array:  # type: ignore[override]
        x = super().__call__(x, valid, relu=True)
        return x if self.cap is None else jnp.minimum(x, self.cap)


class Stem(ConvNormRelu):
    def __call__(self, x: Array, valid: Array | None) -> Array:  # type: ignore[override]
        return nnx.max_pool(super().__call__(x, valid), (3, 3), (2, 2), ((1, 1), (1, 1)))


class Bottleneck(nnx.Module):
    """ResNet-50's block, with the stride in its 3 × 3 convolution."""

    def __init__(self, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs):
        conv = functools.partial(ConvNorm, init=he_fan_out, conv_general_dilated=convolve)
        self.first = conv(inputs, outputs // 4, 1, 1, rngs=rngs)
        self.second = conv(outputs // 4, outputs // 4, 3, stride, rngs=rngs)
        self.third = conv(outputs // 4, outputs, 1, 1, rngs=rngs)
        self.shortcut = conv(inputs, outputs, 1, stride, rngs=rngs) if inputs != outputs else None

    def __call__(self, x: Array, valid: Array | None) -> Array:
        shortcut = x if self.shortcut is None else self.shortcut(x, valid)
        x = self.second(self.first(x, valid, relu=True), valid, relu=True)
        return self.third(x, valid, shortcut, relu=True)


def _mobilenet_layer(number: int, inputs: int, rngs: nnx.Rngs) -> tuple[nnx.Module, int]:
    """Build a 3 × 3 convolution, or one of the 13 depthwise and pointwise pairs after it."""
    conv = functools.partial(ConvNormRelu, inputs, rngs=rngs, conv_general_dilated=convolve)
    if number == 0:
        return conv(32, 3, 2, he_fan_out), 32
    if number % 2:
        stride = 2 if number in (3, 7, 11, 23) else 1
        return conv(inputs, 3, stride, torch_uniform, feature_group_count=inputs), inputs
    outputs = inputs * (2 if number in (2, 4, 8, 12, 24) else 1)
    return conv(outputs, 1, 1, he_fan_out), outputs


def _resnet18_layer(number: int, inputs: int, rngs: nnx.Rngs) -> tuple[nnx.Module, int]:
    if number == 0:
        return Stem(inputs, 64, 7, 2, he_fan_out, rngs), 64
    stride = 2 if number in (3, 5, 7) else 1
    outputs = inputs * stride
    block = BasicBlock(inputs, outputs, stride, he_fan_out, rngs, conv_general_dilated=convolve)
    return block, outputs


def _resnet50_layer(number: int, inputs: int, rngs: nnx.Rngs) -> tuple[nnx.Module, int]:
    if number == 0:
        return _resnet18_layer(number, inputs, rngs)
    stride = 2 if number in (4, 8, 14) else 1
    outputs = 256 if number == 1 else inputs * stride
    return Bottleneck(inputs, outputs, stride, rngs), outputs


BACKBONES = {
    "mobilenet_v1": Backbone(_mobilenet_layer, last=26),
    "resnet18": Backbone(_resnet18_layer, last=8),
    "resnet50": Backbone(_resnet50_layer, last=16),
}


def convolve(
    x: Array, kernel: Array, strides: Sequence[int], padding: Any, **options: Any
) -> Array:
    """Do as `lax.conv_general_dilated`, for NHWC and undilated HWIO kernels, full or depthwise."""

    def native(x: Array, kernel: Array) -> Array:
        return lax.conv_general_dilated(x, kernel, strides, padding, **options)

    sides = zip(x.shape[1:3], kernel.shape[:2], strides, padding, strict=True)
    size = np.array([(n + sum(pad) - window) // stride + 1 for n, window, stride, pad in sides])
    depthwise = options["feature_group_count"] > 1
    if depthwise or kernel.shape[:2] == (1, 1):
        written_out = not (is_portable() or library.widest())
    else:
        written_out = not is_portable() and size.prod() <= _SMALL_MAP
    if not written_out:
        return native(x, kernel)
    form = _sum_shifts if depthwise else functools.partial(_sum_taps, size=size)
    on_cpu = functools.partial(form, strides=strides, padding=padding)
    return lax.platform_dependent(x, kernel, cpu=on_cpu, default=native)


def _sum_shifts(x: Array, kernel: Array, strides: Sequence[int], padding: Any) -> Array:
    """Convolve depthwise, as a sum of shifted images that are each scaled by channel."""
    padded = jnp.pad(x, [(0, 0), *padding, (0, 0)])
    height, width = (padded.shape[1 + axis] - kernel.shape[axis] + 1 for axis in (0, 1))
    terms = []
    for i, j in np.ndindex(kernel.shape[:2]):
        stop = x.shape[0], i + height, j + width, x.shape[3]
        shifted = lax.slice(padded, (0, i, j, 0), stop, (1, *strides, 1))
        terms.append(shifted * kernel[i, j, 0].astype(jnp.float32))
    return functools.reduce(jnp.add, terms).astype(x.dtype)


def _sum_taps(x: Array, kernel: Array, strides: Sequence[int], padding: Any, size: Any) -> Array:
    """Convolve by a matrix product a tap, leaving out the padding: 32 of 81 on a 3 × 3 map."""
    terms = []
    for tap in np.ndindex(kernel.shape[:2]):
        offset = np.array(tap) - [before for before, _ in padding]
        # Output o reads input o × stride + offset.
        first = np.maximum(-(offset // strides), 0)
        last = np.minimum((np.array(x.shape[1:3]) - 1 - offset) // strides, size - 1)
        if (first > last).any():
            continue
        start = first * strides + offset
        stop = last * strides + offset + 1
        seen = lax.slice(x, (0, *start, 0), (x.shape[0], *stop, x.shape[3]), (1, *strides, 1))
        rows = seen.reshape(-1, x.shape[3])
        product = jnp.matmul(rows, kernel[tap], preferred_element_type=jnp.float32)
        margins = zip(first, size - 1 - last, strict=True)
        terms.append(jnp.pad(product.reshape(*seen.shape[:3], -1), [(0, 0), *margins, (0, 0)]))
    return functools.reduce(jnp.add, terms).astype(x.dtype)
