"""BERT (Devlin et al., 2019), and MPNet (Song et al., 2020), which adds relative positions.

Several sentences share a row of tokens, so that few are padding and few shapes are compiled.
"""

import dataclasses
import functools
import math

import jax.numpy as jnp
import numpy as np
from flax import linen
from jax import Array, lax

from jaxcl.models.transformer import attention, gelu

_FURTHEST = 128  # MPNet tells no greater distances apart.


@dataclasses.dataclass(frozen=True)
class BertDimensions:
    """What a checkpoint says of its network. The field names are a stored format."""

    vocabulary: int
    positions: int
    width: int
    hidden: int
    depth: int
    heads: int
    epsilon: float
    buckets: int  # Of relative positions. BERT has none.


class Bert(linen.Module):
    size: BertDimensions

    @linen.compact
    def __call__(self, ids: Array, positions: Array, sentences: Array) -> Array:
        """Embed [rows, tokens] as [rows, tokens, width]. Each attends within its own sentence."""
        size = self.size
        # The fast variance loses digits in the few channels whose values are huge.
        norm = functools.partial(linen.LayerNorm, size.epsilon, use_fast_variance=False)
        x = linen.Embed(size.vocabulary, size.width, name="words")(ids)
        x += linen.Embed(size.positions, size.width, name="positions")(positions)
        x = norm(name="norm")(x)
        bias = jnp.where(sentences[:, None, :, None] == sentences[:, None, None], 0, -1e30)
        if size.buckets:
            relative = linen.Embed(size.buckets, size.heads, name="relative")
            bias += relative(_buckets(ids.shape[1], size.buckets)).transpose(2, 0, 1)
        for i in range(size.depth):
            roles = (linen.Dense(size.width, name=f"{r}{i}")(x) for r in ("query", "key", "value"))
            query, key, value = roles
            attended = attention(query, key, value, size.heads, bias)
            x = norm(name=f"first{i}")(x + linen.Dense(size.width, name=f"output{i}")(attended))
            hidden = gelu(linen.Dense(size.hidden, name=f"up{i}")(x))
            x = norm(name=f"second{i}")(x + linen.Dense(size.width, name=f"down{i}")(hidden))
        return x


def _buckets(tokens: int, buckets: int) -> Array:
    """Number each [query, key] distance: exactly if it is short, and else by its logarithm."""
    ahead = np.arange(-_FURTHEST, _FURTHEST + 1)
    distance = np.abs(ahead)
    each_way = buckets // 2
    exact = each_way // 2
    share = np.log(np.maximum(distance, exact) / exact) / math.log(_FURTHEST / exact)
    coarse = np.minimum(exact + (share * (each_way - exact) + 1e-9).astype(int), each_way - 1)
    table = np.where(distance < exact, distance, coarse) + each_way * (ahead > 0)
    query, key = (lax.broadcasted_iota(jnp.int32, (tokens, tokens), axis) for axis in (0, 1))
    return jnp.asarray(table, jnp.int32)[(key - query).clip(-_FURTHEST, _FURTHEST) + _FURTHEST]
