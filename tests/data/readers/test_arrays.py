"""A user's arrays: passed from Python, in an .npz, or in a folder of .npy files."""

import io
import os
import zipfile
from pathlib import Path

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

from jaxcl import InputError
from jaxcl.data import holdout, inputs
from tests.data.writers import noise
from tests.support import load

pytestmark = pytest.mark.filterwarnings("ignore:.*has no test set")
X, Y = noise(30, 5, 6, 3), np.repeat([0, 1, 2], [6, 14, 10])
CLEAN = {"x_train": X, "y_train": Y, "x_test": noise(6, 5, 6, 3), "y_test": np.arange(6) % 3}


def as_npz(arrays, save=np.savez):
    save("mine.npz", **arrays)
    return "mine.npz"


def as_folder(arrays):
    Path("mine").mkdir(exist_ok=True)
    for name, array in arrays.items():
        np.save(f"mine/{name}.npy", array)
    return "mine"


FORMS = {
    "python": dict,
    "npz": as_npz,
    "compressed": lambda arrays: as_npz(arrays, np.savez_compressed),
    "folder": as_folder,
}


def changed(letter, change):
    return {key: change(array) if key[0] == letter else array for key, array in CLEAN.items()}


SPELLINGS = {
    "clean": CLEAN,
    "sparse labels": changed("y", lambda y: np.array([-1, 9, 100])[y]),
    "a column": changed("y", lambda y: y[:, None].astype(np.uint8)),
    "floats": changed("y", lambda y: y.astype(float)),
    "one-hot": changed("y", lambda y: np.eye(3)[y]),
    "strings": changed("y", lambda y: np.array(["ant", "été", "猫"])[y]),
    "bytes": changed("y", lambda y: np.array([b"c1", b"c2", b"c10"])[y]),
    "objects": changed("y", lambda y: np.array(["ant", "bee", "cat"], object)[y]),
    "channels first": changed("x", lambda x: x.transpose(0, 3, 1, 2).copy()),
    "column-major": changed("x", np.asfortranarray),
    "other names": dict(
        zip(["X_train", "train_labels", "val_x", "y_val"], CLEAN.values(), strict=True)
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_form_and_spelling_gives_the_same_arrays(form, spelling):
    dataset = load(FORMS[form](SPELLINGS[spelling]))
    for ours, theirs in zip((*dataset.train[:2], *dataset.test[:2]), CLEAN.values(), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert dataset.fingerprint == load(CLEAN).fingerprint


@pytest.mark.parametrize(
    ("change", "shape"),
    [
        (lambda x: x[..., 0], (5, 6, 1)),
        (lambda x: x / 255, (5, 6, 3)),
        (lambda x: x.astype(">i8") - 100, (5, 6, 3)),
        (lambda x: x.reshape(len(x), -1), (90,)),
        (lambda x: (x.reshape(len(x), -1) + 1e6).astype(np.float32), (90,)),
    ],
)
def test_inputs_keep_their_values_and_get_numpys_normalisation(change, shape, monkeypatch):
    monkeypatch.setattr(inputs, "_BLOCK_BYTES", 1000)
    dataset, x = (
        load(as_npz(changed("x", change))),
        change(X).reshape(30, *shape).astype(np.float32),
    )
    np.testing.assert_array_equal(dataset.train.x, x)
    values = np.float64(x).reshape(-1, shape[-1])
    np.testing.assert_allclose(dataset.normalisation, [values.mean(0), values.std(0)], 1e-9)


def test_a_shape_that_could_be_either_needs_data_channels():
    arrays = changed("x", lambda x: x[:, :3])
    with pytest.raises(InputError, match=r"\(30, 3, 6, 3\), which is ambiguous.*data.channels"):
        load(arrays)
    np.testing.assert_array_equal(load(arrays, channels="last").train.x, X[:, :3])
    assert np.array_equal(load(arrays, channels="first").train.x[0][..., 2], X[0, 2])


@pytest.mark.parametrize("form", FORMS)
def test_a_missing_test_set_is_split_off_and_said_each_time(form):
    source = FORMS[form]({"x_train": X, "y_train": Y})
    for _ in range(2):
        with pytest.warns(UserWarning, match="no test set, so 5 of its 30 images"):
            dataset = load(source)
    assert np.bincount(dataset.test.y).tolist() == [1, 2, 2]
    both = [
        (x.tobytes(), y)
        for s in (dataset.train, dataset.test)
        for x, y in zip(s.x[:], s.y, strict=True)
    ]
    assert sorted(both) == sorted((x.tobytes(), y) for x, y in zip(X, Y, strict=True))


@pytest.mark.parametrize("spans_classes", [False, True], ids=["recordings", "subjects"])
def test_a_split_keeps_groups_whole(spans_classes):
    row = np.arange(300)
    group = row % 10 if spans_classes else row // 10
    dataset = load({"x_train": group + row / 1000, "y_train": row // 100, "groups": group}, trust=0)
    train, test = (set(split.x[:][:, 0].astype(int)) for split in (dataset.train, dataset.test))
    assert not train & test and np.bincount(dataset.test.y).tolist() == [20] * 3


@hypothesis.given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 9)), min_size=1, max_size=80)
)
def test_holding_groups_out_never_cuts_one_or_takes_a_stratums_last(rows):
    strata, group = np.transpose(rows)
    held = holdout.whole_groups(strata, group, np.bincount(strata) // 5, keep=1)
    assert not set(group[held]) & set(group[~held])
    assert set(strata[~held]) == set(strata)


@pytest.mark.parametrize("ids", ["domain", "task"])
def test_fewer_rows_per_class_keeps_every_domain_and_task(ids):
    row = np.arange(60)
    arrays = {"x": row, "y": row % 2, ids: row // 20, "x_test": [-1, 60], "y_test": [0, 1]}
    with pytest.raises(InputError, match="leaves some domain or task no rows"):
        load(arrays, train_per_class=2, sample="first")
    first = load(arrays, train_per_class=6, sample="first").train.x[:][:, 0]
    assert first.tolist() == [*range(4), *range(20, 24), *range(40, 44)]
    drawn = load(arrays, train_per_class=6).train.x[:][:, 0].astype(int)
    assert np.bincount(drawn // 20 * 2 + drawn % 2).tolist() == [2] * 6 and (drawn != first).any()


def test_fewer_rows_per_class_are_a_seeded_sample_of_data_that_is_stored_site_by_site():
    site, y = np.arange(6000) // 2000, np.arange(6000) % 2
    arrays = {"x": np.c_[site, np.random.default_rng(0).normal(size=6000)], "y": y}
    sample = load(arrays, train_per_class=150)
    assert np.bincount(sample.train.y).tolist() == [150, 150]
    assert np.bincount(sample.train.x[:][:, 0].astype(int)).min() > 75  # Of 100 expected.
    assert load(as_npz(arrays), train_per_class=150).fingerprint == sample.fingerprint


def with_value(array, row, value):
    array = array.astype(type(value))
    array[row] = value
    return array


@pytest.mark.parametrize("form", ["python", "npz", "folder"])
@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x_train": X, "y_train": Y[:-1]}, "y_train.* 29 values for the 30 rows of .*x_train"),
        ({"x_train": with_value(X, 17, np.nan), "y_train": Y}, "x_train.* NaN in row 17"),
        ({"x_train": with_value(X, 3, 1e300), "y_train": Y}, "infinite in float32 in row 3"),
        ({"x_train": X, "y_train": with_value(Y, 4, np.nan)}, "y_train.* nan in row 4"),
        ({"x_train": X, "y_train": with_value(Y, 8, 0.5)}, "0.5 in row 8.*whole number"),
        ({"x_train": X, "y_train": np.ones((30, 2))}, r"shape \(30, 2\)"),
        ({"x_train": X[1:], "y_train": Y[1:]}, "class '0' has 5 images, too few to split"),
        ({"x_train": X, "y_train": Y, "group_train": Y}, "too few groups"),
        ({"x_train": X, "y_train": 0 * Y}, "only the class '0'"),
        ({"x_train": X[:0], "y_train": Y[:0]}, "is empty"),
        ({"x_train": X.astype(str), "y_train": Y}, "should hold real numbers"),
        ({"x_train": X[:, None], "y_train": Y}, "not images or vectors"),
        ({"x_train": X, "arr_1": Y}, "no y_train, only: .*arr_1"),
        ({"x_train": X, "y_train": Y, "x_test": X}, "no y_test"),
        (CLEAN | {"images": X}, "ambiguous: it has both"),
        (CLEAN | {"y_test": np.arange(6)}, "class '3' has no training images"),
        (CLEAN | {"x_test": X[:6, :, 1:]}, r"shape \(5, 6, 3\) and test images \(5, 5, 3\)"),
        (CLEAN | {"x_test": X[:6] / 255}, "uint8 and the test inputs float64"),
        (CLEAN | {"group_train": Y, "group_test": [2, 7] * 3}, "group '2' has both"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arrays_are_named(form, arrays, message):
    with pytest.raises(InputError, match=message) as error:
        load(FORMS[form](arrays))
    assert ("the dict" if form == "python" else "mine") in str(error.value)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (CLEAN | {"subject_train": Y}, "not used: subject_train"),
        (CLEAN | {"task_test": Y[:6]}, "not used: task_test"),
    ],
)
def test_what_may_be_a_slip_is_mentioned(arrays, message):
    with pytest.warns(UserWarning, match=message):
        load(arrays)


@pytest.mark.parametrize(("train", "test"), [(1, 255), (255, 1)])
def test_test_inputs_on_another_scale_are_refused_until_they_are_trusted(train, test):
    arrays = CLEAN | {"x_train": X / train, "x_test": CLEAN["x_test"] / test}
    with pytest.raises(InputError, match=r"Scale both alike.*data\.trust=scales"):
        load(arrays)
    np.testing.assert_allclose(load(arrays, trust="scales").test.x, arrays["x_test"], 1e-6)


def test_rare_features_that_the_test_set_lacks_are_no_other_scale():
    x = np.eye(100)
    assert load({"x": x, "y": np.arange(100) % 2}).test.x.shape == (20, 100)


def test_missing_values_from_python_are_refused():
    with pytest.raises(InputError, match="nan in row 29"):
        load({"x": X, "y": ["a", "b"] * 14 + ["a", np.nan], "x_test": None})
    with pytest.raises(InputError, match="masked values"):
        load({"x": np.ma.masked_equal(X, 7), "y": Y})


def test_cut_files_and_false_headers_are_named():
    for file in Path(as_npz(CLEAN)), Path(as_folder(CLEAN), "x_test.npy"):
        file.write_bytes(file.read_bytes()[:-40])
        with pytest.raises(InputError, match=f"{file.name} is damaged"):
            load(file.parts[0])
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "|u1", "fortran_order": False, "shape": (10**7, 10**7)}
    )
    with zipfile.ZipFile("huge.npz", "w") as archive:
        for name in "x_train.npy", "y_train.npy":
            archive.writestr(name, header.getvalue())
    with pytest.raises(
        InputError, match=r"huge\.npz is damaged: x_train claims 100,000,000,000,000"
    ):
        load("huge.npz")


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize("form", [as_npz, as_folder])
def test_an_array_of_objects_runs_nothing(form):
    with pytest.raises(InputError, match=r"asks to run .*mkdir"):
        load(form({"x_train": X, "y_train": np.array([MakesAFolder()] * 30)}))
    assert not Path("made").exists()
