"""`WithStudent` after a step, `forward.loss_at`, and continual backprop, which is made of them."""

import functools
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

import jaxcl
from jaxcl import engine, methods
from jaxcl.config import Config, Model, Optimizer
from jaxcl.core import optimizer
from jaxcl.core.state import Batch, FrozenParams
from jaxcl.engine.spec import KeyPurpose, Run, key_for, key_of
from jaxcl.methods import CrossEntropy, Method, Needs, Part, Terms, UnitReplacement, WithStudent
from jaxcl.models.freezing import Freezing
from jaxcl.models.network import Network
from tests import reference
from tests.methods.test_published import CLASSES, RATE, X, Y, flat, gradient, weights
from tests.support import SMALL_RESNET, assert_same, example, run, tiny

pytestmark = pytest.mark.usefixtures("unoptimised")

ALL_CLASSES = list(range(CLASSES))
BATCHES = np.random.default_rng(0).integers(len(Y), size=(12, 8))
VALID = np.arange(8) < 6


def config(method):
    model = Model(width=7, mask_unseen=False)
    return Config(model=model, optimizer=Optimizer(learning_rate=RATE), recipes={"mine": method})


def trained(method, seeds):
    """The first and the last state of vectorised runs over `BATCHES`, the last rows padding."""
    algorithm = jaxcl.Algorithm(X, CLASSES, "mine", config(method))

    def one_run(seed):
        first = algorithm.init(seed)
        batches = X[BATCHES], Y[BATCHES]
        return first, jax.lax.scan(lambda s, b: algorithm.step(s, *b, VALID), first, batches)[0]

    both = jax.device_get(jax.jit(jax.vmap(one_run))(np.array(seeds)))
    return [jax.tree.map(lambda a, row=row: a[row], both) for row in range(len(seeds))]


def key_at(part, seed, step):
    return key_of(part, key_for(seed, KeyPurpose.NOISE, step))


def test_the_manuals_sam_and_shrink_and_perturb_match_numpy():
    exec(example("extending.md", 1), scope := {})
    shrinking = scope["ShrinkAndPerturb"](0.95, 0.01)
    parts = CrossEntropy(), scope["Sam"](0.3), shrinking
    method = Method(parts, replay=False, repeats=2, teacher=methods.MeanTeacher())
    ((first, last),) = trained(method, [3])
    draw = jax.jit(lambda step: optax.tree.random_like(key_at(shrinking, 3, step), params))
    params = first.learnt.student.params

    w = average = weights(first)
    velocity = [0] * 6
    for step, rows in enumerate(np.repeat(BATCHES[:, VALID], 2, axis=0)):
        g = gradient(w, rows, ALL_CLASSES)
        uphill = [a + 0.3 * b / np.linalg.norm(flat(g)) for a, b in zip(w, g, strict=True)]
        g = gradient(uphill, rows, ALL_CLASSES)
        velocity = [0.9 * v + a for v, a in zip(velocity, g, strict=True)]
        drawn = jax.device_get(draw(step))
        noise = [drawn[n][k] for n in ("first", "second", "head") for k in ("kernel", "bias")]
        w = [0.95 * (a - RATE * v) + 0.01 * n for a, v, n in zip(w, velocity, noise, strict=True)]
        average = [0.9 * e + 0.1 * a for e, a in zip(average, w, strict=True)]
    np.testing.assert_allclose(flat(weights(last)), flat(w), atol=2e-5)
    np.testing.assert_allclose(flat(weights(last, "ema")), flat(average), atol=2e-5)


@functools.partial(jax.jit, static_argnums=(3, 4))
def drawn_for_a_unit(seed, step, turn, layer, size):
    key = jax.random.fold_in(key_at(UnitReplacement(), seed, step), layer)
    return jax.random.uniform(jax.random.fold_in(key, turn), (size,), minval=-1)


