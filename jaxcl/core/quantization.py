"""Inputs as the memory holds them: as they are, or with fewer bits a value."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxcl.utils.pytree import Tree


@dataclasses.dataclass(frozen=True)
class Quantization:
    """Values are standardised first, so that a feature with a large scale drowns no other."""

    dtype: str = "float32"
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    def pack(self, x: Array) -> Tree:
        """`x[rows, ...]`. Whole numbers are left alone."""
        if self.dtype == "float32" or x.dtype != jnp.float32:
            return x
        x = (x - jnp.array(self.mean, x.dtype)) / jnp.array(self.std, x.dtype)
        if self.dtype == "bfloat16":
            return x.astype(jnp.bfloat16)
        # 256 even levels over each row's own range. After a ReLU, zero stays exact.
        within = tuple(range(1, x.ndim))
        low = x.min(within, keepdims=True)
        step = (x.max(within, keepdims=True) - low) / 255
        levels = jnp.round((x - low) / jnp.where(step > 0, step, 1))
        return {"levels": levels.clip(0, 255).astype(jnp.uint8), "low": low, "step": step}

    def unpack(self, packed: Tree) -> Array:
        if self.dtype == "float32" or packed is None:
            return packed
        if self.dtype == "bfloat16":
            x = packed.astype(jnp.float32)
        else:
            x = packed["low"] + packed["step"] * packed["levels"]
        return x * jnp.array(self.std, x.dtype) + jnp.array(self.mean, x.dtype)
