import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from jaxcl import InputError
from jaxcl.models.pretrained import hub, sentences
from tests.models.sentences import ENCODERS, ODD, RECORDED


@pytest.mark.parametrize("kind", ["bert", pytest.param("mpnet", marks=pytest.mark.slow)])
def test_embeddings_are_those_of_sentence_transformers_however_they_are_packed(kind, downloaded):
    encoder = sentences.load(downloaded(ENCODERS[kind]), Path())
    expected = np.load(RECORDED)[kind]
    np.testing.assert_allclose(encoder.embed(ODD), expected, rtol=0, atol=1e-5)
    many = np.resize([0, 1, 2, 3, 5], 90)
    np.testing.assert_allclose(encoder.embed([ODD[i] for i in many]), expected[many], atol=1e-5)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", {"model_type": "roberta"}, "model_type=roberta"),
        ("config.json", {"hidden_act": "relu"}, "hidden_act=relu"),
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "the pooling mean_tokens and"),
    ],
)
def test_a_model_that_computes_otherwise_is_refused(file, change, message, sentence_encoder):
    folder = Path(shutil.copytree(hub.locate(sentence_encoder, Path())[0].parent, "mine"))
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | change))
    with pytest.raises(InputError, match=message):
        sentences.load("mine", Path())
