import threading

import jax
import numpy as np
import pytest

import jaxcl
from jaxcl import InputError, Learner
from jaxcl.serving.probe import Tally, held_out
from tests.serving.blobs import PROBE, TEST, accuracy, blobs, learner, swapped, taught
from tests.support import assert_same


def test_a_burst_is_learnt_but_not_served_and_rollback_forgets_it():
    unguarded, own, undisturbed = taught(), taught(max_drop=0.05), taught(max_drop=0.05)
    assert unguarded.observe(*swapped()).published and accuracy(unguarded) < 0.5
    observed = own.observe(*swapped())
    assert not observed.published and "fell from" in observed.reason
    assert observed.accuracy[-1] < 0.5 < 0.9 < observed.served_accuracy.min()
    assert own.step > undisturbed.step
    assert_same(own.predict_proba(TEST[0]), undisturbed.predict_proba(TEST[0]))
    own.export("model")
    assert accuracy(jaxcl.load_model("model")) == accuracy(undisturbed)
    own.rollback()
    assert_same(*(jax.device_get(each._now.state) for each in (own, undisturbed)))


def test_served_accuracy_holds_through_bursts_and_a_clean_stream_loses_nothing():
    own, served = taught(max_drop=0.05), []
    for seed in range(12):
        own.observe(*(swapped(seed) if seed % 4 == 1 else blobs(range(4), 256, seed)))
        served.append(accuracy(own))
    assert min(served) > 0.85

    pair = learner(), learner(max_drop=0.05)
    for seed, classes in enumerate([2] * 4 + [4] * 8):
        for each in pair:
            each.observe(*blobs(range(classes), 128, seed))
    assert abs(accuracy(pair[0]) - accuracy(pair[1])) <= 0.01


def test_a_new_class_with_wrong_labels_is_not_served_unless_that_is_forced():
    own = taught(max_drop=0.05)
    observed = own.observe(blobs([0], 512)[0], [4] * 512)
    assert not observed.published and observed.class_names == tuple("01234")
    assert own.class_names == tuple("0123") and own.logits(TEST[0]).shape == (400, 4)
    own.publish()
    assert own.class_names == tuple("01234") and accuracy(own) < 0.9


def test_other_threads_see_only_published_models():
    own, seen, done = taught(max_drop=0.05), set(), threading.Event()
    published = {own.logits(TEST[0][:8]).tobytes()}

    def serve():
        while not done.is_set():
            seen.add(own.logits(TEST[0][:8]).tobytes())

    (thread := threading.Thread(target=serve)).start()
    try:
        for seed in range(3):
            assert not own.observe(*swapped(seed)).published
            own.rollback()
            if own.observe(*blobs(range(4), 32, seed)).published:
                published.add(own.logits(TEST[0][:8]).tobytes())
        assert thread.is_alive()
    finally:
        done.set()
        thread.join()
    assert seen and seen <= published


def test_both_states_and_the_bests_survive_saving_and_the_same_probe():
    own = taught(max_drop=0.05)
    own.observe(*swapped())
    own.save("saved")
    loaded = Learner.load("saved", probe=PROBE)
    assert_same(loaded._now.served.best, own._now.served.best)
    assert_same(loaded.logits(TEST[0]), own.logits(TEST[0]))
    assert_same(*(vars(each.observe(*swapped(2))) for each in (own, loaded)))
    for each in own, loaded:
        each.rollback()
    assert_same(*(vars(each.observe(*blobs(range(4), 32))) for each in (own, loaded)))


def test_a_probe_is_held_out_of_the_stream_and_takes_no_rows_of_a_burst():
    own = learner(probe=None, max_drop=0.05, hold_out=60)
    for row in zip(*blobs([0], 5), strict=True):
        own.observe(row[0][None], row[1][None])
    assert own.step == 4 * 2 and len(own._now.served.probe) == 1
    own.observe(*blobs(range(4), 800, seed=7))
    before = own._now.served.probe.rows
    assert np.bincount(before.y).tolist() == [41, 40, 40, 40]
    x, y = swapped()
    assert not own.observe(x, np.where(y == 0, 5, y)).published
    own.save("saved")
    for each in own, Learner.load("saved"):
        assert each._now.waiting.names == ("5",)
        each.rollback()
        assert_same(each._now.whole_probe().rows, before)


def nearest_mean(**options):
    return Learner(PROBE[0], 6, "ncm", jaxcl.load_config("digits"), max_drop=0.05, **options)


