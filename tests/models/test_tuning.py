"""Training part of a pretrained network: LoRA, prompts, and frozen layers."""

import jax
import numpy as np
import pytest
from flax import linen, nnx
from safetensors.numpy import save_file

import jaxcl
from jaxcl import methods
from jaxcl.config import Config, Model
from jaxcl.core.state import FrozenParams, Weights, by_name
from jaxcl.engine import first_weights
from jaxcl.models.freezing import Freezing
from jaxcl.models.layers import BatchNorm
from jaxcl.models.network import Network
from jaxcl.prepare.sweep import Sweep
from jaxcl.serving.standalone import Standalone
from jaxcl.storage.description import conflict
from jaxcl.utils.pytree import dotted
from tests.models import peers
from tests.reference import softmax
from tests.support import (
    assert_same,
    example,
    finish,
    forward_with,
    load,
    on_one_device,
    outcome,
    prepare,
    run,
    start,
    tiny,
)

VIT = {"model.name": "vit", "model.weights": "w", "model.width": None, "model.image_size": 16}
random = np.random.default_rng(0)
OWN = {
    "first.kernel": random.normal(size=(64, 12)).astype("f4") / 8,
    "first.bias": random.normal(size=12).astype("f4"),
    "second.kernel": random.normal(size=(12, 9)).astype("f4") / 3,
    "second.bias": np.zeros(9, "f4"),
    "last.kernel": np.zeros((9, 1000), "f4"),
}


class Mine(nnx.Module):
    activation = staticmethod(nnx.tanh)

    def __init__(self, classes, rngs):
        self.first, self.second = nnx.Linear(64, 12, rngs=rngs), nnx.Linear(12, 9, rngs=rngs)
        self.last = nnx.Linear(9, classes, rngs=rngs)

    def __call__(self, x):
        features = self.activation(self.second(self.activation(self.first(x.reshape(-1, 64)))))
        return self.last(features), features


def vit(changes):
    peers.write_miniature("vit", "w")
    return tiny(VIT | {"seeds": "0", "model.mean": 0.02, "model.std": 0.03} | changes)


def mine(changes, tensors=OWN):
    save_file(tensors, "mine.safetensors")
    model = {"model.network": Mine, "model.width": None, "model.weights": "mine.safetensors"}
    return tiny(model | {"model.mean": 0.02, "model.std": 0.03} | changes)


def in_numpy(x, tensors=OWN):
    x = (x.reshape(-1, 64) / 255 - 0.02) / 0.03
    for layer in "first", "second":
        x = np.tanh(x @ tensors[f"{layer}.kernel"] + tensors[f"{layer}.bias"])
    return x


def state_of(results):
    return next(iter(outcome(results)[1].values()))


def assert_served_as_tested(results, method, **code):
    """From an export, from a learner that goes on from the run, and from that one saved."""
    test = load("digits", classes=6).test
    jaxcl.Learner.from_run("work", method, 0, **code).save("saved")
    learner = jaxcl.Learner.load("saved", **code)
    learner.export("model")
    for model in learner, jaxcl.load_model("model"):
        hits = model.predict(test.x[:]) == test.y
        by_class = np.bincount(test.y, hits) / np.bincount(test.y)
        np.testing.assert_allclose(by_class, results.trace(method, 0).test_class_accuracy[-1])
    assert np.isfinite(learner.observe_task(test.x[:20], test.y[:20]).loss).all()


def test_an_adapter_is_added_to_its_kernel():
    network = Network(Mine, (64,), 3, freezing=Freezing(("first", "second"), 2, ("first",)))
    params = network.init(jax.random.key(0)).params
    assert list(dotted(params)) == [
        "_lora.second.down",
        "_lora.second.up",
        "last.bias",
        "last.kernel",
    ]
    adapter = params["_lora"]["second"]
    assert adapter["down"].any() and not adapter["up"].any()
    adapter["up"] = random.normal(size=(2, 9)).astype("f4")
    frozen = {
        n: {leaf: OWN[f"{n}.{leaf}"] for leaf in ("kernel", "bias")} for n in ("first", "second")
    }
    x = random.integers(17, size=(5, 64))
    ours = network.infer(
        Weights(params, {}, FrozenParams(frozen)), (x / 255 - 0.02) / 0.03
    ).features
    changed = OWN | {"second.kernel": OWN["second.kernel"] + adapter["down"] @ adapter["up"]}
    np.testing.assert_allclose(ours, in_numpy(x, changed), atol=1e-5)


def test_an_adapter_of_flaxs_attention_has_its_rank_over_all_the_heads():
    layer = nnx.MultiHeadAttention(4, 24, rngs=nnx.Rngs(0))
    params = {"attention": nnx.to_pure_dict(nnx.state(layer, nnx.Param))}
    adapters = Freezing(("attention",), 2).trained_part(params, jax.random.key(0))["_lora"]
    expected = {"down": (24, 2), "up": (2, 24)}
    assert jax.tree.map(np.shape, adapters) == dict.fromkeys(
        ["attention-query", "attention-value"], expected
    )


