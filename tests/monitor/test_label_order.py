"""A monitor orders labels as the readers do, and never guesses what a column of logits is."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxcl
from jaxcl.data.labels import encode
from jaxcl.monitor import scoring

Y = np.repeat(np.arange(4), [1, 2, 3, 4])
PERFECT = np.eye(4)[Y]
DAYS = np.array(["day1", "day2", "day10", "day11"])


def stored(kind="classes"):
    return json.loads(Path("work/config.json").read_text())["monitor"][kind]


def accuracy(labels, predictions, method="mine", **options):
    with jaxcl.Monitor("work", labels, method, **options) as monitor:
        monitor.record(predictions)
    return jaxcl.load("work").trace(method).accuracy.item()


TWO_ORDERS = {
    "digits": np.array(["8", "9", "10", "11"]),
    "negative": np.array(["-2", "-1", "0", "1"]),
    "fractions": np.array(["0.5", "2.5", "10.5", "11"]),
    "within text": DAYS,
    "mixed": np.array(["2", "10", "cat", "dog"]),
    "bytes": DAYS.astype(bytes),
    "bytes as objects": DAYS.astype(bytes).astype(object),
}


@pytest.mark.parametrize("kind", TWO_ORDERS)
def test_logits_need_classes_where_text_and_value_disagree(kind):
    names = TWO_ORDERS[kind]
    with pytest.raises(jaxcl.InputError, match=r"as plain text.*classes=\.\.\."):
        accuracy(names[Y], PERFECT)
    assert stored() == list(encode({"y": names[Y]})[0]) == names.astype(str).tolist()
    assert accuracy(names[Y], PERFECT, "by_value", classes=names) == 1
    as_text, index = np.unique(names[Y], return_inverse=True)
    assert accuracy(names[Y], np.eye(4)[index], "as_text", classes=as_text) == 1
    assert accuracy(names[Y], names[Y], "labels") == 1


@pytest.mark.parametrize(
    "labels",
    [
        Y.astype(str),
        np.array(["Zebra", "ant", "bee", "cat"])[Y],
        np.array(["n01", "n02", "n10", "n11"])[Y],
        np.array([b"a", b"b", b"c", b"caf\xe9"])[Y],
        np.array([8, 9, 10, 11])[Y],
        Y > 1,
        pd.Series(Y > 1, dtype="category"),
        pd.Series(np.array(list("abcd"))[Y], dtype="category"),
    ],
)
def test_logits_need_nothing_where_labels_have_one_order(labels):
    names, (index,) = encode({"y": np.asarray(labels)})
    assert accuracy(labels, np.eye(len(names))[index]) == 1


@pytest.mark.parametrize(
    "categories", [["low", "mid", "high", "top"], [3, 2, 1, 0], [1, 2, 3, 4, 5]], ids=str
)
@pytest.mark.parametrize("wrap", [pd.Categorical, pd.Series])
def test_logits_need_classes_where_a_categorical_has_an_order_of_its_own(categories, wrap):
    labels = wrap(pd.Categorical.from_codes(Y, categories))
    logits = np.eye(len(categories))[Y]
    with pytest.raises(jaxcl.InputError, match=r"as the categories.*classes=\.\.\."):
        accuracy(labels, logits)
    assert accuracy(labels, logits, classes=categories) == 1


def test_domains_are_ordered_as_classes_are():
    accuracy(Y, Y, probe_domains=DAYS[Y])
    assert stored("domains") == DAYS.tolist()


def test_a_directory_in_the_order_of_plain_text_keeps_it(monkeypatch):
    labels = DAYS[Y]
    only_day2 = np.full(len(Y), "day2")
    with monkeypatch.context() as format_6:
        format_6.setattr(scoring, "sort_names", sorted)
        accuracy(labels, only_day2, probe_domains=labels)
    with jaxcl.Monitor("work", labels, probe_domains=labels, classes=DAYS, resume_at=1) as monitor:
        monitor.record(np.eye(4)[np.ones_like(Y)])
    accuracy(labels, only_day2, "other", probe_domains=labels)
    assert stored() == stored("domains") == ["day1", "day10", "day11", "day2"]
    results = jaxcl.load("work")
    assert results.trace("mine").class_accuracy.tolist() == [[0, 0, 0, 1]] * 2
    assert results.trace("other").class_accuracy.tolist() == [[0, 0, 0, 1]]