def test_wrong_labels_that_are_learnt_slowly_stay_out_of_a_held_out_probe():
    own = nearest_mean(hold_out=100)
    own.observe(*blobs(range(4), 400))
    x, y = swapped()
    for rows in [*np.arange(24)[:, None], *np.tile(np.arange(512), 3).reshape(-1, 64)]:
        own.observe(x[rows], y[rows])
    probe = own._now.served.probe.rows
    assert len(probe.y) == 80 and (probe.x.argmax(1) == probe.units("0123")).all()
    assert not own.history[-1].published and accuracy(own) > 0.8
    own.rollback()
    assert own.observe(*blobs(range(4), 400, 2)).published and len(own._now.served.probe) > 150


def test_a_due_row_is_held_out_by_the_four_before_it_whatever_the_batches():
    agrees = np.array([1, 0, 1, 0, 0] + [0, 0, 1, 0, 1] + [1] * 10, bool)
    for size in 20, 3, 1:
        tally, held = Tally(), []
        for start in range(0, 20, size):
            own = agrees[start : start + size]
            taken, tally = held_out(np.zeros(len(own), int), own, tally, np.array([2 - sum(held)]))
            held += taken.tolist()
        assert np.flatnonzero(held).tolist() == [4, 14]


def test_a_guard_with_an_empty_probe_says_so():
    taught(probe=None).save("saved")
    with pytest.warns(UserWarning, match="guards nothing"):
        own = Learner.load("saved", max_drop=0.05, hold_out=100)
    assert "no fall was measured" in own.observe(*blobs(range(4), 32)).reason


def test_rollback_says_when_there_is_nothing_to_undo_and_undoes_published_calls_if_asked():
    own, undisturbed = taught(), taught()
    with pytest.warns(UserWarning, match="changed nothing"):
        own.rollback()
    for seed in range(2):
        own.observe(*swapped(seed))
    with pytest.raises(InputError, match="Only 3 published calls"):
        own.rollback(published=4)
    own.rollback(published=2)
    assert_same(*(jax.device_get(each._now.state) for each in (own, undisturbed)))
    assert_same(own.logits(TEST[0]), undisturbed.logits(TEST[0]))


def test_a_row_is_either_held_out_or_trained_on_however_often_it_comes():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(402, 32)), random.integers(4, size=402)
    own = Learner(x, 4, hold_out=100)
    own.observe(np.tile(x, (2, 1)), np.tile(y, 2))
    for order in (random.permutation(402) for _ in range(3)):
        own.save("saved")
        own = Learner.load("saved")
        assert own.observe(x[order], y[order]).accuracy[-1] < 0.45  # The labels are random.
    assert 70 < len(own._now.served.probe) <= 80


def test_a_class_without_probe_rows_is_warned_of_until_it_has_some():
    own = taught(probe=blobs(range(4), 300, seed=100), max_drop=0.05)
    with pytest.warns(UserWarning, match="no rows of the class '4'"):
        assert np.isnan(own.observe(*blobs(range(5), 320)).class_accuracy[-1, 4])
    own.extend_probe(*blobs([4], 20, seed=102))
    assert own.observe(*blobs(range(5), 320)).class_accuracy[-1, 4] > 0.5
    own.write_history("all")
    assert jaxcl.load("all").trace("served").task_end.tolist() == [140, 180]


def test_the_history_keeps_a_call_that_is_longer_than_it():
    assert [len(taught(history=size).history) for size in (0, 10)] == [0, 1]


def test_the_callback_and_the_history_feed_the_same_report():
    calls = []

    def callback(observed):
        calls.append(observed)
        if not observed.published:
            own.rollback()

    own = learner(max_drop=0.05, callback=callback, history=70)
    own.observe(*blobs(range(4), 800))
    own.observe(*swapped())
    assert [(len(c.loss), c.published) for c in calls] == [(100, True), (64, False), (0, True)]
    assert own.history == tuple(calls[1:]) and own.step == 100

    own.write_history("all", calls)
    own.write_history("latest")
    learning, served = (jaxcl.load("all").trace(name) for name in ("learning", "served"))
    expected = np.vstack([call.class_accuracy for call in calls])
    np.testing.assert_allclose(learning.class_accuracy[:, :4], expected, atol=1e-6)
    assert served.class_accuracy[:, :4].min() > 0.9
    assert_same(jaxcl.load("latest").trace("learning").loss, learning.loss[100:])
    with pytest.raises(InputError, match="not empty"):
        own.write_history("all")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_drop": 0.05, "probe": None}, "needs a probe"),
        ({"max_drop": 5}, "from 0 to 1"),
        ({"max_drop": float("nan")}, "from 0 to 1"),
        ({"hold_out": 0.1}, "whole number of rows"),
        ({"history": -1}, "whole number of updates"),
        ({"callback": "print"}, "must be a function"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_setting_is_named(options, message):
    with pytest.raises(InputError, match=message):
        learner(**options)
