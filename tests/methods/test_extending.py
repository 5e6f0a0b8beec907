"""Methods, networks and optimisers from outside the package. The manual's examples are those."""

import functools
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxcl
from jaxcl.config.restoring import restored
from jaxcl.main import main
from jaxcl.methods import CrossEntropy, Method, Part, Terms
from jaxcl.models.network import Network
from jaxcl.prepare.sweep import Sweep
from jaxcl.storage.description import conflict, merged
from tests.support import TINY, assert_same, example, finish, outcome, run, start, tiny

SMALL = {key: value for key, value in TINY.items() if key != "methods"}
LINEN = """
from flax import linen

class Small(linen.Module):
    classes: int

    @linen.compact
    def __call__(self, x, train):
        x = linen.Dense(64)(x.reshape(x.shape[0], -1))
        features = linen.relu(linen.BatchNorm(use_running_average=not train, momentum=0.9)(x))
        return linen.Dense(self.classes, name="head")(features), features


VARIANTS = {"linen": {"model.network": Small}}
"""


def written(number, changes, variant=""):
    Path("mine.py").write_text(example("extending.md", number) + LINEN)
    return jaxcl.load_config("mine.py" + variant, SMALL | changes)


def test_the_first_example_is_short_and_sweeps():
    assert len(example("extending.md").splitlines()) < 30
    weight = "recipes.mine.logit_decay.weight"
    results = run(written(0, {"sweep": {weight: [0, 0.1]}, "seeds": "0"}))
    off, on = (results.trace("mine", where={weight: value}) for value in (0, 0.1))
    np.testing.assert_allclose(off.loss, results.trace("er").loss, rtol=1e-5)
    assert on.scalars["logit_decay.largest"].shape == (18,)
    assert on.scalars["logit_decay.largest"][-1] < off.scalars["logit_decay.largest"][-1]


@pytest.mark.slow
def test_the_example_that_changes_weights_learns_and_resumes():
    config = written(1, {"methods": "mine", "stream.epochs": 10})
    results = run(config)
    assert results.rows[0]["acc"] > 0.5
    run(config, "stopped", stop_after=9)
    assert_same(outcome(run(config, "stopped")), outcome(results))


@pytest.mark.slow
def test_feature_distillation_trains_its_projector_and_resumes(capsys):
    shutil.copy(Path(__file__).with_name("projector.py"), "mine.py")
    config = jaxcl.load_config("mine.py", SMALL | {"evaluation.ema": True})
    results = run(config)
    error = results.trace(seed=0).scalars["projector.error"]
    # The teacher is the student at a task's first step, and in the first task the projector is I.
    assert error[:7].max() < 1e-10 and error[7:].min() > 1e-8
    state = next(iter(outcome(results)[1].values()))
    assert state["student-params-_parts-projector-up"].any()
    run(config, "stopped", stop_after=9)
    assert_same(outcome(run(config, "stopped")), outcome(results))

    export = ["export", "work", "--seed=0", "--out=model"]
    assert main(export) == 2 and "with --config" in capsys.readouterr().err
    assert main([*export, "--config=mine.py"]) == 0
    assert b"projector" not in Path("model/model.safetensors").read_bytes()
    assert len(jaxcl.load_model("model").predict(np.zeros((1, 8, 8), np.uint8))) == 1


@pytest.mark.parametrize("variant", ["", ":linen"])
@pytest.mark.slow
def test_a_network_and_an_optimiser_learn_resume_and_export(variant):
    changes = {"model.width": None, "optimizer.learning_rate": 0.01, "methods": "stable"}
    config = written(2, changes | {"seeds": "0"}, variant)
    results = run(config)
    assert results.rows[0]["acc"] > 0.7
    run(config, "stopped", stop_after=9)
    assert_same(outcome(run(config, "stopped")), outcome(results))

    assert main(["export", "work", "--out=model", f"--config=mine.py{variant}"]) == 0
    (data,) = Sweep(config).datasets.values()
    for network in None, config.model.network:
        hits = jaxcl.load_model("model", network=network).predict(data.test.x[:]) == data.test.y
        by_class = np.bincount(data.test.y, hits) / np.bincount(data.test.y)
        np.testing.assert_allclose(by_class, results.trace().test_class_accuracy[-1])


@pytest.mark.parametrize("variant", ["", ":linen"])
def test_stock_layers_leave_padding_out_and_are_fixed_in_inference(variant):
    network = Network(written(2, {}, variant).model.network, (4, 4, 1), 3)
    weights, train = jax.jit(network.init)(jax.random.key(0)), jax.jit(network.train)
    x, valid = np.random.default_rng(0).normal(size=(6, 4, 4, 1)), np.arange(6) < 4
    keys = jax.random.key(1), jax.random.key(2)
    output, statistics = train(weights, x, valid, None, keys[0])
    spoilt, same = train(weights, np.where(valid[:, None, None, None], x, 99), valid, None, keys[0])
    np.testing.assert_array_equal(spoilt.logits[:4], output.logits[:4])
    assert_same(same, statistics)
    assert not np.allclose(*(jax.tree.leaves(own)[0] for own in (statistics, weights.statistics)))
    has_dropout = not np.array_equal(
        train(weights, x, valid, None, keys[1])[0].logits, output.logits
    )
    assert has_dropout == (not variant)
    predict = jax.jit(network.predict)
    np.testing.assert_allclose(predict(weights, x[:1]), predict(weights, x)[:1], atol=1e-5)


@pytest.mark.slow
def test_optax_sgd_in_place_of_the_built_in_one_gives_the_same_run():
    usual = {"optimizer.weight_decay": 0.1, "optimizer.later_learning_rate": 0.01}
    own = {"optimizer.transform": lambda rate: optax.sgd(rate, 0.9), "optimizer.momentum": 0}
    ours, theirs = (finish(start(tiny(c))).records[0].loss for c in (usual, usual | own))
    np.testing.assert_allclose(theirs, ours, rtol=1e-5)


