"""What would flatter an accuracy is never trained on or scored, whatever it is called."""

import re
from pathlib import Path

import numpy as np
import pandas
import pytest

from jaxcl import InputError
from tests.data.writers import noise, write_images
from tests.support import load

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RANDOM = np.random.default_rng(0)
ROW, NOISE = np.arange(400), RANDOM.normal(size=(400, 3))
Y, SHUFFLED = ROW // 100, RANDOM.permutation(400)
SITES = ROW // 50 % 4  # Sorted by site, and by class within each.

# Each column with the labels, and the order in which the rows are saved.
LEAKS = {
    "a counter": (ROW + 1, Y, ROW),
    "a counter from the end": (-ROW, Y, ROW),
    "a counter over several sites": (ROW, ROW // 20 % 4, ROW),
    "a counter from before a shuffle": (ROW + 1000, SITES, SHUFFLED),
    "a time stamp in seconds": (1_700_000_000 + ROW, Y, ROW),
    "the time of recording": (np.cumsum(RANDOM.random(400)), SITES, ROW),
    "a code with each class's own range": (Y * 10**4 + RANDOM.permutation(400), Y, SHUFFLED),
    "the score that the label was cut from": (Y + RANDOM.random(400), Y, SHUFFLED),
    "a subject's number": (RANDOM.permutation(80)[ROW // 5], Y, SHUFFLED),
    "one column of a one-hot label": (Y == 2, Y, SHUFFLED),
    "the label, with a few slips": (np.where(ROW % 199 == 5, 3 - Y, Y), Y, SHUFFLED),
}
FEATURES = {
    "a counter of shuffled rows": (ROW, Y[SHUFFLED], ROW),
    "a counter within each class": (ROW % 100, Y, ROW),
    "a strong measurement": (Y + RANDOM.normal(size=400) / 3, Y, ROW),
    "a strong category": (np.where(RANDOM.random(400) < 0.9, Y, 0), Y, ROW),
    "a constant": (0 * ROW, Y, ROW),
    "a rare flag": (ROW < 5, Y, ROW),
}


def saved(form, column, y, order):
    frame = pandas.DataFrame({"a": NOISE[:, 0], "No": column * 1, "b": NOISE[:, 1]}).iloc[order]
    if form == "arrays":
        return {"x": frame.to_numpy(), "y": y[order]}
    if form == "frame":
        return {"x": frame, "y": y[order]}
    frame = frame.assign(label=y[order])
    (frame.to_csv if form == "csv" else frame.to_parquet)(f"t.{form}", index=False)
    return f"t.{form}"


@pytest.mark.parametrize("form", ["csv", "parquet", "frame", "arrays"])
@pytest.mark.parametrize("kind", LEAKS)
def test_a_column_that_gives_the_label_away_is_refused_and_each_remedy_works(kind, form):
    source = saved(form, *LEAKS[kind])
    with pytest.raises(InputError, match=r"column (No|1) gives the label away") as error:
        load(source)
    remedies = re.findall(r"data\.(\w+)=(\w+)", str(error.value))
    assert len(remedies) == 1 + isinstance(source, str)
    for field, value in remedies:
        assert load(source, **{field: value}).shape == ({"exclude": 2, "trust": 3}[field],)


@pytest.mark.parametrize("kind", FEATURES)
def test_a_column_that_does_not_is_a_feature(kind):
    assert load(saved("csv", *FEATURES[kind])).feature_names == ("a", "No", "b")


def test_the_label_under_other_names_is_left_out_of_a_table():
    dataset = load(saved("csv", np.array([7, 3, 9, 1])[Y], Y, SHUFFLED))
    assert dataset.feature_names == ("a", "b") and "not used: no" in dataset.notes[0]


def test_two_leaks_do_not_excuse_each_other():
    x = np.c_[NOISE, 10 * Y + RANDOM.random(400), Y + RANDOM.random(400) / 2]
    with pytest.raises(InputError, match=r"data\.trust=3,4"):
        load({"x": x, "y": Y})


def test_a_subjects_number_is_harmless_once_subjects_stay_on_one_side():
    column, y, _ = LEAKS["a subject's number"]
    assert load({"x": np.c_[NOISE, column], "y": y, "group": column}).shape == (4,)


def test_classes_that_are_far_apart_in_many_columns_are_no_leak():
    assert load({"x": NOISE + 20 * Y[:, None], "y": Y}).shape == (3,)


def arrays(copies, x=NOISE):
    x_test = np.concatenate([x[:copies], x[300 + copies :]])
    return {"x": x[:300], "y": ROW[:300] % 2, "x_test": x_test, "y_test": ROW[:100] % 2}


def test_a_test_set_that_largely_repeats_the_training_set_is_refused():
    with pytest.raises(InputError, match=r"40 of 100 test rows.*repeats=drop.*repeats=keep"):
        load(arrays(40))
    np.testing.assert_allclose(load(arrays(40), repeats="drop").test.x, NOISE[340:], 1e-6)
    kept = load(arrays(40), repeats="keep")
    assert len(kept.test.y) == 100 and "40 of 100 test rows repeat" in kept.notes[0]
    with pytest.raises(InputError, match="without its repeats, class '0' has no test rows"):
        load(arrays(100), repeats="drop")


def test_a_few_repeats_are_left_out_and_counted_also_when_cached():
    x = noise(100, 4, 4)
    x[[40, 41, 80, 81]] = x[:4]
    write_images(Path("photos/train"), x[:60], ROW[:60] % 2)
    write_images(Path("photos/test"), x[60:], ROW[:40] % 2)
    for _ in range(2):
        dataset = load("photos")
        both = [image.tobytes() for split in (dataset.train, dataset.test) for image in split.x]
        assert sorted(both) == sorted({image.tobytes() for image in x})
        assert "2 of 40 test images and 2 of 60 training images" in dataset.notes[0]


@pytest.mark.parametrize("name", ["is_train", "test_idx", "fold", "Xtest"])
def test_an_array_that_may_hold_a_split_is_refused(name):
    source = {"x": NOISE, "y": Y, name: ROW % 2}
    with pytest.raises(InputError, match=rf"{name} may hold one.*data\.split=random"):
        load(source)
    assert len(load(source, split="random").test.y) == 80