def test_a_users_network_frozen_whole_gives_its_features_and_an_edit_is_noticed(monkeypatch):
    config = mine({"methods": "ncm"})
    latents = prepare(config).stream.dataset.test.x[:]
    np.testing.assert_allclose(latents, in_numpy(load("digits", classes=6).test.x[:]), atol=1e-5)
    before = Sweep(config).description
    monkeypatch.setattr(Mine, "activation", staticmethod(nnx.relu))
    assert "source code of model.network" in conflict(before, Sweep(config).description, ())
    assert prepare(config).stream.dataset.test.x[:].min() == 0  # And not the cached ones.


@pytest.mark.slow
def test_frozen_layers_are_in_no_state_and_are_shared_by_vectorised_runs():
    config = mine({"model.frozen": "first", "methods": "stable"})
    first = start(config).states().student.params
    assert_same(first["second"]["kernel"][1], OWN["second.kernel"])
    results = run(config)
    assert not [name for name in state_of(results) if "first" in name]
    together = finish(start(config, on_one_device(1, 2)))
    assert together._specs.frozen.params["first"]["kernel"].shape == (64, 12)
    np.testing.assert_allclose(together.records[1].loss, results.trace(seed=1).loss, rtol=1e-3)
    assert_served_as_tested(results, "stable", config=config)