@pytest.mark.slow
def test_without_jit_a_part_sees_values():
    seen = []

    class Watching(Part):
        def loss(self, forward, own):
            seen.append(int(forward.valid.sum()))
            return Terms()

        def log(self, forward, own):
            return {"rows": int(forward.valid.sum()), "noise": jax.random.normal(forward.key)}

    own = {"recipes.mine": Method([CrossEntropy(), Watching()]), "methods": "mine", "seeds": "0"}
    with jax.disable_jit():
        trace = run(tiny(own), stop_after=2).trace()
    assert set(seen) == {16} and list(trace.scalars["watching.rows"]) == [16, 16]
    assert len(set(trace.scalars["watching.noise"])) == 2
    np.testing.assert_allclose(trace.loss, finish(start(tiny())).records[0].loss[:2], rtol=1e-5)


class Plain(nnx.Module):
    def __init__(self, classes, rngs):
        self.last = nnx.Linear(64, classes, rngs=rngs)

    def __call__(self, x):
        return self.last(x.reshape(len(x), -1))


class Gentle(nnx.BatchNorm):
    def __call__(self, x):
        return super().__call__(x) / 2


class Normed(Plain):
    def __init__(self, classes, rngs, size):
        super().__init__(classes, rngs)
        self.norm = Gentle(size, rngs=rngs)

    def __call__(self, x, is_training=False):
        return super().__call__(self.norm(x) if is_training else x)


def test_a_partial_a_subclass_of_batch_norm_and_is_training():
    network = Network(functools.partial(Normed, size=64), (64,), 3)
    weights, x = network.init(jax.random.key(0)), np.random.default_rng(0).normal(size=(6, 64))
    head, real = weights.params["last"], x[:4]
    expected = (real - real.mean(0)) / real.std(0) / 2 @ head["kernel"] + head["bias"]
    logits = network.train(weights, x, np.arange(6) < 4)[0].logits
    np.testing.assert_allclose(logits[:4], expected, atol=1e-3)


def test_other_code_of_the_same_name_is_not_mixed_in():
    def adam(rate):
        return optax.sgd(rate)

    adam.__qualname__ = "adam"
    theirs, own = (Sweep(tiny({"optimizer.transform": f})).description for f in (optax.adam, adam))
    for stored, wanted in (theirs, own), (own, theirs):
        assert "source code of optimizer.transform" in conflict(stored, wanted, ())
        assert conflict(merged(stored, wanted, ["er"]), wanted, ()) is None
    with pytest.raises(jaxcl.InputError, match="was lion, and in your code it is lamb"):
        stored = Sweep(tiny({"optimizer.transform": optax.lion})).description
        restored(stored, "er", {}, tiny({"optimizer.transform": optax.lamb}), "")


class Misspelt(Part):
    def loss(self, forward, own):
        return Terms(forward.logit.sum())


class ByRow(Part):
    def log(self, forward, own):
        return {"y": forward.y}


class Growing(Part):
    def init(self, setup):
        return jnp.zeros(1)

    def after_step(self, update, own):
        return jnp.append(own, 1.0)


class Reading(Part):
    def loss(self, forward, own):
        return Terms(forward.features.sum())


class Bare(Part):
    def loss(self, forward, own):
        return forward.logits.sum()


class Column(Part):
    weight: object = 1.0

    def loss(self, forward, own):
        return Terms(forward.mean(forward.logits[:, :1]))


class Keeping(Part):
    def init(self, setup):
        return setup.key


def mine(*parts):
    return {"recipes.mine": Method(parts), "methods": "mine"}


PLAIN = {"model.network": Plain, "model.width": None}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (mine(Misspelt()), r"mine fails at .*test_extending.py, line \d+: AttributeError.*logit"),
        (mine(ByRow()), r"ByRow.log must return .* one number, and gave {'y': \[32\]}"),
        (mine(Bare()), "Bare.loss must return Terms"),
        (mine(Column()), r"line \d+: .*one value for each row, \(32,\), not \(32, 1\)"),
        (mine(Column(weight="l2")), r"Column.weight is no number.*static"),
        (mine(Keeping()), "keeping keeps a random key"),
        (mine(Growing()), r"growing keeps must stay .*float32\[1\].*float32\[2\]"),
        (mine(Reading()) | PLAIN, r"must return \(logits, features\)"),
        (mine(CrossEntropy), r"must be a list such as \[CrossEntropy\(\)"),
        (mine(ByRow(), ByRow()), "cannot be called 'by_row'"),
        (mine(jaxcl.methods.er_ed().parts[1]), "needs a teacher"),
        (PLAIN | {"methods": "stable"}, r"needs a network that returns \(logits, features\)"),
        (PLAIN | {"methods": "ar1"}, "dense one named head"),
        (PLAIN | {"model.name": "resnet32"}, "takes the place of model.name"),
        (PLAIN | {"model.network": lambda rngs: Plain(3, rngs)}, r"logits of shape \(rows, 6\)"),
        (PLAIN | {"model.network": lambda n: 0}, "needs the argument 'n'"),
        (PLAIN | {"model.network": lambda: 0}, "must build a Flax module"),
        ({"model.network": Plain}, "takes no width"),
        ({"optimizer.transform": optax.adam(0.1)}, "a function of the learning rate"),
        ({"optimizer": optax.adam(0.1)}, "goes in optimizer.transform"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_named_before_anything_is_written(changes, message):
    with pytest.raises(jaxcl.InputError, match=message):
        run(tiny(changes))
    assert not Path("work").exists()
