"""Files that would give a wrong result if they were read as they first seem."""

from pathlib import Path

import numpy as np
import pandas
import pytest
from PIL import Image

from jaxcl import InputError, Learner, load_config
from jaxcl.data import texts
from jaxcl.streams.cells import ProbeChoice
from jaxcl.streams.settings import Stream
from jaxcl.streams.stream import TaskStream
from tests.support import load, prepare

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RANDOM = np.random.default_rng(0)
ROWS = 360
TABLE = pandas.DataFrame(
    {
        "label": np.arange(ROWS) % 3,
        "rooms": RANDOM.integers(1, 6, ROWS),
        "size": RANDOM.permutation(ROWS) / 8,
    }
)


@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
@pytest.mark.parametrize("columns", [["label", "rooms", "size"], ["rooms", "size", "label"]])
def test_numpys_header_does_not_shift_the_columns(delimiter, columns):
    np.savetxt("t.txt", TABLE[columns], delimiter=delimiter, header=delimiter.join(columns))
    TABLE.to_csv("clean.csv", index=False)
    assert load("t.txt").fingerprint == load("clean.csv").fingerprint


def test_numpys_header_does_not_hide_the_groups():
    columns = np.c_[np.arange(ROWS) % 36, TABLE]
    np.savetxt("t.csv", columns, delimiter=",", header="group,label,rooms,size")
    assert load("t.csv").feature_names == ("rooms", "size")


@pytest.mark.parametrize("separator", [" ", ","])
def test_a_column_named_hash_stays_a_column(separator):
    table = TABLE.rename(columns={"rooms": "#"})[["#", "size", "label"]]
    table.assign(notes=["old"] + [None] * (ROWS - 1)).to_csv("t.csv", index=False, sep=separator)
    dataset = load("t.csv", exclude="notes")
    assert dataset.feature_names == ("#", "size") and dataset.class_names == ("0", "1", "2")


@pytest.mark.parametrize("written", ["%.1f", "%.18e"])
def test_whole_labels_that_are_written_as_floats_go_by_their_values(written):
    table = TABLE.assign(label=np.arange(ROWS) % 12 + 1.0)
    table.to_csv("t.csv", index=False, float_format=written)
    dataset = load("t.csv")
    assert list(map(float, dataset.class_names)) == list(range(1, 13))
    with pytest.raises(InputError, match="Unknown class '1'"):  # It could be a position.
        TaskStream.build(dataset, Stream(task_classes=((1, 2), (10, 11))), ProbeChoice())
    named = {"stream.task_classes": f"{written},{written}/{written},{written}" % (1, 2, 10, 12)}
    stream = TaskStream.build(dataset, load_config("digits", named).stream, ProbeChoice())
    assert [np.flatnonzero(task).tolist() for task in stream.task_cells] == [[0, 1], [9, 11]]


@pytest.mark.parametrize("missing", ["NA", "nan", "NULL", "?"])
def test_a_missing_label_is_no_class_unless_it_is_trusted(missing):
    labels = TABLE.label.astype("Int64").mask(TABLE.index >= 320)
    TABLE.assign(label=labels).to_csv("t.csv", index=False, na_rep=missing)
    with pytest.raises(InputError, match=r"line 322 .*40 in all.*data\.trust=labels"):
        load("t.csv")
    assert load("t.csv", trust="labels").class_names == ("0", "1", "2", missing)


def test_rows_that_share_an_id_are_not_split_unasked():
    table = TABLE.assign(patient_id=np.arange(ROWS) % 36, class_id=TABLE.label + 7)
    table.to_csv("t.csv", index=False)
    with pytest.raises(InputError, match=r"patient_id repeats.*group.*data\.split=random"):
        load("t.csv")
    assert load("t.csv", split="random").feature_names == ("rooms", "size")
    assert load("t.csv", exclude="patient_id").feature_names == ("rooms", "size")
    table.rename(columns={"patient_id": "group"}).to_csv("t.csv", index=False)
    dataset = load("t.csv")
    assert set(dataset.train.group).isdisjoint(dataset.test.group)


def test_a_class_of_several_folders_is_not_split_unasked():
    for i, pixels in enumerate(RANDOM.integers(256, size=(60, 4, 4), dtype="u1")):
        name = ("cat", "dog")[i % 2]
        path = Path(f"clips/{name}/{name}{i % 10}/{i}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    with pytest.raises(InputError, match=r"data\.layout=class/group.*data\.split=random"):
        load("./clips")
    dataset = load("./clips", layout="class/group")
    assert set(dataset.train.group).isdisjoint(dataset.test.group)
    assert (
        load("./clips", split="random").fingerprint == load("./clips", layout="class").fingerprint
    )


def test_a_feature_that_is_named_like_a_split_is_not_dropped():
    table = TABLE.assign(stress_test=RANDOM.integers(2, size=ROWS))
    Path("both").mkdir()
    table[:300].assign(fold=np.arange(300) % 5).to_csv("both/train.csv", index=False)
    table[300:].to_csv("both/test.csv", index=False)
    with pytest.raises(InputError, match=r"data\.trust=stress_test"):
        load("./both")
    assert load("./both", trust="stress_test").feature_names == ("rooms", "size", "stress_test")
    assert load("./both", exclude="stress_test").feature_names == ("rooms", "size")


# The last has bytes that cp1252 lacks.
@pytest.mark.parametrize(
    ("encoding", "text"), [("cp1251", "Где карта"), ("gbk", "我的卡"), ("cp932", "はい、どこ。")]
)
def test_the_encoding_of_inputs_is_not_guessed(encoding, text):
    table = pandas.DataFrame({"text": [f"{text} a{i}" for i in range(ROWS)], "label": TABLE.label})
    table.to_csv("t.csv", index=False, encoding=encoding)
    with pytest.raises(InputError, match=r"is not in UTF-8.*data\.encoding"):
        load("t.csv")
    assert set(texts.from_rows(load("t.csv", encoding=encoding).train.x[:])) < set(table.text)
    cities = pandas.DataFrame({"city": [text, "Oslo"], "size": [1, 2]})
    cities.to_csv("cities.csv", index=False, encoding=encoding)
    with pytest.raises(InputError, match="is not in UTF-8"):
        Learner(cities, 2).observe("cities.csv", [0, 1])


def test_an_unknown_encoding_is_refused():
    with pytest.raises(InputError, match="name of an encoding"):
        load("t.csv", encoding="klingon")


def test_a_limit_on_your_own_data_is_counted():
    TABLE.to_csv("t.csv", index=False)
    with pytest.warns(UserWarning, match=r"data\.train_per_class=50, only 150 of the 288"):
        load("t.csv", train_per_class=50)
    assert not any("only" in note for note in load("t.csv", train_per_class=96).notes)


def test_permuted_features_are_not_standardised_twice():
    TABLE.to_csv("t.csv", index=False)
    changes = {"data.source": "t.csv", "stream.scenario": "permuted", "model.mean": 100}
    with pytest.raises(InputError, match="would apply a second time"):
        prepare(load_config("digits", changes))
    prepare(load_config("digits", changes | {"model.mean": 0, "model.std": 1}))
