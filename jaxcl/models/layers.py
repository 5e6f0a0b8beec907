"""Layers with PyTorch's conventions, which the papers' figures rest on."""

import contextlib
import contextvars
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.nn.initializers import Initializer, variance_scaling

from jaxcl.core.state import Renorm
from jaxcl.kernels import normalisation

# The real rows of the training pass that is being traced, and None in inference.
VALID: contextvars.ContextVar[Array | None] = contextvars.ContextVar("valid", default=None)
# It reaches each `BatchNorm` that is traced, so that no network has to hand it down.
RENORM: contextvars.ContextVar[Renorm | None] = contextvars.ContextVar("renorm", default=None)

Moments = tuple[Array, Array]  # The mean and the variance.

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

    use_running_average = False  # Even in training.

    def __init__(self, channels: int, momentum: float = 0.9, epsilon: float = 1e-5):
        self.scale = nnx.Param(jnp.ones(channels))
        self.bias = nnx.Param(jnp.zeros(channels))
        self.mean = nnx.BatchStat(jnp.zeros(channels))
        self.variance = nnx.BatchStat(jnp.ones(channels))
        self.momentum = momentum
        self.epsilon = epsilon

    def __call__(
        self, x: Array, valid: Array | None, shortcut: Array | None = None, relu: bool = False
    ) -> Array:
        """Return relu(normalised x + shortcut), as far as asked: together, in fewer passes."""
        valid = None if self.use_running_average else valid
        dtype = x.dtype
        x = x.astype(jnp.float32)  # bfloat16 is too coarse for these sums.
        scale = self.scale[...]
        bias = self.bias[...]
        if valid is None:
            mean = self.mean[...]
            variance = self.variance[...]
        else:
            mean, variance = normalisation.moments(x, valid)
            renorm = RENORM.get()
            if renorm is None:
                stored = self.mean[...], self.variance[...]
                count = normalisation.count(x, valid)
                moved = _moved(self.momentum, stored, (mean, variance), count)
                self._store(*moved)
            else:
                r, d = self._corrections(renorm, *lax.stop_gradient((mean, variance)))
                scale = scale * r
                bias = self.scale[...] * d + bias
        scale = scale.astype(jnp.float32)
        bias = bias.astype(jnp.float32)
        shortcut = None if shortcut is None else shortcut.astype(jnp.float32)
        operands = normalisation.Operands(x, mean, variance, scale, bias, shortcut)
        return normalisation.normalise(operands, valid, self.epsilon, relu).astype(dtype)

    def _corrections(self, renorm: Renorm, mean: Array, variance: Array) -> tuple[Array, Array]:
        """Return r and d of batch renormalisation (Ioffe, 2017), and move the stored statistics.

        It averages σ, which is kept as σ² − ε so that inference is that of batch normalisation.
        """
        sigma, batch_sigma = (jnp.sqrt(v + self.epsilon) for v in (self.variance[...], variance))
        r = jnp.clip(batch_sigma / sigma, 1 / renorm.r_max, renorm.r_max)
        d = jnp.clip((mean - self.mean[...]) / sigma, -renorm.d_max, renorm.d_max)
        change = renorm.rate * (batch_sigma - sigma)
        moved_mean = self.mean[...] + renorm.rate * (mean - self.mean[...])
        self._store(moved_mean, self.variance[...] + change * (2 * sigma + change))
        return r, d

    def _store(self, mean: Array, variance: Array) -> None:
        # Assigning to `[...]` asks a tracer for its sharding, and JAX then searches the trace.
        self.mean.set_value(mean)
        self.variance.set_value(variance)


@functools.partial(jax.jit, static_argnums=0)  # So that layers of one width are traced once.
def _moved(momentum: float, stored: Moments, batch: Moments, count: Array) -> Moments:
    mean = stored[0] + (1 - momentum) * (batch[0] - stored[0])
    unbiased = batch[1] * count / jnp.maximum(count - 1, 1)
    return mean, stored[1] + (1 - momentum) * (unbiased - stored[1])


@contextlib.contextmanager
def assigned(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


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

    def __call__(
        self, x: Array, valid: Array | None, shortcut: Array | None = None, relu: bool = False
    ) -> Array:
        return self.norm(self.conv(x), valid, shortcut, relu)
