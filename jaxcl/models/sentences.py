"""Embed sentences as sentence-transformers does: tokens, a BERT, and their mean or the first."""

import collections
import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers
from jax import Array, lax
from tokenizers import normalizers

from jaxcl.kernels import Program, tuned
from jaxcl.models.bert import Bert, BertDimensions
from jaxcl.utils.pytree import Tree

DEFAULT = "sentence-transformers/all-MiniLM-L6-v2"

_NARROWEST = 32  # Tokens of a row.
_BLOCK_TOKENS = 1024
_SINGLY = 1 / 4  # Of a block. So few rows are quicker one by one.


@functools.partial(Program, static_argnums=0)
def _tokens(size: BertDimensions, params: Tree, packed: Array) -> Array:
    with jax.default_matmul_precision("highest"):
        return tuned(Bert(size).apply)({"params": params}, *packed)


@dataclasses.dataclass(frozen=True, eq=False)
class SentenceEncoder:
    """Its field names are a stored format."""

    size: BertDimensions
    tokenizer: str  # As tokenizer.json has it.
    longest: int  # Tokens. The rest of a sentence is left out.
    lower_case: bool
    pooling: Literal["mean", "first"]
    normalises: bool
    params: Tree

    def embed(self, sentences: Sequence[str]) -> np.ndarray:
        """Return [sentences, width] float32."""
        texts = [text.lower() if self.lower_case else text for text in map(str.strip, sentences)]
        ids = [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts)]
        embeddings = np.zeros((len(ids), self.size.width), np.float32)
        for block, width in _blocks(list(map(len, ids))):
            packed = _packed(block, width, ids)
            with jax.enable_x64(False):
                tokens = np.asarray(_tokens(self.size, self._on_device, packed))
            _, positions, owners = packed
            pooled = (owners >= 0) & ((positions == 0) | (self.pooling == "mean"))
            own = owners[pooled]
            starts = np.flatnonzero(np.diff(own, prepend=-1))
            counts = np.diff(starts, append=len(own))
            embeddings[own[starts]] = np.add.reduceat(tokens[pooled], starts) / counts[:, None]
        return _unit(embeddings) if self.normalises else embeddings

    def features(self, sentences: Sequence[str]) -> np.ndarray:
        """Return what is learnt from: [sentences, width] embeddings of length 1."""
        return _unit(self.embed(sentences))

    def padded_features(self, ids: Array, mask: Array) -> Array:
        """Return `features` of [sentences, tokens], as `padding_tokenizer` makes them."""
        positions = lax.broadcasted_iota(jnp.int32, ids.shape, 1)
        tokens: Any = Bert(self.size).apply({"params": self._on_device}, ids, positions, mask)
        pooled = mask if self.pooling == "mean" else positions == 0
        return _unit((tokens * pooled[..., None].astype(jnp.float32)).sum(1))

    def padding_tokenizer(self) -> str:
        """Return a tokenizer.json that prepares a batch all by itself."""
        tokenizer = tokenizers.Tokenizer.from_str(self._tokenizer.to_str())
        steps = [normalizers.Strip(), normalizers.Lowercase() if self.lower_case else None]
        tokenizer.normalizer = normalizers.Sequence([*filter(None, [*steps, tokenizer.normalizer])])
        tokenizer.enable_padding()
        return tokenizer.to_str()

    @property
    def scale(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Return the mean and deviation of `features`. They owe nothing to any data."""
        return (0.0,), (1 / math.sqrt(self.size.width),)

    @functools.cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(json.dumps(self.about(), sort_keys=True).encode())
        for leaf in jax.tree.leaves(self.params):
            digest.update(np.ascontiguousarray(leaf).data)
        return digest.hexdigest()[:32]

    def about(self) -> dict[str, Any]:
        """Describe all but `params`, as plain data."""
        names = [field.name for field in dataclasses.fields(self) if field.name != "params"]
        return {name: getattr(self, name) for name in names} | {"size": vars(self.size)}

    @classmethod
    def from_about(cls, about: Mapping[str, Any], params: Tree) -> "SentenceEncoder":
        return cls(**{**about, "size": BertDimensions(**about["size"]), "params": params})

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_about, (self.about(), self.params)

    @functools.cached_property
    def _tokenizer(self) -> tokenizers.Tokenizer:
        tokenizer = tokenizers.Tokenizer.from_str(self.tokenizer)
        tokenizer.no_padding()
        tokenizer.enable_truncation(self.longest)
        return tokenizer

    @functools.cached_property
    def _on_device(self) -> Tree:
        return jax.device_put(self.params)


def _unit(rows: Any) -> Any:
    return rows / ((rows * rows).sum(1, keepdims=True) ** 0.5).clip(1e-12)


def _blocks(lengths: Sequence[int]) -> Iterator[tuple[list[list[int]], int]]:
    """Yield rows of sentences' numbers, and their width. A width has blocks of two sizes."""
    by_width = collections.defaultdict(list)
    for width, row in _rows(lengths):
        by_width[width].append(row)
    for width, rows in by_width.items():
        size = max(1, _BLOCK_TOKENS // width)
        for start in range(0, len(rows), size):
            block = rows[start : start + size]
            if len(block) <= _SINGLY * size:
                yield from (([row], width) for row in block)
            else:
                yield block + [[]] * (size - len(block)), width


def _rows(lengths: Sequence[int]) -> Iterator[tuple[int, list[int]]]:
    """Start each row with the longest sentence that is left, and go on with the longest to fit."""
    waiting = collections.defaultdict(list)
    for number, length in enumerate(lengths):
        waiting[length].append(number)
    while waiting:
        room = width = max(_NARROWEST, 1 << (max(waiting) - 1).bit_length())
        row = []
        while length := max((each for each in waiting if each <= room), default=0):
            row.append(waiting[length].pop())
            room -= length
            if not waiting[length]:
                del waiting[length]
        yield width, row


def _packed(block: Sequence[Sequence[int]], width: int, ids: Sequence[Sequence[int]]) -> np.ndarray:
    """Return [3, rows, width]: each token's id, its position, and its sentence or else -1."""
    packed = np.zeros((3, len(block), width), np.int32)
    packed[2] = -1
    for row, numbers in enumerate(block):
        tokens = [(token, i, n) for n in numbers for i, token in enumerate(ids[n])]
        packed[:, row, : len(tokens)] = np.reshape(tokens, (-1, 3)).T
    return packed
