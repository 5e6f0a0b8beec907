"""A learner that is given DataFrames in any order is one that is given arrays in the same."""

import numpy as np
import pandas as pd
import pyarrow
import pytest

import jaxcl
from jaxcl import InputError, Learner
from jaxcl.main import main
from tests.serving.blobs import PROBE
from tests.support import assert_same, load, run, tiny

X, Y = PROBE
TABLE = pd.DataFrame(X, columns=["age", "height", 7, "größe", "a", "b"])
MIXED, REVERSED = TABLE.iloc[:, [2, 0, 5, 3, 1, 4]], TABLE.iloc[:, ::-1]


def learner(sample, **options):
    return Learner(sample, 6, "er", tiny(), **options)


@pytest.fixture
def plain():
    own = learner(X, probe=(X, Y))
    return own, own.observe(X, Y)


@pytest.mark.filterwarnings("error")
def test_columns_are_matched_wherever_inputs_go(plain):
    (expected, observed), own = plain, learner(TABLE, probe=(REVERSED, Y))
    assert_same(vars(own.observe(MIXED, Y)), vars(observed))
    own.save("saved")
    own.export("model")
    loaded, arrow = Learner.load("saved"), pyarrow.table({str(c): MIXED[c] for c in MIXED})
    for model in own, loaded, jaxcl.load_model("model"):
        for x in REVERSED, arrow, X, pd.DataFrame(X):
            np.testing.assert_allclose(model.logits(x), expected.logits(X), atol=1e-6)
    assert_same(vars(loaded.observe(REVERSED, Y)), vars(expected.observe(X, Y)))


def test_after_a_sample_with_no_names_the_first_table_gives_them(plain):
    own = learner(X)
    with pytest.warns(UserWarning, match="taken in the order that they have"):
        own.observe(TABLE, Y)
    assert_same(own.logits(MIXED), plain[0].logits(X))


def test_a_test_set_is_matched_to_the_training_set():
    data = load(
        {"x_train": TABLE[:240], "y_train": Y[:240], "x_test": MIXED[240:], "y_test": Y[240:]}
    )
    np.testing.assert_allclose(data.test.x[:], X[240:], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*no test set")
def test_a_run_hands_its_columns_on():
    run(tiny({"data.source": {"x": TABLE, "y": Y}, "data.classes": None, "seeds": "0"}))
    assert main(["export", "work", "--out=model"]) == 0
    for model in Learner.from_run("work"), jaxcl.load_model("model"):
        assert_same(model.logits(MIXED), model.logits(X))


def test_numbered_columns_are_matched_too(plain):
    own = learner(numbered := pd.DataFrame(X))
    own.observe(numbered[[3, 1, 5, 0, 4, 2]], Y)
    assert_same(own.logits(X), plain[0].logits(X))


@pytest.mark.parametrize(
    ("sample", "x", "message"),
    [
        (TABLE, TABLE.rename(columns={"age": "Age"}), "lacks 'age' and has 'Age' besides"),
        (TABLE, TABLE.assign(label="cat"), "but has 'label' besides"),
        (TABLE, TABLE.drop(columns=7), "but lacks '7'"),
        (TABLE.set_axis([*"aabcde"], axis=1), TABLE.set_axis([*"abcdea"], axis=1), "the same name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_columns_are_named(sample, x, message):
    with pytest.raises(InputError, match=message):
        learner(sample).observe(x, Y)
