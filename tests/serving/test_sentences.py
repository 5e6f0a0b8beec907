import pickle

import numpy as np
import pandas as pd
import pytest

import jaxcl
from jaxcl import InputError, Learner
from jaxcl.main import main
from tests.models.sentences import topics
from tests.support import assert_same, example

X, Y = topics()
NEW = ["two ripe bananas", "a screwdriver", "the seagulls", "a rowing boat"]
EXPECTED = ["fruit", "tool", "bird", "boat"]


def test_it_learns_forgets_and_is_stored_with_its_encoder(sentence_encoder, monkeypatch):
    own = Learner(["Hello"], 5)
    for label in EXPECTED:
        own.observe(list(X[label == Y]), Y[label == Y])
    assert own.predict(pd.Series(NEW)).tolist() == EXPECTED
    before = own.logits(NEW)
    own.observe(NEW, ["other"] * 4)
    own.forget(NEW[::-1], ["other"] * 4)
    np.testing.assert_allclose(own.logits(NEW), before, atol=1e-3 * before.std())
    bad = [(x, "a list of sentences") for x in ("one", {"text": "one"}, {"one", "two"})]
    for x, message in *bad, (["one", None], "Row 1 of x is None"):
        with pytest.raises(InputError, match=message):
            own.predict(x)
    own.export("model")
    monkeypatch.setattr("jaxcl.models.pretrained.hub.locate", None)
    for model in pickle.loads(pickle.dumps(own)), jaxcl.load_model("model"):
        assert_same(model.logits(NEW), own.logits(NEW))


def test_the_readmes_example(sentence_encoder, capsys):
    exec(code := example("../README.md"), scope := {})
    assert capsys.readouterr().out == "['closing']\n" and len(code.splitlines()) <= 10
    assert scope["learner"].class_names == ("delivery", "pin")


def test_a_run_on_a_file_of_sentences_is_exported_and_continued(sentence_encoder):
    pd.DataFrame({"text": X, "label": Y}).to_json("mine.jsonl", orient="records", lines=True)
    changes = {"data.source": "mine.jsonl", "stream.tasks": 2, "methods": "ncm", "seeds": "0"}
    results = jaxcl.run(jaxcl.load_config("banking77", changes), "work")
    assert results.rows[0]["acc"] > 0.9
    assert main(["export", "work", "--out=model"]) == 0
    for model in jaxcl.load_model("model"), Learner.from_run("work"):
        assert model.predict(NEW).tolist() == EXPECTED
