"""Sentences as a data set holds them: rows of UTF-8, which are split and compared as any others."""

from collections.abc import Sequence

import numpy as np

from jaxcl.data.inputs import Lazy

_LONGEST = 8192  # Bytes. No encoder reads further than 512 tokens.


def as_rows(sentences: Sequence[str]) -> Lazy:
    """Return [sentences, bytes] uint8, padded with zeros."""
    encoded = [sentence.encode(errors="replace")[:_LONGEST] for sentence in sentences]
    width = max(1, *map(len, encoded))

    def read(rows: np.ndarray) -> np.ndarray:
        return np.array([encoded[row] for row in rows], f"S{width}").view(np.uint8)

    return Lazy(read, np.arange(len(encoded)), (width,), np.dtype(np.uint8))


def from_rows(x: np.ndarray) -> list[str]:
    return [row.tobytes().rstrip(b"\0").decode(errors="ignore") for row in x]
