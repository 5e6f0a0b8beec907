"""Each model is run by onnxruntime in a process that can import neither JAX nor jaxcl."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from jaxcl import InputError, Learner
from tests.models.sentences import ODD, topics
from tests.serving import blobs
from tests.serving.test_tables import table

pytestmark = pytest.mark.slow

MANUAL = (Path(__file__).parents[2] / "docs" / "serving.md").read_text("utf-8")
ALONE = """
import sys
sys.modules.update(dict.fromkeys(["jax", "jaxlib", "jaxcl", "onnx"]))
import json, numpy as np, onnxruntime
session = onnxruntime.InferenceSession("model/model.onnx")
about = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
given = dict(np.load("given.npz"))
{}
label, logits = session.run(None, given)
np.savez("answer.npz", label=np.array(label.tolist()), logits=logits)
"""


def assert_answers_alike(own, x, preparation="", /, **given):
    own.export("model", format="onnx")
    np.savez("given.npz", **given)
    subprocess.run([sys.executable, "-c", ALONE.replace("{}", preparation)], check=True)
    answer, logits = np.load("answer.npz"), own.logits(x)
    assert answer["label"].tolist() == own.predict(x).tolist()
    np.testing.assert_allclose(answer["logits"], logits, rtol=0, atol=2e-3 * logits.std())


def as_in_the_manual(name):
    return re.search(rf"^\| `{name}` .*: `(.+)` \|$", MANUAL, re.MULTILINE)[1]


@pytest.mark.parametrize("method", ["steady", "er", "ncm"])
def test_vectors(method):
    x, y = blobs.TEST
    own = Learner(x, 6, method)
    own.observe(x, y + 10)
    assert_answers_alike(own, x, x=x)
    with pytest.raises(InputError, match="already has"):
        own.export("model", format="onnx")


def test_a_table_with_gaps_and_later_categories():
    own = Learner(table(100)[0], 16)
    x, y = table(600, ("north", "east", "south", "west"))
    own.observe(x, [f"kind {label}" for label in y])
    preparation = f"""
import hashlib
given["categories"] = np.array([[{as_in_the_manual("categories")}] for text in given.pop("site")])
assert about["x"] == ["Size", "count", "open"] and about["categories"] == ["site"]
"""
    numbers = x[["Size", "count", "open"]].to_numpy(np.float32, na_value=np.nan)
    assert_answers_alike(own, x, preparation, x=numbers, site=x["site"].to_numpy(str))


def test_sentences(sentence_encoder):
    own = Learner(ODD, 4)
    own.observe(*topics())
    preparation = """
import tokenizers
tokenizer = tokenizers.Tokenizer.from_str(json.dumps(about["tokenizer"]))
found = tokenizer.encode_batch(given["text"].tolist())
given = {"ids": np.int32([each.ids for each in found])}
given["mask"] = np.int32([each.attention_mask for each in found])
"""
    assert_answers_alike(own, ODD, preparation, text=ODD)


@pytest.mark.parametrize("network", [None, "slim_resnet18"])
def test_photographs(network, downloaded):
    random, y = np.random.default_rng(0), np.arange(6) % 3
    x = (random.integers(100, size=(6, 32, 32, 3)) + 150 * np.eye(3)[y, None, None]).astype("u1")
    if network:
        own = Learner(x, 3, "er", blobs.tiny({"model.name": network, "model.width": 4}))
    else:
        own = Learner(x, 3, encoder=downloaded("facebook/dinov2-small"))
    own.observe(x, y)
    assert_answers_alike(own, x, x=x)
