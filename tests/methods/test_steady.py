"""`steady`, and the settings that its protocol brought."""

import types

import jax
import numpy as np
import pytest

import jaxcl
from jaxcl import InputError, methods
from jaxcl.config import Config, Memory, Model
from jaxcl.config.fields import for_method
from jaxcl.main import main
from jaxcl.methods.parts.discriminant import ClassMoments
from jaxcl.prepare.sweep import Sweep
from tests.methods import colors
from tests.serving.blobs import TEST, blobs
from tests.support import assert_same, finish, forward_with, prepare, run, start, tiny


def test_the_average_spans_a_share_of_the_steps_up_to_its_limit():
    ema = methods.Ema(0.998, share=1 / 9)
    for step in 0, 1, 90, 4000, 5000:
        momentum = ema.update(np.float32(1), jax.numpy.float32(0), step)
        assert momentum == pytest.approx(min(0.998, 1 - 9 / (10 + step)), abs=1e-6)


def test_the_heads_covariance_forgets_the_first_features_of_a_short_run():
    def variances(head):
        """Of one class, which varies along one axis for 30 steps and then along another."""
        own = ClassMoments(np.zeros((1, 3)), np.zeros(1), np.zeros((3, 3)))
        rows = {"y": np.zeros(2, int), "valid": np.ones(2, bool), "replayed": np.ones(2, bool)}
        for step in range(100):
            features = np.array([[4.0, 3, 0], [4, -3, 0]])[:, [0, 1, 2] if step < 30 else [0, 2, 1]]
            update = methods.Update(forward_with(step=step, **rows), None, None, features)
            own = head.after_step(update, own)
        return np.diag(own.covariance)[1:] / 0.6**2

    head = methods.steady().parts[2]
    left = np.prod([0.11 * n / (1 + 0.11 * n) for n in range(31, 101)])
    np.testing.assert_allclose(variances(head), [left, 1 - left], rtol=1e-3)
    early, late = variances(head.replace(share=None))
    assert left < 0.001 and early / late == pytest.approx(1 / 3, abs=0.01)


@pytest.mark.parametrize("frozen", [{"model.tuning": "head"}, {"model.name": "linear"}])
def test_on_frozen_features_it_is_random_lda(frozen):
    config = tiny({"methods": "steady", "model.width": None} | frozen)
    ours, theirs = (for_method(config, name) for name in ("steady", "random_lda"))
    assert ours.recipes["steady"] == methods.random_lda()
    assert vars(ours) | {"recipes": None} == vars(theirs) | {"recipes": None}
    with pytest.warns(UserWarning, match="steady is random_lda, so"):
        tiny({"methods": "steady", "recipes.steady.ema.momentum": 0.9} | frozen)
    sweep = {"recipes.steady.ema.momentum": [0.9]} | {path: [v] for path, v in frozen.items()}
    with pytest.raises(InputError, match="steady is random_lda, so"):
        prepare(tiny({"methods": "steady", "sweep": sweep}))


@pytest.mark.filterwarnings("ignore:.*for itself")
@pytest.mark.slow
def test_a_stand_in_runs_exports_and_serves():
    head = {"recipes.steady.on_frozen_features": "ncm", "recipes.steady.model.tuning": "head"}
    results = run(tiny({"methods": "steady,ncm", "seeds": "0"} | head))
    assert_same(*(results.trace(name).accuracy for name in ("steady", "ncm")))
    assert main(["export", "work", "--method=steady", "--out=model"]) == 0
    assert len(jaxcl.load_model("model").predict(np.zeros((2, 8, 8, 1), np.uint8))) == 2
    recipe = methods.steady().replace(on_frozen_features="ncm")
    config = Config(model=Model(tuning="head"), recipes={"steady": recipe})
    learner = jaxcl.Learner(TEST[0], 4, "steady", config)
    learner.observe(*blobs([0, 1, 2, 3], 32))
    learner.save("learner")
    assert (jaxcl.Learner.load("learner").predict(TEST[0]) == TEST[1]).mean() > 0.9


@pytest.mark.slow
def test_a_memory_with_a_number_for_each_class():
    wave = start(tiny({"memory.per_class": 3}))
    wave.advance(6)
    for classes in 2, 6:
        memory = jax.tree.map(lambda a: a[0], wave.states().memory)
        assert np.bincount(memory.rows["y"][: memory.size]).tolist() == [3] * classes
        finish(wave)
    with pytest.raises(InputError, match="class_balanced"):
        tiny({"memory.per_class": 3, "memory.policy": "reservoir"})
    with pytest.raises(InputError, match="Sweep that instead"):
        tiny({"memory.per_class": 3, "sweep": {"memory.size": [1, 2]}})


@pytest.mark.slow
def test_such_a_memory_grows_with_the_classes():
    learner = jaxcl.Learner(TEST[0], 2, "er", Config(memory=Memory(per_class=3)))
    learner.observe(*blobs([0, 1], 16))
    learner.save("learner")
    learner = jaxcl.Learner.load("learner", classes=4)
    learner.observe(*blobs([2, 3], 16))
    assert np.bincount(learner._now.latest.state.memory.rows["y"]).tolist() == [3] * 4


