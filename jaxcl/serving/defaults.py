"""How a learner reads inputs like its sample, and what it learns with if it has no config."""

import dataclasses
from typing import Any

import numpy as np

from jaxcl.config.schema import Config
from jaxcl.errors import InputError
from jaxcl.models.pretrained import sentences as pretrained
from jaxcl.models.settings import Model
from jaxcl.serving import inputs, readers, tables
from jaxcl.serving.standalone import USUAL, Standalone
from jaxcl.utils import paths

FOR_PHOTOGRAPHS = "facebook/dinov2-small"


def setup_for(
    sample: Any, classes: int, method: str, config: Config | None, seed: int, encoder: str | None
) -> Standalone:
    reader: readers.Reader = None
    takes_ids = isinstance(config, Config) and config.model.input_dtype == "int32"
    if readers.are_sentences(sample):
        source = encoder or (config.data.encoder if isinstance(config, Config) else None)
        reader = readers.Sentences(pretrained.load(source, paths.data(None)))
    elif not takes_ids and tables.is_table(sample):
        reader = tables.Table.for_sample(sample)
    has_head = config is None and method in ("steady", "random_lda")
    if (has_head or (encoder and config is None)) and not reader and _are_photographs(sample):
        model = Model(name="vit", weights=encoder or FOR_PHOTOGRAPHS, tuning="head")
        config = dataclasses.replace(USUAL, model=model)
    elif encoder and not isinstance(reader, readers.Sentences):
        raise InputError(
            "encoder is for sentences, and for photographs without a config. With one, set "
            "model.weights."
        )
    elif has_head:
        config = dataclasses.replace(USUAL, model=Model(name="linear"))
    clips = not (takes_ids or isinstance(reader, readers.Sentences))
    return Standalone.for_sample(sample, classes, method, config, seed, reader, clips)


def _are_photographs(sample: Any) -> bool:
    if inputs.image_files(sample, "sample"):
        return True
    array = np.asarray(sample)
    return array.dtype == np.uint8 and array.ndim == 4 and 3 in (array.shape[1], array.shape[3])
