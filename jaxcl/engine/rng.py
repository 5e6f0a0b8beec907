"""Random keys from (seed, purpose, step). None is carried along, so resuming is exact."""

import enum
import zlib

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl.methods.base import Part


class Purpose(enum.IntEnum):
    WEIGHTS = 0
    DRAW = 1
    OFFER = 2
    AUGMENT = 3
    DROPOUT = 4
    SETUP = 5
    HOOKS = 6
    NOISE = 7


def key_for(seed: Array | int, purpose: Purpose, step: Array | int | None = 0) -> Array:
    """The same for all methods, which so agree on their random choices."""
    words = jnp.array([purpose, seed], jnp.uint32)
    key = jax.random.wrap_key_data(words, impl="threefry2x32")
    return key if step is None else jax.random.fold_in(key, step)


def key_of(part: Part, key: Array) -> Array:
    """By its name, so that adding a part changes no other's random numbers."""
    return jax.random.fold_in(key, zlib.crc32(part.name.encode()) >> 1)