def continual_backprop(w, seed, rate, decay, maturity):
    """Returns the weights, the momentum, and how many units were replaced."""
    velocity = [np.zeros_like(a) for a in w]
    bounds = [np.sqrt(3 * np.mean(kernel**2)) for kernel in (w[0], w[2])]
    utility, age = np.zeros((2, 2, 7))
    due = np.zeros(2)
    replaced = 0
    for step, rows in enumerate(BATCHES[:, VALID]):
        hidden = reference.forward(w, X[rows])
        g = gradient(w, rows, ALL_CLASSES)
        velocity = [0.9 * v + a for v, a in zip(velocity, g, strict=True)]
        w = [a - RATE * v for a, v in zip(w, velocity, strict=True)]
        age += 1
        for layer in 0, 1:
            contribution = hidden[layer].mean(0) * abs(w[2 * layer + 2]).sum(1)
            utility[layer] = decay * utility[layer] + (1 - decay) * contribution
        for layer in 0, 1:
            mature = np.flatnonzero(age[layer] > maturity)
            count, due[layer] = divmod(due[layer] + rate * len(mature), 1)
            corrected = utility[layer] / (1 - decay ** age[layer])
            least = mature[np.argsort(corrected[mature], kind="stable")[: int(count)]]
            for turn, unit in enumerate(least):
                for arrays in w, velocity:
                    incoming, bias, outgoing = arrays[2 * layer : 2 * layer + 3]
                    incoming[:, unit] = bias[unit] = outgoing[unit] = 0
                drawn = drawn_for_a_unit(seed, step, turn, layer, len(w[2 * layer]))
                w[2 * layer][:, unit] = bounds[layer] * np.asarray(drawn)
                utility[layer, unit] = age[layer, unit] = 0
                replaced += 1
    return w, velocity, replaced


@pytest.mark.parametrize("layers", [(), pytest.param(("first", "second", "head"), id="named")])
def test_cbp_matches_numpy(layers):
    settings = 0.3125, 0.8, 2  # Sums of this rate are exact, and some steps replace two units.
    method = Method([CrossEntropy(), UnitReplacement(*settings, layers)], replay=False)
    for seed, (first, last) in enumerate(trained(method, [0, 1])):
        w, velocity, replaced = continual_backprop(weights(first), seed, *settings)
        assert replaced > 15
        np.testing.assert_allclose(flat(weights(last)), flat(w), atol=1e-5)
        trace = last.learnt.optimizer["momentum"].trace
        ours = [trace[n][k] for n in ("first", "second", "head") for k in ("kernel", "bias")]
        np.testing.assert_allclose(flat(ours), flat(velocity), atol=1e-5)


def test_a_learner_replaces_units_and_goes_on_from_its_file():
    method = Method([CrossEntropy(), UnitReplacement(0.2, maturity=0)], replay=False)
    learner = jaxcl.Learner(X, CLASSES, "mine", config(method))
    learner.observe(X, Y)
    learner.save("learner.safetensors")
    loaded = jaxcl.Learner.load("learner.safetensors")
    for each in learner, loaded:
        each.observe(X, Y)
    np.testing.assert_array_equal(loaded.logits(X), learner.logits(X))


@pytest.mark.slow
def test_in_a_resnet_cbp_restarts_only_channels_within_blocks():
    x = np.random.default_rng(0).integers(256, size=(8, 8, 8, 3), dtype=np.uint8)

    @jax.jit
    def stepped(rate):
        method = Method((CrossEntropy(), UnitReplacement(rate, maturity=0)), replay=False)
        one = Run(0, method, Optimizer(), SMALL_RESNET, 0, 0, online=True)
        state = engine.init(one, SMALL_RESNET.init(jax.random.key(0)), x[0])
        return engine.step(one, state, Batch(x, np.arange(8) % 4, VALID), True)[0]

    expected, state = (jax.tree.map(np.array, stepped(rate)) for rate in (0.0, 0.25))
    momentum = expected.optimizer["momentum"].trace
    assert list(state.parts["unit_replacement"]) == ["blocks-0-first-conv", "blocks-1-first-conv"]
    for number, count in (0, 1), (1, 2):
        name = f"blocks-{number}-first-conv"
        new = state.parts["unit_replacement"][name].age == 0
        utility = expected.parts["unit_replacement"][name].utility
        assert new.sum() == count and utility[new].max() < utility[~new].min()
        block = expected.student.params["blocks"][number]
        for each in block, momentum["blocks"][number]:
            each["second"]["conv"]["kernel"][:, :, new] = 0
            for leaf in jax.tree.leaves(each["first"]):
                leaf[..., new] = 0
        drawn = state.student.params["blocks"][number]["first"]["conv"]["kernel"][..., new]
        assert 0.7 < drawn.std() * np.sqrt(3 * 9 * 4) < 1.3  # The first weights' deviation.
        block["first"]["conv"]["kernel"][..., new] = drawn
        block["first"]["norm"]["scale"][new] = 1
        statistics = expected.student.statistics["blocks"][number]["first"]["norm"]
        statistics["mean"][new] = 0
        statistics["variance"][new] = 1
    assert_same((state.student, state.optimizer), (expected.student, expected.optimizer))


