"""The default learner against `random_lda`'s solution for all its rows at once."""

import copy
import pickle

import numpy as np
import pytest
import safetensors.numpy

import jaxcl
from jaxcl import InputError, Learner
from tests import reference
from tests.support import assert_same, run, tiny


def data(rows, seed=0):
    random = np.random.default_rng(seed)
    y = random.choice(5, rows, p=np.arange(1, 6) / 15)
    x = np.random.default_rng(9).normal(size=(5, 6))[y] + random.normal(size=(rows, 6))
    return (x * np.geomspace(0.01, 100, 6) + 3).astype("f4"), y


SAMPLE, TEST = data(200, 1)[0], data(300, 2)[0]


def taught(x, y, size=1000, weights=None, **options):
    own = Learner(SAMPLE, 6, **options)
    for start in range(0, len(y), size):
        rows = slice(start, start + size)
        own.observe(x[rows], y[rows], None if weights is None else weights[rows])
    return own


def assert_is_solution(own, x, y, weights=None):
    def features(rows):
        z = (rows - SAMPLE.mean(0, float)) / SAMPLE.std(0, float)
        return z / np.sqrt(1 + z * z / 9)

    projection = own._now.state.projection
    expected = reference.random_lda(features(x), y, features(TEST), projection, weights)
    assert sorted(own.class_names) == list(map(str, np.unique(y)))
    ours = own.logits(TEST)[:, np.argsort(own.class_names)]
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-3 * expected.std())


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_the_order_and_the_batches_sizes_do_not_matter(size):
    x, y = data(300)
    order = np.argsort(-y) if size == 7 else np.arange(300)
    assert_is_solution(taught(x[order], y[order], size), x, y)


@pytest.mark.parametrize("rows", [600, pytest.param(50_000, marks=pytest.mark.slow)])
def test_forgetting_half_or_nearly_all_is_never_having_seen_them(rows):
    x, y = data(rows)
    weights = np.random.default_rng(0).integers(1, 4, rows)
    own = taught(x, y, weights=weights)
    assert_is_solution(own, x, y, weights)
    own.forget(x[::2], y[::2])
    assert_is_solution(own, x[1::2], y[1::2], weights[1::2])
    own.save("saved")
    own = Learner.load("saved")
    kept = np.flatnonzero(y[1::2] > 0)[:30] * 2 + 1  # So the class 0 goes too.
    rest = np.setdiff1d(np.arange(1, rows, 2), kept)
    own.forget(x[rest], y[rest])
    assert_is_solution(own, x[kept], y[kept], weights[kept])


@pytest.mark.parametrize("whole_class", [False, True])
def test_a_file_has_no_trace_of_a_forgotten_row(whole_class):
    x, y = data(30)  # So few that they would still wait to be folded into the inverse.
    files = []
    for secret in TEST[:2]:
        own = taught(x, y)
        own.observe([secret], [5])
        own.forget_class(5) if whole_class else own.forget([secret], [5])
        own.save("saved")
        files.append(safetensors.numpy.load_file("saved"))
    for name, array in files[0].items():
        np.testing.assert_allclose(array, files[1][name], atol=1e-9, err_msg=name)


def test_heavy_rows_are_forgotten_exactly_or_not_at_all():
    (x, y), (heavy, labels) = data(100), data(300, 3)
    own = taught(x, y)
    own.observe(heavy, labels, np.full(300, 1e3))
    own.forget(heavy, labels)
    assert_is_solution(own, x, y)
    own.observe(heavy, labels, np.full(300, 1e6))
    own.forget(heavy[1:], labels[1:])
    own.save("saved")
    with pytest.raises(InputError, match="only 100 would remain"):
        Learner.load("saved").forget(heavy[:1], labels[:1])


def test_each_copy_of_a_row_leaves_the_served_model():
    x, y = data(300)
    twice = np.r_[:300, 0]
    own = taught(x[twice], y[twice], probe=data(500, 4), max_drop=0.05)
    assert not own.observe(data(600, 3)[0], np.zeros(600, int)).published
    own.forget(x[:1], y[:1])
    assert_is_solution(own, x, y)
    own.forget(x[:1], y[:1])
    assert_is_solution(own, x[1:], y[1:])


def test_rows_that_were_not_learnt_cannot_be_forgotten():
    x, y = data(100)
    own = taught(x, y)
    own.forget(x[:1], y[:1])
    for rows, labels in (x[:1], y[:1]), (x[1:3], y[1:3] + np.arange(2)), (x[[1, 1]], y[[1, 1]]):
        with pytest.raises(InputError, match="not trained on with that label"):
            own.forget(rows, labels)
    assert_is_solution(own, x[1:], y[1:])


def test_a_batch_is_forgotten_with_its_rows_that_were_held_out_or_had_no_weight():
    (x, y), (bad, right) = data(300), data(3000, 3)
    own = taught(x, y, hold_out=100, max_drop=0.05)
    before, probed = own.logits(TEST), len(own._now.served.probe)
    assert not own.observe(bad, 4 - right, np.arange(3000) > 0).published
    assert own.forget(bad, 4 - right).published
    np.testing.assert_allclose(own.logits(TEST), before, atol=1e-3 * before.std())
    own.forget(x[:100], y[:100])
    assert 10 < probed - len(own._now.served.probe) < 30


def test_a_rollback_brings_no_forgotten_row_back_and_forgetting_leaves_a_given_probe():
    x, y = data(300)
    own = taught(x, y, probe=data(500, 4), max_drop=0.05)
    assert not own.observe(data(600, 3)[0], np.zeros(600, int)).published
    own.forget(x[y == 1], y[y == 1])
    own.rollback()
    assert_is_solution(own, x[y != 1], y[y != 1])
    assert len(own._now.served.probe) == 500


