"""What the contract's NumPy runs cannot see, since they replay everything."""

import jax
import numpy as np
import pytest

import jaxcl
from jaxcl import methods
from jaxcl.config import Augmentation
from jaxcl.core.state import Batch
from jaxcl.engine import hooks
from jaxcl.engine.batch_plan import last_pass
from jaxcl.engine.spec import KeyPurpose
from jaxcl.storage import checkpoints
from tests import reference
from tests.support import finish, prepare, run, start, tiny


def test_mir_replays_the_rows_that_a_virtual_step_harms_most():
    experiment, wave = prepare(tiny()), finish(start(tiny()))
    run, data = prepare(tiny({"methods": "mir"})).spec, experiment.stream.dataset
    state = jax.tree.map(lambda a: a[0], wave.states())
    x, y, valid = data.train.x[:9], data.train.y[:9], np.arange(9) < 7
    context = hooks.context(run, state, KeyPurpose.DRAW)
    slots, real = jax.jit(run.method.parts[1].choose, static_argnums=2)(
        context, Batch(x, y, valid), 5, None
    )

    def inputs(x):
        return ((x - data.normalisation[0][0]) / data.normalisation[1][0]).reshape(len(x), -1)

    def p(weights, x):
        return reference.softmax(reference.forward(weights, inputs(x))[2], list(range(6)))

    params, rows = state.student.params, state.memory.rows
    before = [params[n][k] for n in ("first", "second", "head") for k in ("kernel", "bias")]
    gradient = reference.backward(before, inputs(x[:7]), (p(before, x[:7]) - np.eye(6)[y[:7]]) / 7)
    after = [w - 0.05 * g for w, g in zip(before, gradient, strict=True)]
    rise = np.log(p(before, rows["x"]) / p(after, rows["x"]))[range(20), rows["y"]]
    assert real.all() and set(slots.tolist()) == set(np.argsort(-rise)[:5])


@pytest.mark.slow
def test_mir_with_one_candidate_a_row_is_replay():
    one = {"methods": "mir", "recipes.mir.interference.candidates": 1}
    mir, er = (finish(start(config)).records[0].loss for config in (tiny(one), tiny()))
    np.testing.assert_allclose(mir, er, rtol=1e-5)


@pytest.mark.slow
def test_a_checkpoint_with_one_set_of_means_for_both_models_resumes(monkeypatch):
    config = tiny({"recipes.er.nearest_mean": True, "evaluation.ema": True, "seeds": "0"})
    expected, save = run(config, "undisturbed").trace(), checkpoints.save

    def as_released(path, states):
        assert states.parts.pop("class_means.ema") is not None
        save(path, states)

    monkeypatch.setattr(checkpoints, "save", as_released)
    run(config, stop_after=8)
    np.testing.assert_array_equal(run(config).trace().accuracy, expected.accuracy)
    test = prepare(config).stream.dataset.test
    hits = jaxcl.Learner.from_run("work").predict(test.x[:]) == test.y
    by_class = np.bincount(test.y, hits) / np.bincount(test.y)
    np.testing.assert_allclose(
        by_class, jaxcl.load("work").trace(model="ema").test_class_accuracy[-1]
    )


def test_rar_repeats_each_pass_and_offers_each_mini_batch_once():
    plan = prepare(tiny({"stream.online": True, "methods": "rar"})).batch_plan(0)
    usual = plan.stream.batches(0).index
    assert np.array_equal(plan.batches(0).index, np.repeat(usual, 10, axis=0))
    assert np.flatnonzero(last_pass(plan.run, 2, np.arange(60))).tolist() == [19, 39, 59]


@pytest.mark.filterwarnings("ignore:.*repeat a training")
@pytest.mark.parametrize(
    ("changes", "padding"),
    [
        ({}, 0),
        ({"data.image_size": 32}, 2),
        ({"data.image_size": 32, "augmentation.crop_padding": 5}, 5),
        ({"data.image_size": 32, "stream.scenario": "permuted"}, 0),
    ],
)
def test_a_method_that_augments_shifts_pictures_by_their_size(changes, padding):
    experiment = prepare(tiny(changes))
    assert prepare(tiny(changes | {"methods": "stable"})).spec.augmentation == Augmentation(
        crop_padding=padding
    )
    assert experiment.spec.augmentation == experiment.config.augmentation


@pytest.mark.slow
def test_a_method_that_stores_early_streams_its_data_with_the_same_result():
    config = tiny({"methods": "derpp"})
    whole, streamed = finish(start(config)), finish(start(config, piece_bytes=10_000))
    assert np.bincount(whole.states().memory.rows["y"][0]).tolist() == [4, 4, 3, 3, 3, 3]
    jax.tree.map(np.testing.assert_allclose, streamed.states(), whole.states())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"methods": "ewc", "stream.online": True}, "ewc needs task boundaries"),
        ({"methods": "ewc", "recipes.ewc.nearest_mean": True}, "needs a memory"),
        ({"methods": "stable", "recipes.stable.nearest_mean": True}, "a head of its own"),
        ({"methods": "ar1", "recipes.ar1.store_early": True}, "plans its tasks from its memory"),
        ({"methods": "rar", "recipes.rar": methods.rar(repeats=0)}, "repeats cannot be 0"),
    ],
)
def test_switches_that_cannot_work_are_refused(changes, message):
    with pytest.raises(jaxcl.InputError, match=message):
        tiny(changes)
