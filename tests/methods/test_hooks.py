"""What each hook is given and may do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

import jaxcl
from jaxcl import methods
from jaxcl.methods import (
    Admission,
    Batches,
    CrossEntropy,
    Discriminant,
    Head,
    Method,
    Needs,
    Part,
    Terms,
    WithStudent,
    layer_matrices,
    with_layer_matrices,
)
from jaxcl.methods.method import parts_with
from jaxcl.models.layer_matrices import tapped
from jaxcl.models.network import Network
from jaxcl.prepare.sweep import Sweep
from jaxcl.storage.description import conflict
from tests.support import SMALL_RESNET, assert_same, finish, run, start, tiny


def config(*parts, **changes):
    return tiny({"recipes.mine": Method(parts), "methods": "mine", "seeds": "0"} | changes)


def decay(forward, weight):
    return Terms(stability=weight * forward.mean((forward.logits**2).mean(-1)))


@pytest.mark.parametrize(
    ("recipe", "hook"), [("ar1", "admit"), ("ar1", "task_batches"), ("mir", "choose")]
)
def test_two_parts_cannot_decide_one_thing(recipe, hook):
    method = getattr(methods, recipe)()
    (first,) = parts_with(method, hook)
    second = type("Second", (type(first),), {"name": "second"})()
    with pytest.raises(
        jaxcl.InputError, match=f"{type(first).__name__} and Second each have {hook}"
    ):
        config(*method.parts, second)


def with_hook(name, function, **members):
    return type("Odd", (Part,), {name: function, **members})()


ONE = np.ones((1, 16), int)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (with_hook("transform_batch", lambda s, c, b, o: b.replace(x=b.x[:3])), "same shapes"),
        (with_hook("transform_batch", lambda s, c, b, o: b.x), "must return batch.replace"),
        (with_hook("transform_gradient", lambda s, g, f, o: g), "same shapes, and own"),
        (with_hook("eval_weights", lambda s, c, w, o: w.params), "must return Weights"),
        (with_hook("start_task", lambda s, c, n, o: WithStudent(o, 1.0)), "must return Weights"),
        (with_hook("admit", lambda s, c, rows, o: rows.y), r"Admission\(rank=\)"),
        (with_hook("admit", lambda s, c, r, o: Admission(r.y, r.y)), r"Admission\(rank=\)"),
        (with_hook("task_batches", lambda s, t, r: Batches(ONE, ONE, ONE)), "slots in use"),
        (with_hook("task_batches", lambda s, t, r: Batches(999 * ONE, ONE)), "rows of the data"),
        (with_hook("task_rows", lambda s, t, rows: rows > 3), "the numbers of one or more rows"),
        (type("Twin", (Discriminant,), {"name": "twin"})(), "Only one part of a method can fit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_hook_returns_is_checked(part, message):
    with pytest.raises(jaxcl.InputError, match=message):
        run(config(CrossEntropy(), Discriminant(), part))


class Watching(Part):
    needs = Needs(task_ids=True)

    def transform_batch(self, context, batch, own):
        return batch.replace(x=batch.x + jax.random.uniform(context.key))

    def log(self, forward, own):
        context, x = forward.context, forward.x
        halved = jax.tree.map(lambda a: a / 2, forward.params)
        twice, stored = (
            forward.apply(jnp.concatenate([x, x])),
            context.stored(jnp.arange(20), context.used),
        )
        return {
            "same": forward.mean(abs(twice.logits[: len(x)] - forward.logits).max(1)),
            "other": forward.mean(abs(forward.apply(x, halved).logits - forward.logits).max(1)),
            "noise": x.min() - jax.random.uniform(forward.key),
            "step": forward.step,
            "task": context.task,
            "left": context.task_steps - context.task_step,
            "mistaken": (stored.valid & (stored.task != stored.y // 2)).sum(),
            "stored": context.stored_counts.sum(),
        }


class Normed(linen.Module):
    classes: int

    @linen.compact
    def __call__(self, x, train):
        x = linen.Conv(3, (3, 2), strides=2, use_bias=False, name="conv")(x)
        x = linen.BatchNorm(use_running_average=not train)(x).reshape(len(x), -1)
        return linen.Dense(self.classes)(x), x


@pytest.mark.slow
def test_a_part_sees_the_step_and_runs_the_network_again():
    trace = run(
        config(CrossEntropy(), Watching(), **{"model.network": Normed, "model.width": None})
    ).trace()
    seen = {name.removeprefix("watching."): values for name, values in trace.scalars.items()}
    assert seen["same"].max() < 1e-4 < seen["other"].min()  # Padding stayed out of the statistics.
    assert not seen["noise"].any() and not seen["mistaken"].any()
    assert seen["step"].tolist() == list(range(18))
    assert seen["task"].tolist() == [0] * 6 + [1] * 6 + [2] * 6
    assert seen["left"].tolist() == [6, 5, 4, 3, 2, 1] * 3
    assert seen["stored"].tolist() == [0] * 6 + [20] * 12


@pytest.mark.slow
@pytest.mark.parametrize("network", [SMALL_RESNET, Network(Normed, (8, 8, 3), 4, dtype="bfloat16")])
def test_a_layers_inputs_times_its_matrix_are_its_outputs(network):
    weights = jax.jit(network.init)(jax.random.key(0))
    x = np.random.default_rng(0).normal(size=(2, 8, 8, 3)).astype(np.float32)

    def logits(params):
        return network.predict(weights.replace(params=params), x)

    inputs = jax.jit(lambda params: tapped(logits, params)[0])(weights.params)
    matrices = layer_matrices(weights.params)
    assert inputs.keys() == matrices.keys()
    assert_same(with_layer_matrices(weights.params, matrices), weights.params)
    resnet = network is SMALL_RESNET
    first, last = ("stem-conv", "head") if resnet else ("conv", "Dense_0")
    output = jax.jit(network.infer)(weights, x)
    np.testing.assert_allclose(
        inputs[last][:, 0] @ matrices[last], output.logits, atol=1e-5 if resnet else 0.05
    )
    # The patch at the second row and column of the output, in the order of the kernel's entries.
    patch = (x[:, 0:3, 0:3] - 128) / 64 if resnet else x[:, 2:5, 2:4]
    np.testing.assert_allclose(
        inputs[first][:, 9 if resnet else 5], patch.reshape(2, -1), rtol=0.01
    )


class Distance(Head):
    def logits(self, features):
        return self.bias - ((features[:, :, None] - self.kernel) ** 2).sum(1)


class Prototypes(Part):
    def eval_weights(self, context, weights, own):
        head = weights.params["head"]
        return weights.with_head(Distance(head["kernel"], head["bias"]))


def test_a_head_of_ones_own_is_evaluated_and_exported():
    x, y = np.random.default_rng(0).normal(size=(20, 3)), np.arange(20) % 2
    learner = jaxcl.Learner(x, 2, "mine", config(CrossEntropy(), Prototypes()))
    learner.observe(x, y)
    learner.export("model")
    assert learner.logits(x).max() < 0
    np.testing.assert_allclose(jaxcl.load_model("model").logits(x), learner.logits(x), rtol=1e-5)


def test_an_edit_to_a_head_is_noticed(monkeypatch):
    before = Sweep(config(CrossEntropy(), Prototypes())).description
    monkeypatch.setattr(Distance, "logits", lambda self, features: features @ self.kernel)
    assert conflict(before, Sweep(config(CrossEntropy(), Prototypes())).description, ())


class Sums(Part):
    needs = Needs(state_per_model=True)

    def init(self, setup):
        return 0.0

    def end_task(self, context, rows, own):
        return context.student.params["head"]["bias"].sum()


def test_each_model_has_its_own_state_at_a_boundary():
    state = finish(start(config(CrossEntropy(), Sums(), **{"evaluation.ema": True}))).states()
    for key, weights in ("sums", state.student), ("sums.ema", state.ema):
        np.testing.assert_allclose(state.parts[key], weights.params["head"]["bias"].sum(), 1e-5)


@pytest.mark.slow
def test_layers_inputs_times_the_gradients_at_their_outputs_are_their_own_gradients():
    network, random = SMALL_RESNET, np.random.default_rng(0)
    x, cotangent = random.integers(256, size=(3, 8, 8, 3)), random.normal(size=(3, 4))

    @jax.jit
    def both(key):
        weights = network.init(key)

        def logits(params):
            return network.train(weights.replace(params=params), x, np.arange(3) < 2)[0].logits

        inputs, gradients_for = tapped(logits, weights.params)
        deltas = gradients_for(jnp.asarray(cotangent))
        gradient = jax.grad(lambda params: (logits(params) * cotangent).sum())(weights.params)
        products = {name: jnp.einsum("npi,npo->io", a, deltas[name]) for name, a in inputs.items()}
        return products, layer_matrices(gradient)

    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), *both(jax.random.key(0)))
