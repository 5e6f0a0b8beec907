import threading
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxcl
from jaxcl import InputError, Learner
from tests.serving import blobs
from tests.support import assert_same, example, load, prepare, run, tiny

DIGITS = load("digits", classes=6, train_per_class=25)
X, Y = DIGITS.train.x[:], DIGITS.train.y


def learner(method="stable", changes=None, **options):
    return Learner(X, 6, method, tiny(changes), **options)


def state(own, x=X):
    return own.class_names, jax.device_get(own._now.state), own.logits(x)


@pytest.mark.slow
def test_the_manuals_example(capsys):
    exec(example("serving.md"), scope := {})
    assert capsys.readouterr().out.endswith("['owl']\n")
    assert scope["learner"].class_names == ("cat", "dog", "owl")
    assert scope["observed"].accuracy[-1] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(("method", "online"), [("stable", True), ("ar1_undersample", False)])
def test_it_learns_what_a_run_does_from_the_same_stream(method, online):
    config = tiny({"methods": method, "stream.online": online})
    trace, stream = run(config).trace(seed=1), prepare(config).stream.for_seed(1)
    own, calls = Learner(X, 6, method, config, seed=1, probe=(X[stream.probe], Y[stream.probe])), []
    for task in range(3):
        batches = stream.batches(task)
        rows = batches.index[::2][batches.valid[::2]] if online else stream.rows(task)
        calls.append((own.observe if online else own.observe_task)(X[rows], Y[rows]))
        known = calls[-1].class_accuracy
        np.testing.assert_allclose(
            known, trace.class_accuracy[trace.task == task, : known.shape[1]]
        )
    np.testing.assert_allclose(np.concatenate([call.loss for call in calls]), trace.loss, 1e-4)
    hits = own.predict(DIGITS.test.x[:]) == DIGITS.test.y
    by_class = np.bincount(DIGITS.test.y, hits) / np.bincount(DIGITS.test.y)
    np.testing.assert_allclose(by_class, trace.test_class_accuracy[-1])


@pytest.mark.slow
def test_a_small_stable_learner_does_not_run_away_on_data_that_never_changes():
    config = tiny({"stream.epochs": 1, "stream.batch_size": 7, "memory.size": 100})
    for seed in range(3):
        random = np.random.default_rng(seed)
        y = random.integers(10, size=30_500)
        x = 2 * random.normal(size=(10, 16))[y] + random.normal(size=(len(y), 16))
        own = Learner(x[:500], 10, "stable", config, seed=seed)
        own.observe(x[500:], y[500:])
        assert (own.predict(x[:500]) == y[:500]).mean() > 0.95


def test_evaluation_thins_out_only_where_the_switch_is_known():
    own = Learner(blobs.PROBE[0], 6, "er", tiny({"evaluation.dense_steps": 1}), probe=blobs.PROBE)
    x, y = blobs.blobs(range(4), 48)
    assert np.flatnonzero(np.isnan(own.observe_task(x, y).accuracy)).tolist() == [2, 4]
    assert not np.isnan(own.observe(x, y).accuracy).any()


def test_no_size_of_batch_compiles_again(compilations):
    own = learner(probe=(X, Y))
    own.observe(X[:1], Y[:1])
    whole = own.logits(X[:130])
    compilations.clear()
    for size in 1, 3, 63, 64, 70:
        np.testing.assert_allclose(own.logits(X[:size]), whole[:size], atol=1e-4)
    steps = [len(own.observe(X[:size], Y[:size]).loss) for size in (0, 2, 16, 17, 150)]
    assert steps == [0, 2, 2, 4, 20] and own.step == 30 and not compilations
    assert own.predict(X[:0]).shape == (0,)