def test_the_authors_variants_are_a_variant_of_any_experiment():
    recipes = jaxcl.load_config("digits:original").recipes
    assert recipes["rar"] == methods.rar(original=True) != methods.rar()
    assert set(recipes) == {"er_ace", "mir", "rar"}
    few = {"methods": "mir", "recipes.mir.interference.candidates": 2}
    configs = (jaxcl.load_config("digits:original", each) for each in ({"methods": "mir"}, few))
    assert len({Sweep(config).default_workdir() for config in configs}) == 2


@pytest.mark.parametrize("name", ["steady", "ocar", "mkd"])
def test_no_shared_setting_reaches_an_optimiser_of_its_own(name):
    shared = tiny({"optimizer.later_learning_rate": 0.1, "optimizer.transform": "adam"})
    assert for_method(shared, name).optimizer == for_method(tiny(), name).optimizer


@pytest.mark.parametrize(("scenario", "moved"), [("rotated", True), ("permuted", False)])
def test_permuted_images_are_not_cropped_or_flipped(scenario, moved):
    (part,) = prepare(tiny({"methods": "mkd", "stream.scenario": scenario})).spec.method.parts
    assert part.flip == bool(part.resized_crop) == moved


CONVOLUTIONS = {"model.name": "slim_resnet18", "model.width": 1}


def operations_with(changes):
    experiment = prepare(tiny({"methods": "steady"} | changes))
    return experiment.spec.method.parts[1].operations


def test_only_images_of_bytes_are_augmented_strongly():
    def changed(shape, dtype=np.uint8, **settings):
        x = np.random.default_rng(0).integers(0, 256, (16, *shape)).astype(dtype)
        batch = methods.Batch(x, np.zeros(16, int), np.ones(16, bool))
        context = types.SimpleNamespace(key=jax.random.key(0))
        after = methods.RandAugment(**settings).transform_batch(context, batch, None).x
        return (after != x).reshape(16, -1).any(1).sum()

    assert changed((8, 8, 3)) > 8
    assert changed((8, 8, 1), recolor=False) == changed((8, 8, 4), recolor=False) == 16
    assert not changed((8, 8, 1), np.float32, recolor=False)
    assert not any([changed((8, 8, 1)), changed((3,)), changed((8, 8, 3), np.float32)])
    assert not changed((8, 8, 3), operations=0)
    for scenario, operations in ("rotated", 1), ("permuted", 0):
        assert operations_with(CONVOLUTIONS | {"stream.scenario": scenario}) == operations
    assert operations_with({}) == 0  # An MLP.


def augmented(x, **settings):
    batch = methods.Batch(x, np.zeros(len(x), int), np.ones(len(x), bool))
    context = types.SimpleNamespace(key=jax.random.key(0))
    part = methods.steady().parts[1].replace(**settings)
    return np.asarray(part.transform_batch(context, batch, None).x)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["hue", "brightness"])
def test_its_augmentation_leaves_a_class_that_is_a_colour(kind):
    x, y = colors.images(kind, 50, 0)
    assert (colors.classes_of(x, kind) == y).all()
    assert (colors.classes_of(augmented(x), kind) == y).all()
    assert (augmented(x) != x).any((1, 2, 3)).all()
    assert (colors.classes_of(augmented(x, recolor=True), kind) != y).mean() > 0.1
    np.testing.assert_array_equal(augmented(x, operations=0), x)


@pytest.mark.slow
def test_its_augmentation_costs_classes_of_brightness_no_worst_case_accuracy():
    operations = "recipes.steady.rand_augment.operations"
    changes = {"data.source": colors.source("brightness"), "stream.tasks": 3, "methods": "steady"}
    changes |= {"model.network": colors.Convolutions, "model.width": None, "seeds": "100-102"}
    rows = run(jaxcl.load_config("digits", changes | {"sweep": {operations: [0, 1]}})).rows
    without, usual = (np.mean([r["min_acc"] for r in rows if r[operations] == n]) for n in (0, 1))
    assert usual > max(without - 0.08, 0.65)  # Recolouring gives about 0.5.


def test_its_augmentation_gives_way_to_the_experiments_own():
    for recolor, operations in (False, 0), (True, 1):
        changes = {"augmentation.flip": True, "recipes.steady.rand_augment.recolor": recolor}
        assert operations_with(CONVOLUTIONS | changes) == operations


def test_its_augmentation_neither_darkens_nor_mirrors():
    flat = np.full((64, 12, 20, 3), (200, 40, 90), np.uint8)
    np.testing.assert_array_equal(augmented(flat), flat)
    flat[:, :, :10] = 0
    after = augmented(flat)[..., 0]
    assert (after[:, :, :10].mean((1, 2)) + 50 < after[:, :, 10:].mean((1, 2))).all()


def test_smoothing_is_over_the_classes_seen():
    logits, seen = np.array([[2.0, 0.0, 9.0]]), np.array([True, True, False])
    one = np.ones(1, bool)
    forward = forward_with(logits=logits, y=np.zeros(1, int), valid=one, replayed=~one, seen=seen)
    loss = methods.SmoothedCrossEntropy(0.3).loss(forward, None).plasticity
    assert loss == pytest.approx(np.log(np.e**2 + 1) - 0.85 * 2)
