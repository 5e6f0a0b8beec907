"""Layers with PyTorch's conventions, which the papers' figures rest on."""

import contextlib
import contextvars
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.nn.initializers import Initializer, variance_scaling

from jaxcl.state import Renorm

_RENORM: contextvars.ContextVar[Renorm | None] = contextvars.ContextVar("renorm", default=None)

torch_uniform = variance_scaling(1 / 3, "fan_in", "uniform")  # U(±1/sqrt(fan_in))
he_fan_out = variance_scaling(2, "fan_out", "normal")


def linear(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    bound = 1 / math.sqrt(inputs)

    def bias(key: Array, shape: tuple[int, ...], dtype: jnp.dtype) -> Array:
        return jax.random.uniform(key, shape, dtype, -bound, bound)

    return nnx.Linear(inputs, outputs, kernel_init=torch_uniform, bias_init=bias, rngs=rngs)


class BatchNorm(nnx.Module):
    """Batch normalisation that leaves padding out of its statistics.

    `valid` marks the rows of a training batch that are real; None means inference.
    """

    def __init__(self, channels: int, momentum: float = 0.9, epsilon: float = 1e-5):
        self.scale = nnx.Param(jnp.ones(channels))
        self.bias = nnx.Param(jnp.zeros(channels))
        self.mean = nnx.BatchStat(jnp.zeros(channels))
        self.variance = nnx.BatchStat(jnp.ones(channels))
        self.momentum, self.epsilon = momentum, epsilon

    def __call__(self, x: Array, valid: Array | None) -> Array:
        dtype, x = x.dtype, x.astype(jnp.float32)  # bfloat16 is too coarse for these sums.
        scale, bias = self.scale[...], self.bias[...]
        if valid is None:
            mean, variance = self.mean[...], self.variance[...]
        else:
            count = jnp.maximum(valid.sum() * math.prod(x.shape[1:-1]), 1)
            space = tuple(range(1, x.ndim - 1))

            def average(values: Array) -> Array:
                return jnp.where(valid[:, None], values.sum(space), 0).sum(0) / count

            mean = average(x)
            variance = average(jnp.square(x - mean))
            if (renorm := _RENORM.get()) is None:
                unbiased = variance * count / jnp.maximum(count - 1, 1)
                self.mean[...] += (1 - self.momentum) * (mean - self.mean[...])
                self.variance[...] += (1 - self.momentum) * (unbiased - self.variance[...])
            else:
                r, d = self._corrections(renorm, *lax.stop_gradient((mean, variance)))
                scale, bias = scale * r, scale * d + bias
        return ((x - mean) * (scale * lax.rsqrt(variance + self.epsilon)) + bias).astype(dtype)

    def _corrections(self, renorm: Renorm, mean: Array, variance: Array) -> tuple[Array, Array]:
        """r and d of batch renormalisation (Ioffe, 2017). Also moves the stored statistics.

        It averages σ, which is kept as σ² − ε so that inference is that of batch normalisation.
        """
        sigma, batch_sigma = (jnp.sqrt(v + self.epsilon) for v in (self.variance[...], variance))
        r = jnp.clip(batch_sigma / sigma, 1 / renorm.r_max, renorm.r_max)
        d = jnp.clip((mean - self.mean[...]) / sigma, -renorm.d_max, renorm.d_max)
        change = renorm.rate * (batch_sigma - sigma)
        self.mean[...] += renorm.rate * (mean - self.mean[...])
        self.variance[...] += change * (2 * sigma + change)
        return r, d


@contextlib.contextmanager
def renormalising(renorm: Renorm | None) -> Iterator[None]:
    """Reaches each `BatchNorm` that is traced within, so that no network has to hand it down."""
    token = _RENORM.set(renorm)
    try:
        yield
    finally:
        _RENORM.reset(token)


class ConvNorm(nnx.Module):
    """A convolution, padded alike on both sides (unlike "SAME"), then batch normalisation."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        stride: int,
        init: Initializer,
        rngs: nnx.Rngs,
        **options: Any,  # For `nnx.Conv`.
    ):
        self.conv = nnx.Conv(
            inputs,
            outputs,
            (size, size),
            stride,
            padding=size // 2,
            use_bias=False,
            kernel_init=init,
            rngs=rngs,
            **options,
        )
        self.norm = BatchNorm(outputs)

    def __call__(self, x: Array, valid: Array | None) -> Array:
        return self.norm(self.conv(x), valid)
