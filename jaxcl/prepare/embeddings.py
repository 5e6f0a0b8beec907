"""A data set of sentences as a pretrained encoder sees it. It runs once, for all runs."""

import dataclasses
import functools
import sys
from collections.abc import Mapping

import jax
import numpy as np

from jaxcl.data import cache, texts
from jaxcl.data.dataset import Dataset
from jaxcl.data.inputs import Lazy
from jaxcl.models.sentences import SentenceEncoder

_PIECE_ROWS = 2048  # The most that a kill loses.


def embedded(sentences: Dataset, encoder: SentenceEncoder, shown: bool) -> Dataset:
    """Put embeddings in the sentences' place. None is computed until a row is read.

    Their last bits depend on the machine, so the fingerprint is the text's and the encoder's.
    """
    fingerprint = sentences.fingerprint[:32] + encoder.fingerprint

    def lazy(read: functools.partial[np.ndarray], split: str) -> Lazy:
        rows = np.arange(len(sentences.splits[split].y))
        return Lazy(read, rows, (encoder.size.width,), np.dtype(np.float32))

    def embed(split: str, rows: np.ndarray) -> np.ndarray:
        if shown and split == "train" and rows[0] == 0:
            print("Embedding the sentences, once", file=sys.stderr)
        return encoder.features(texts.from_rows(sentences.splits[split].x[rows]))

    @functools.cache
    def stored() -> Mapping[str, np.ndarray]:
        folder = cache.folder_for("embeddings", [fingerprint, jax.default_backend()])
        splits = {name: lazy(functools.partial(embed, name), name) for name in sentences.splits}
        return cache.store("embeddings", folder, splits, _PIECE_ROWS)

    def read(split: str, rows: np.ndarray) -> np.ndarray:
        return stored()[split][rows]

    train, test = (
        split._replace(x=lazy(functools.partial(read, name), name))
        for name, split in sentences.splits.items()
    )
    mean, std = encoder.scale
    summary = sentences.summary._replace(fingerprint=fingerprint, mean=mean, std=std)
    return dataclasses.replace(sentences, train=train, test=test).with_summary(summary)