def test_labels_are_names_or_any_whole_numbers():
    numbers, names = learner(), learner()
    for rows in Y == 3, Y < 2:
        numbers.observe(X[rows, ..., 0].astype(float).tolist(), 100.0 * Y[rows])
        names.observe(X[rows].transpose(0, 3, 1, 2), [f"c{label}" for label in Y[rows]])
    assert numbers.class_names == ("300", "0", "100") and names.class_names == ("c3", "c0", "c1")
    assert names.predict(X).tolist() == [f"c{label / 100:.0f}" for label in numbers.predict(X)]
    with pytest.raises(InputError, match="y has numbers, and the classes so far have names"):
        names.observe(X[:1], [0])
    with pytest.raises(InputError, match="True and False"):
        numbers.observe(X[:1], [True])
    with pytest.warns(UserWarning, match="'other' is a name"):
        numbers.observe(X[:2], [100, "other"])


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X[:4, :7], Y[:4], r"\(4, 7, 8, 1\), and the model takes \(rows, 8, 8, 1\)"),
        (X[0], Y[:1], r"pass x\[None\]"),
        (X[:4], Y[:3], "a label for each of 4 rows"),
        (X[:1], 3, "one value"),
        (X[:4] / 16, Y[:4], "takes bytes"),
        (X[:4] * np.nan, Y[:4], "NaN in row 0"),
        (X[:2], [0.5, 1], "0.5 in row 0"),
        (X[:2], ["a", None], "None in row 1"),
        (X[:5], range(10, 15), "'14' is one too many"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_batch_changes_nothing(x, y, message):
    own = learner()
    own.observe(X[Y < 2], Y[Y < 2])
    before = state(own)
    with pytest.raises(InputError, match=message):
        own.observe(x, y)
    assert_same(state(own), before)


def test_an_outlier_or_an_update_that_is_not_finite_changes_nothing(monkeypatch):
    x, y = blobs.TEST
    own = Learner(x, 6, "er", tiny({"model.mean": 1, "model.std": 3}))  # So nothing is bounded.
    own.observe(x, y)
    before = state(own, x)
    bad = np.concatenate([x[:16], x[:1] * 1e37]), [*y[:16], 5]
    with pytest.raises(InputError, match=r"in row 16, which is .* standard deviations"):
        own.observe(*bad)
    monkeypatch.setattr("jaxcl.serving.inputs._FURTHEST", np.inf)
    with pytest.raises(FloatingPointError, match="as it was"):  # In its second mini-batch.
        own.observe(*bad)
    assert_same(state(own, x), before)


def test_predicting_from_another_thread_gives_a_model_that_a_finished_call_left():
    own, seen, done = learner(), [], threading.Event()
    own.observe(X[Y == 0], Y[Y == 0])
    finished = {own.logits(X[:8]).tobytes()}

    def serve():
        while not done.is_set():
            seen.append(own.logits(X[:8]).tobytes())

    (thread := threading.Thread(target=serve)).start()
    for label in [1, 2, 3, 4, 5] * 4:
        own.observe(X[label == Y], Y[label == Y])
        finished.add(own.logits(X[:8]).tobytes())
    alive = thread.is_alive()
    done.set()
    thread.join()
    assert alive and len(set(seen)) > 1 and set(seen) <= finished


def test_a_saved_learner_goes_on_bit_for_bit():
    x = X.astype(np.float32)
    changes = {"memory.dtype": "bfloat16", "recipes.derpp.dark_replay.weight": 0.3}
    own = Learner(x, 6, "derpp", tiny(changes | {"methods": "derpp"}), seed=7, probe=(x, Y))
    own.observe(x[Y > 3], Y[Y > 3])
    own.save("é [1]/own.safetensors")
    loaded = Learner.load("é [1]/own.safetensors")
    assert_same(*(vars(each.observe(x, Y)) for each in (own, loaded)))
    assert_same(state(loaded), state(own))

    content = Path("é [1]/own.safetensors").read_bytes()
    for damaged in content[:-5], content[:-1] + bytes([content[-1] ^ 1]), b"":
        Path("damaged").write_bytes(damaged)
        with pytest.raises(InputError, match="damaged is damaged"):
            Learner.load("damaged")
    with pytest.raises(InputError, match=r"use jaxcl\.Learner\.load"):
        jaxcl.load_model("é [1]/own.safetensors")


@pytest.mark.slow
def test_it_starts_from_a_finished_run_with_room_for_more():
    results = run(tiny({"methods": "stable", "stream.online": True, "stream.epochs": 10}))
    own, test = Learner.from_run("work", seed=1, classes=8), DIGITS.test
    assert own.step == 90 and own.class_names == tuple("012345")
    hits = own.predict(test.x[:]) == test.y
    expected = results.trace(seed=1).test_class_accuracy[-1]
    np.testing.assert_allclose(np.bincount(test.y, hits) / np.bincount(test.y), expected)
    more = load("digits").train
    x, y = more.x[more.y == 7], more.y[more.y == 7]
    own.observe(x[:96], y[:96])
    own.export("model")
    for model in own, jaxcl.load_model("model"):
        assert (model.predict(x[96:]) == 7).mean() > 0.7
        assert (model.predict(test.x[:]) == test.y).mean() > hits.mean() - 0.1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: learner().predict(X), "knows no class yet"),
        (lambda: learner("joint"), "does not keep"),
        (lambda: learner("ar1_undersample").observe(X, Y), "observe_task"),
        (lambda: learner("stabel"), "Did you mean 'stable'"),
        (lambda: Learner(X, 1), "from 2 to"),
        (lambda: Learner(X[:0], 6), "sample is empty"),
        (lambda: learner(probe=(X, Y[1:])), "the probe's y"),
        (lambda: Learner.load("nothing"), "no file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_misuse_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_icarl_refuses_a_class_that_returns():
    own = learner("icarl")
    own.observe_task(X[Y < 2], Y[Y < 2])
    with pytest.raises(InputError, match="'1' came in an earlier one"):
        own.observe_task(X[Y > 0], Y[Y > 0])
    assert own.class_names == ("0", "1")
    own.observe_task(X[Y > 1], Y[Y > 1])
    assert len(own.class_names) == 6