class Noisy(linen.Module):
    classes: int

    @linen.compact
    def __call__(self, x, train):
        x = linen.Dense(8, name="low")(x.reshape(len(x), -1))
        x = linen.BatchNorm(use_running_average=not train)(linen.Dense(8, name="high")(x))
        x = linen.Dropout(0.3, deterministic=not train)(linen.relu(x))
        return linen.Dense(self.classes, name="head")(x), x


class Flattening(linen.Module):
    """It has the names of jaxcl's MLP, but each channel is many inputs of the next layer."""

    classes: int

    @linen.compact
    def __call__(self, x):
        x = linen.Conv(2, (3, 3), name="first")(x).reshape(len(x), -1)
        return linen.Dense(self.classes, name="head")(linen.Dense(4, name="second")(x))


NOISY = {"model.network": Noisy, "model.width": None}
LAYERS = "recipes.cbp.unit_replacement.layers"


@pytest.mark.parametrize(
    "changes",
    [
        NOISY,
        NOISY | {LAYERS: "high,head"},
        {"model.name": "linear", "model.width": None},
        {LAYERS: "first,last"},
        {LAYERS: "head,first"},
        {LAYERS: "first"},
        {"model.network": Flattening, "model.width": None},
    ],
    ids=str,
)
def test_cbp_refuses_a_network_whose_units_it_cannot_follow(changes):
    with pytest.raises(jaxcl.InputError, match=r"cbp needs .*layers.* The trained ones are .*head"):
        run(tiny({"methods": "cbp"} | changes))
    assert not Path("work").exists()


class Comparing(Part):
    """Keeps `loss_at` and its gradient beside the step's, and halves the pass's own weights."""

    def init(self, setup):
        return 0.0, setup.student.params, setup.student.params

    def after_step(self, update, own):
        forward = update.forward
        own = *jax.value_and_grad(forward.loss_at)(forward.params), update.gradient
        halved = optax.tree.scale(0.5, forward.params)
        return WithStudent(own, forward.context.student.replace(params=halved))


class Halving(Part):
    def after_step(self, update, own):
        return WithStudent(own, update.student.replace(params=optax.tree.scale(0.5, update.after)))


def test_loss_at_the_steps_own_parameters_is_the_steps_loss():
    """With a frozen layer, dropout, statistics, a teacher, a second view and skipped padding."""
    network = Network(Noisy, (5,), CLASSES, freezing=Freezing(("low",)))
    parts = *methods.er_ed().parts, methods.Contrast(1.0, one_pass=True), Comparing(), Halving()
    low = {"kernel": np.eye(5, 8, dtype=np.float32), "bias": np.zeros(8, np.float32)}
    method = Method(parts, teacher=methods.Snapshot())
    one = Run(0, method, Optimizer(), network, 8, 4, online=True, frozen=FrozenParams({"low": low}))
    state = jax.jit(lambda: engine.init(one, network.init(jax.random.key(0)), X[0]))()
    step = jax.jit(functools.partial(engine.step, skip_padding=True))
    for rows in BATCHES[:2]:  # The first has nothing to replay.
        before = state.student
        state, info = step(one, state, Batch(X[rows], Y[rows], VALID), True)
        loss, ours, theirs = state.parts["comparing"]
        assert loss == pytest.approx(float(info.loss), rel=1e-6)
        chex.assert_trees_all_close(ours, theirs, atol=1e-6)
        assert_same(state.student.params, jax.tree.map(lambda a: np.asarray(a) / 4, before.params))
        assert not np.allclose(*(jax.tree.leaves(w.statistics)[0] for w in (state.student, before)))
        assert_same(state.snapshot, state.student)


