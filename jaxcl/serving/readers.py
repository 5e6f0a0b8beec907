"""What turns a learner's tables or sentences into the arrays that its network takes."""

import dataclasses
import os
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from jaxcl.data.readers.arrays import ColumnNames
from jaxcl.data.readers.images import decoding
from jaxcl.errors import InputError
from jaxcl.models.sentences import SentenceEncoder
from jaxcl.serving.tables import Table


@dataclasses.dataclass(frozen=True, eq=False)
class Sentences:
    encoder: SentenceEncoder

    def scale(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        return self.encoder.scale

    def features(self, x: Any, where: str) -> np.ndarray:
        return self.encoder.features(checked_sentences(x, where))


Reader = Table | Sentences | None


def named(reader: Reader, columns: ColumnNames) -> Reader:
    return reader.named(columns) if isinstance(reader, Table) else reader


def are_sentences(sample: Any) -> bool:
    """Tell a column of sentences from one of images' paths."""
    is_column = isinstance(sample, list | tuple) or getattr(sample, "ndim", 0) == 1
    items = list(sample) if is_column else []
    texts = [item for item in items if isinstance(item, str)]
    are_paths = [t.lower().endswith(decoding.SUFFIXES) or os.path.isfile(t) for t in texts]
    return 2 * sum(are_paths) < len(texts)


def checked_sentences(x: Any, where: str) -> list[str]:
    if isinstance(x, str | Mapping | Set) or not np.iterable(x) or getattr(x, "ndim", 1) != 1:
        raise InputError(f"{where} must be a list of sentences, with one for each row.")
    sentences = list(x)
    for row, sentence in enumerate(sentences):
        if not isinstance(sentence, str):
            raise InputError(f"Row {row} of {where} is {sentence!r:.40}, and should be text.")
    # A lone surrogate, as from a broken file, cannot be handed to the tokenizer.
    return [sentence.encode(errors="replace").decode() for sentence in sentences]


def stored(reader: Reader) -> tuple[dict[str, Any] | None, dict[str, np.ndarray]]:
    """Return a bundle's header entry `reader`, and its arrays by name."""
    if not isinstance(reader, Sentences):
        return {"table": reader.about()} if reader else None, {}
    layers = reader.encoder.params.items()
    arrays = {f"reader-{layer}-{name}": own[name] for layer, own in layers for name in own}
    return {"sentences": reader.encoder.about()}, arrays


def restored(about: Mapping[str, Any] | None, arrays: Mapping[str, np.ndarray]) -> Reader:
    if about is None:
        return None
    if "table" in about:
        return Table.from_about(about["table"])
    params: dict[str, dict[str, np.ndarray]] = {}
    for key in arrays:
        if key.startswith("reader-"):
            _, layer, name = key.split("-")
            params.setdefault(layer, {})[name] = arrays[key]
    return Sentences(SentenceEncoder.from_about(about["sentences"], params))