def test_undoing_a_published_call_takes_its_rows_out_of_the_probe():
    own = taught(*data(300), hold_out=100)
    before = own._now.served.probe.rows.keys
    own.observe(data(200, 3)[0], np.zeros(200, int))
    own.rollback(published=1)
    assert_same(own._now.served.probe.rows.keys, before)


def test_a_merge_is_having_had_one_label_and_its_rows_can_still_be_forgotten():
    x, y = data(300)
    own = taught(x, y, probe=(x, y))
    own.rename(1, 3)
    own.rename(0, 9)
    y = np.array([9, 3, 2, 3, 4])[y]
    assert_is_solution(own, x, y)
    own.forget(x[:100], y[:100])
    assert_is_solution(own, x[100:], y[100:])
    assert sorted(own._now.served.probe.rows.names) == sorted(own.class_names)


def test_a_forgotten_class_frees_its_room():
    x, y = data(300)
    own = Learner(SAMPLE, 5)
    own.observe(x, y)
    own.forget_class(2)
    assert own.class_names == tuple("0134")
    own.observe(x[y == 2], y[y == 2] + 5)
    assert (own.predict(x[y == 2]) == 7).mean() > 0.6
    with pytest.raises(InputError, match="class"):
        own.forget_class(2)


@pytest.mark.parametrize("size", [9, 1000])
def test_a_row_counts_half_after_each_half_life(size):
    x, y = data(512)
    own = taught(x, y, size, half_life=128)
    assert_is_solution(own, x, y, 0.5 ** (np.arange(512)[::-1] / 128))


def test_swapped_labels_are_relearnt_within_three_half_lives():
    x, y = data(3000)
    own = taught(x, y, half_life=300)
    swap = np.array([0, 1, 2, 4, 3])
    expected = swap[own.predict(TEST)]
    x, y = data(900, 3)
    own.observe(x, swap[y])
    assert (own.predict(TEST) == expected).mean() > 0.85


def test_a_column_that_wakes_and_a_row_far_away_do_no_harm():
    random = np.random.default_rng(0)
    y = random.integers(5, size=1200)
    x = 1.2 * random.normal(size=(5, 16))[y] + random.normal(size=(1200, 16))
    x[:, 0] = random.uniform(0, 500, 1200) * (np.arange(1200) >= 400)
    x[500, 3] = 1e30
    for method in "steady", "er":
        own = Learner(x[:400], 5, method)
        own.observe(x[:1000], y[:1000])
        assert (own.predict(x[1000:]) == y[1000:]).mean() > 0.9


def test_inputs_unlike_any_class_are_called_unknown_also_by_an_export():
    random = np.random.default_rng(0)
    centres, y = 2 * random.normal(size=(6, 32)), np.arange(900) % 6
    x = centres[y] + random.normal(size=(900, 32))
    seen, held = (y < 5) & (np.arange(900) < 600), (y < 5) & (np.arange(900) >= 600)
    own = Learner(x[seen], 6)
    own.observe(x[seen], y[seen])
    with pytest.raises(InputError, match="20 probe rows"):
        own.predict(x, unknown=-1)
    own.extend_probe(x[held], y[held])
    assert 0.03 < (own.predict(x[held], unknown=-1) == -1).mean() <= 0.05
    assert (own.predict(x[y == 5], unknown="other") == "other").mean() > 0.9
    own.export("model")
    assert_same(jaxcl.load_model("model").predict(x, -1), own.predict(x, -1))


@pytest.mark.parametrize(
    "labels", [[False, True], ["1", "2"], [1.0, 2.0], np.uint8([3, 4]), [1, 2**62]]
)
def test_labels_come_back_in_their_type(labels):
    x, y = data(100)
    y = np.array(labels)[y % 2]
    own = taught(x, y)
    own.export("model")
    for model in own, copy.deepcopy(own), jaxcl.load_model("model"):
        assert model.predict(x).dtype == y.dtype and (model.predict(x) == y).mean() > 0.8


@pytest.mark.parametrize("labels", [[False, True], [0, 1]])
def test_labels_keep_their_type_beside_a_name(labels):
    x, y = data(100)
    own = taught(x, np.array(labels)[y % 2])
    before = own.predict(x).tolist()
    own.rename(labels[1], "fraud")
    after = own.predict(x).tolist()
    assert after == ["fraud" if label else label for label in before]
    assert set(map(type, after)) == {str, type(labels[0])}


@pytest.mark.parametrize("method", ["steady", "er"])
def test_a_copy_goes_on_by_itself_and_a_model_is_pickled(method):
    own = taught(*data(100), method=method)
    own.export("model")
    before = own.logits(TEST)
    copies = copy.copy(own), pickle.loads(pickle.dumps(own))
    for each in copies:
        each.observe(*data(20, 5))
    assert_same(own.logits(TEST), before)
    own.observe(*data(20, 5))
    assert_same([each.logits(TEST) for each in copies], [own.logits(TEST)] * 2)
    assert_same(pickle.loads(pickle.dumps(jaxcl.load_model("model"))).logits(TEST), before)


@pytest.mark.slow
def test_it_goes_on_from_a_run():
    results = run(tiny({"methods": "random_lda", "seeds": "0"}))
    assert jaxcl.main.main(["export", "work", "--out=model"]) == 0
    x = np.random.default_rng(0).integers(17, size=(20, 8, 8, 1), dtype="u1")
    own, expected = Learner.from_run("work"), jaxcl.load_model("model").logits(x)
    np.testing.assert_allclose(own.logits(x), expected, atol=1e-3 * expected.std())
    assert own.observe(x, np.zeros(20, int)).published and results.rows[0]["acc"] > 0.9
