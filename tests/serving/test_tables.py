from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import pytest

import jaxcl
from jaxcl import InputError, Learner


def table(rows, sites=("north", "south"), seed=0):
    """The label needs every column, and a gap in `count` tells too."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "Size": random.choice([-500.5, 700.25], rows),
            "count": pd.array(random.choice([1, 2, None], rows), "Int64"),
            "open": random.random(rows) < 0.5,
            "site": random.choice(sites, rows),
        }
    )
    signs = frame["Size"] > 0, frame["count"].isna(), frame["open"], frame["site"].isin(sites[::2])
    return frame, 2 ** np.arange(4) @ np.array(signs)


def taught():
    x, y = table(400)
    own = Learner(x[:100], 16)
    own.observe(x, y)
    return own


def test_every_form_of_a_table_gives_the_same_logits():
    own, (x, y) = taught(), table(50, seed=1)
    assert (own.predict(x) == y).all()
    x.to_csv("plain.csv", index=False)
    x.to_csv("excel.csv", index=False, sep=";", decimal=",", encoding="utf-8-sig")
    x.to_parquet("table.parquet")
    records = [{k: v for k, v in row.items() if v is not None} for row in x.to_dict("records")]
    forms = x[x.columns[::-1]], x.convert_dtypes(), x.astype({"site": "category"}), records
    forms += pyarrow.table(x), x.to_numpy(), "plain.csv", "excel.csv", "table.parquet"
    own.export("model")
    own.save("saved")
    for model in own, jaxcl.load_model("model"), Learner.load("saved"):
        for form in forms:
            np.testing.assert_array_equal(model.logits(form), own.logits(x))


def test_categories_that_come_later_are_told_apart():
    own, later = taught(), ("east", "west", "coast", None)
    own.observe(*table(800, later))
    for sites in later, ("north", "south"):
        x, y = table(100, sites, 1)
        assert (own.predict(x) == y).all()


def test_a_file_keeps_its_text_and_its_empty_rows():
    x = pd.DataFrame(
        {
            "city": ["Austin, TX", "1,2", None, "NA"],
            "code": pd.Categorical(["02134", "2134", None, "10001"]),
            "open": pd.array([None, True, None, False], "boolean"),
            "size": [1.5, None, None, 2],
        }
    )
    own = Learner(x, 4)
    own.observe(x, range(4))
    x.to_csv("plain.csv", index=False)
    Path("r.csv").write_text(Path("plain.csv").read_text().replace("True,\n", "TRUE,NA\n"))
    x.to_json("lines.jsonl", orient="records", lines=True)
    x.to_parquet("table.parquet")
    for form in "plain.csv", "r.csv", "lines.jsonl", "table.parquet":
        np.testing.assert_array_equal(own.logits(form), own.logits(x))
    with pytest.raises(InputError, match="decimal or mark thousands"):
        own.predict(x.assign(size="1,234"))


def test_codes_are_the_same_where_a_gap_has_made_them_floats():
    x = pd.DataFrame({"zip": [10115, 20095, 80331, 99999] * 5, "size": 1.0})
    own = Learner(x[:3].astype({"zip": "category"}), 4)
    own.observe(x, x["zip"])
    x.loc[0, "zip"] = np.nan
    x.to_csv("gap.csv", index=False)
    assert "99999.0" in Path("gap.csv").read_text()
    assert own.predict("gap.csv")[1:].tolist() == x["zip"][1:].tolist()


@pytest.mark.parametrize("form", [lambda x: x, lambda x: x.to_dict("records")])
@pytest.mark.parametrize("sample", [lambda x: np.vstack([x, [np.nan] * 2]), pd.DataFrame])
def test_the_first_names_hold_where_the_sample_had_none(sample, form):
    x = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 2)), columns=["a", "b"])
    own = Learner(sample(x.to_numpy()), 2)
    with pytest.warns(UserWarning, match="taken in the order"):
        own.observe(x, x["a"] > 0)
    own.observe(form(x[["b", "a"]]), x["a"] > 0)
    own.export("model")
    own.save("saved")
    for model in own, jaxcl.load_model("model"), Learner.load("saved"):
        assert (model.predict(form(x[["b", "a"]])) == (x["a"] > 0)).mean() > 0.95


def test_columns_that_are_named_by_number_keep_their_order():
    x = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 2)))
    own = Learner(x, 2)
    own.observe(x[[1, 0]], x[0] > 0)
    own.observe([{0: 1.0}], [True])
    assert (own.predict(x) == (x[0] > 0)).mean() > 0.95


def test_a_column_that_is_constant_in_the_sample_keeps_its_later_values():
    own = Learner(pd.DataFrame({"fee": [0.1] * 300}), 2)  # In float64, its deviation is 1e-17.
    x = pd.DataFrame({"fee": [1.1, 3.1]})
    own.observe(x, [0, 1])
    assert own.predict(x).tolist() == [0, 1]


def test_intervals_are_categories():
    age = np.arange(1, 90)
    x = pd.DataFrame({"age": pd.cut(age, [0, 45, 90])})
    own = Learner(x, 2)
    own.observe(x, age > 45)
    assert (own.predict(x) == (age > 45)).all()


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([f"row {i}x" for i in range(50)], "nearly every row"),
        ([*range(49), "?"], r"also '\?'"),
        ([[1, 2]] * 50, "lists"),
        ([None] * 50, "no value"),
        (pd.date_range("2020", periods=50), "times"),
    ],
)
def test_a_column_with_two_readings_is_refused(column, message):
    with pytest.raises(InputError, match=f"column odd .*{message}"):
        Learner(table(50)[0].assign(odd=column), 2)


def test_text_in_a_column_of_numbers_is_refused():
    with pytest.raises(InputError, match="column Size of x should have numbers"):
        taught().predict(table(2)[0].assign(Size=["1", "large"]))