PARAMS = {"conv": {"kernel": np.ones((1, 2, 5, 3), np.float32)}, "bias": np.ones(3, np.float32)}
MASKS = {"conv": {"kernel": np.arange(30).reshape(1, 2, 5, 3) % 4 == 0}, "bias": True}


def state_after(settings, gradient):
    rule = optimizer.build(settings)
    return jax.jit(lambda: rule.update(gradient, rule.init(PARAMS), PARAMS)[1])()


@pytest.mark.parametrize(
    "transform",
    [
        None,
        "adam",
        "muon",
        optax.adagrad,  # Its state does not start at zero.
        lambda rate: optax.inject_hyperparams(optax.lion)(rate),
        lambda rate: optax.MultiSteps(optax.adam(rate), 2).gradient_transformation(),
    ],
)
def test_entries_that_are_reset_are_as_if_they_had_never_had_a_gradient(transform):
    settings = Optimizer(transform=transform)
    state = state_after(settings, PARAMS)
    expected = state_after(
        settings, jax.tree.map(lambda a, m: a * (1 - np.float32(m)), PARAMS, MASKS)
    )
    assert_same(jax.jit(optimizer.reset_entries)(settings, state, PARAMS, MASKS), expected)
    with pytest.raises(AssertionError):
        assert_same(state, expected)


def test_state_that_entries_share_stays_and_a_flat_state_is_refused():
    factored = Optimizer(transform=functools.partial(optax.adafactor, min_dim_size_to_factor=2))
    state = state_after(factored, PARAMS)
    expected = jax.tree.map(np.array, state)
    expected["transform"][0].v["bias"][:] = 0
    assert_same(optimizer.reset_entries(factored, state, PARAMS, MASKS), expected)

    flattened = Optimizer(transform=lambda rate: optax.flatten(optax.adam(rate)))
    with pytest.raises(jaxcl.InputError, match=r"Leave optax\.flatten out"):
        optimizer.reset_entries(flattened, state_after(flattened, PARAMS), PARAMS, MASKS)


def after_step(returned, **members):
    return {"after_step": lambda self, update, own: WithStudent(own, *returned(update)), **members}


def with_reset(mask_of):
    return after_step(lambda update: (update.student, jax.tree.map(mask_of, update.after)))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (after_step(lambda u: [u.after]), r"after_step must return Weights .*student\.replace"),
        (after_step(lambda u: [jax.tree.map(jnp.ravel, u.student)]), "same shapes and types"),
        (after_step(lambda u: [jax.tree.map(jnp.float16, u.student)]), "same shapes and types"),
        (after_step(lambda u: (u.student, {"head": True})), "a reset like the params"),
        (with_reset(lambda a: a), "a boolean mask"),
        (with_reset(lambda a: jnp.ones(a.shape[-1], bool)), "mask of each one's shape"),
        (after_step(lambda u: [u.student], needs=Needs(state_per_model=True)), "a second part"),
        ({"end_task": lambda s, c, r, o: WithStudent(o, c.student, True)}, "only after_step may"),
        ({"loss": lambda s, f, o: Terms(f.loss_at(f.params))}, "would call that loss again"),
        ({"log": lambda s, f, o: {"a": f.loss_at(f.context.student)}}, "like forward.params"),
        ({"one_pass_view": lambda s, c, x, o: x[:1]}, "None or inputs of shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_misuse_is_refused_before_anything_is_written(members, message):
    method = Method([CrossEntropy(), type("Odd", (Part,), members)()], replay=False)
    with pytest.raises(jaxcl.InputError, match=message):
        run(tiny({"recipes.mine": method, "methods": "mine"}))
    assert not Path("work").exists()