@pytest.mark.parametrize(
    ("changes", "tensors", "message"),
    [
        ({}, OWN | {"frist.bias": OWN["first.bias"]}, "has the tensor frist.bias"),
        ({}, OWN | {"first.kernel": OWN["first.kernel"].T.copy()}, r"\[12, 64\], not \[64, 12\]"),
        (
            {},
            {"0.weight": OWN["first.bias"]},
            "no tensor of model.network. Name each .* first.bias",
        ),
        ({"methods": "ncm"}, {"first.bias": OWN["first.bias"]}, "freezes first.kernel, which"),
        ({"model.frozen": "last"}, OWN, "model.frozen names last"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_users_weights_that_do_not_fit_are_refused(changes, tensors, message):
    with pytest.raises(jaxcl.InputError, match=message):
        prepare(mine(changes, tensors))


@pytest.mark.slow
def test_lora_starts_as_the_linear_probe_does_and_stores_only_what_it_trains():
    recipes = {"recipes.mine": methods.lora(methods.er_ed()), "methods": "mine,er"}
    config = vit(recipes | {"model.tuning": "head", "evaluation.ema": True})
    results = run(config)
    stored = {name.split("-params-")[1] for name in state_of(results) if "-params-" in name}
    adapters = {
        f"_lora-layers-0{i}-{role}-{half}"
        for i in (1, 2)
        for role in ("query", "value")
        for half in ("down", "up")
    }
    assert stored == adapters | {"head-kernel", "head-bias"}
    assert state_of(results)["student-params-_lora-layers-01-value-up"].any()

    adapted, probe = (Sweep(config).experiment(record.id) for record in results._records)
    weights = adapted.network.init(jax.random.key(0)).replace(frozen=adapted.model.given.frozen)
    ours = adapted.network.infer(weights, adapted.stream.dataset.test.x[:4]).features
    np.testing.assert_allclose(ours, probe.stream.dataset.test.x[:4], atol=1e-5)


def test_the_manuals_example_writes_weights_that_load():
    exec(example("pretrained.md"), scope := {})
    config, module = mine({}), Mine(5, nnx.Rngs(3))
    scope["save_weights"](module, "mine.safetensors")
    initial = prepare(config).model.given.initial.params
    assert initial.keys() == {"first", "second"}
    assert_same(initial["first"]["kernel"], np.asarray(module.first.kernel[...]))


def test_l2ps_loss():
    random = np.random.default_rng(1)
    z, cosines, y = random.normal(size=(3, 5)), random.random((3, 2)), np.array([2, 3, 0])
    valid, classes = np.array([True, True, False]), np.isin(range(5), [2, 3])
    forward = forward_with(
        logits=z, y=y, valid=valid, replayed=np.zeros(3, bool), seen=np.ones(5, bool)
    )
    forward = forward.replace(exposed={"key_cosines": cosines})
    ours = sum(part.loss(forward, classes).plasticity for part in methods.l2p(weight=0.7).parts)
    expected = -np.log(softmax(z, [2, 3])[[0, 1], [2, 3]]) + 0.7 * (2 - cosines[:2].sum(1))
    assert ours == pytest.approx(expected.mean(), rel=1e-5)


@pytest.mark.slow
def test_l2p_starts_as_its_authors_code_does_and_scales_its_rate_by_the_batch():
    for batch in 16, 40:
        experiment = prepare(vit({"methods": "l2p", "stream.batch_size": batch}))
        rate = experiment.spec.optimizer.learning_rate
        assert rate == pytest.approx(0.03 * batch / 256)
    params = jax.jit(experiment.network.init)(jax.random.key(0)).params
    assert not any(leaf.any() for leaf in params["head"].values())
    for leaf in params["prompts"].values():
        assert 0 <= leaf.min() < 0.001 and 0.009 < leaf.max() < 0.01


@pytest.mark.parametrize("method", ["l2p", "stable"])
@pytest.mark.slow
def test_a_tuned_transformer_learns_and_is_served_as_it_was_tested(method):
    config = vit(
        {"methods": method, "model.tuning": "lora", "model.latent_layer": 0, "stream.epochs": 6}
    )
    results = run(config)
    assert results.trace().loss[12:18].mean() < results.trace().loss[1:7].mean()
    assert_served_as_tested(results, method)


@pytest.mark.slow
def test_an_image_chooses_its_prompts_whatever_its_batch():
    experiment = prepare(vit({"methods": "l2p", "model.prompts_used": 2}))
    network, x = experiment.network, experiment.stream.dataset.test.x[:40]
    weights = jax.jit(network.init)(jax.random.key(0)).replace(frozen=experiment.model.given.frozen)
    assert weights.params.keys() == {"head", "prompts"}
    query = prepare(vit({"methods": "ncm"})).stream.dataset.test.x[:40]
    # Each of the first ten images is then nearest to a key of its own.
    keys = query[:10] - query.mean(0)
    weights.params["prompts"]["keys"] = keys
    together = jax.jit(network.infer)(weights, x)
    cosines = query @ keys.T / np.outer(*(np.linalg.norm(a, axis=1) for a in (query, keys)))
    assert len({tuple(np.argsort(row)[-2:]) for row in cosines}) > 2
    np.testing.assert_allclose(
        together.exposed["key_cosines"], np.sort(cosines)[:, :-3:-1], atol=1e-5
    )
    alone = jax.jit(jax.vmap(lambda row: network.predict(weights, row[None])[0]))(x)
    np.testing.assert_allclose(together.logits, alone, atol=1e-5)


class NnxNormed(nnx.Module):
    def __init__(self, classes, rngs):
        self.lower, self.upper = nnx.BatchNorm(3, rngs=rngs), BatchNorm(3)
        self.head = nnx.Linear(3, classes, rngs=rngs)

    def __call__(self, x, valid):
        return self.head(x := self.upper(self.lower(x), valid)), x


class ToldNormed(NnxNormed):
    def __call__(self, x, train, valid):
        features = self.upper(self.lower(x, not train), valid)
        return self.head(features), features


class LinenNormed(linen.Module):
    classes: int

    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(name="lower")(x, not train)
        x = linen.BatchNorm(use_running_average=not train, name="upper")(x)
        return linen.Dense(self.classes)(x), x


@pytest.mark.slow
@pytest.mark.parametrize("frozen", ["lower", "lower,upper"])
@pytest.mark.parametrize("network", [NnxNormed, ToldNormed, LinenNormed])
def test_frozen_normalisation_keeps_and_uses_its_statistics(network, frozen):
    leaves = {"scale": 1, "bias": 0, "mean": 5, "var": 4}
    tensors = {
        f"{n}.{k}": np.full(3, v, "f4") for n in ("lower", "upper") for k, v in leaves.items()
    }
    if network is not LinenNormed:
        tensors["upper.variance"] = tensors.pop("upper.var")
    save_file(tensors, "w.safetensors")
    model = Model(network=network, weights="w.safetensors", frozen=frozen, mean=0, std=1)
    x = np.random.default_rng(0).normal(size=(6, 3)).astype("f4")
    setup = Standalone.for_sample(x, 2, "er", Config(model=model), 0)
    weights = setup.run.with_frozen(first_weights(setup.run.network, 0, setup.initial))
    output, statistics = setup.run.network.train(weights, x, np.ones(6, bool))
    moved = {
        name for name, a in by_name(Weights({}, statistics)).items() if (a != tensors[name]).any()
    }
    assert {name.split(".")[0] for name in moved} == {"upper"} - set(frozen.split(","))
    if frozen != "lower":
        np.testing.assert_allclose(output.features, ((x - 5) / 2 - 5) / 2, rtol=1e-4)

    save_file({name: a for name, a in tensors.items() if name != "lower.mean"}, "w.safetensors")
    for method in "er", "ncm":
        with pytest.raises(jaxcl.InputError, match=r"lower\.mean"):
            Standalone.for_sample(x, 2, method, Config(model=model), 0)
