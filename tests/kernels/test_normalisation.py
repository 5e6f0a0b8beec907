"""Normalisation in training by the C++ kernels, against JAX's operations and their derivatives."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jaxcl
from jaxcl.config import Config, Model
from jaxcl.kernels import normalisation
from jaxcl.kernels.normalisation import Operands, first_order
from jaxcl.methods import Method, Part, Terms, cross_entropy, static
from tests.kernels.support import (
    assert_close,
    kernels_in,
    needs_kernels,
    normal,
    widths,
    with_lanes,
)
from tests.support import SMALL_RESNET, small_resnet

pytestmark = needs_kernels


def with_gradients(valid, relu, context):
    def layer(x, scale, bias, shortcut):
        with context():
            mean, variance = normalisation.moments(x, valid)
            operands = Operands(x, mean, variance, scale, bias, shortcut)
            return normalisation.normalise(operands, valid, 1e-5, relu), (mean, variance)

    def function(of_y, *operands):
        y, pull_back, moments = jax.vjp(layer, *operands, has_aux=True)
        return y, moments, pull_back(of_y)

    return function


def check(shape, padding, relu, shortcut, mapped):
    runs, valid = (2,) * mapped, jnp.arange(shape[0] + padding) >= padding
    images, channels = (*runs, len(valid), *shape[1:]), (*runs, shape[-1])
    operands = normal(0, images, images, channels, channels, images)
    operands[-1] = operands[-1] if shortcut else None
    over_runs = jax.vmap if mapped else lambda function: function
    plain = jax.jit(over_runs(with_gradients(valid, relu, contextlib.nullcontext)))(*operands)
    for lanes in widths():
        with with_lanes(lanes):
            ours = jax.jit(over_runs(with_gradients(valid, relu, first_order))).lower(*operands)
        assert len(kernels_in(ours)) == 3 * (shape[-1] >= 4)
        assert_close(ours.compile()(*operands), plain)


shapes = st.tuples(st.integers(3, 6), st.integers(1, 13), st.integers(1, 13), st.integers(1, 50))
cases = shapes, st.integers(0, 3), st.booleans(), st.booleans(), st.booleans()


@settings(max_examples=2)  # The slow test below draws many more.
@given(*cases)
@example((5, 9, 7, 20), 2, True, True, False)
@example((5, 9, 7, 20), 2, True, False, True)
def test_values_moments_and_gradients_equal_the_plain_ones(shape, padding, relu, shortcut, mapped):
    check(shape, padding, relu, shortcut, mapped)


@pytest.mark.slow
@settings(max_examples=20)
@given(*cases)
def test_many_more_layers(shape, padding, relu, shortcut, mapped):
    check(shape, padding, relu, shortcut, mapped)


@pytest.mark.parametrize(("relu", "shortcut"), [(True, True), (True, False), (False, False)])
def test_what_an_accelerator_runs_is_the_same(monkeypatch, relu, shortcut):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    images, valid = (3, 2, 5, 53), jnp.array([True, False, True])  # No other test's shapes.
    operands = normal(0, images, images, (53,), (53,), images)
    operands[-1] = operands[-1] if shortcut else None
    ours = jax.jit(with_gradients(valid, relu, first_order)).lower(*operands)
    assert not kernels_in(ours)
    plain = jax.jit(with_gradients(valid, relu, contextlib.nullcontext))(*operands)
    assert_close(ours.compile()(*operands), plain)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_moments_keep_their_digits_beside_a_large_mean_and_ignore_padding(monkeypatch, platform):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    (x,) = normal(0, (6, 40, 40, 20))
    x, valid = 1000 + x, np.arange(6) % 3 < 2
    x[~valid] = np.inf
    with first_order():
        mean, variance = normalisation.moments(x, valid)
        assert not np.any(normalisation.moments(x, valid & False))
    np.testing.assert_allclose(mean, x[valid].mean((0, 1, 2), np.float64), 1e-6)
    np.testing.assert_allclose(variance, x[valid].var((0, 1, 2), np.float64), 1e-4)


def test_a_method_can_still_take_forward_mode_derivatives_of_a_training_pass():
    weights, x = SMALL_RESNET.weight_shapes, jnp.zeros((2, 8, 8, 3))

    train = jax.jit(lambda w: SMALL_RESNET.train(w, x, jnp.ones(2, int))[0].logits)
    with first_order():
        assert kernels_in(train.lower(weights))
    assert jax.eval_shape(lambda w: jax.jvp(train, (w,), (w,))[1], weights).shape == (2, 4)


class Mirrored(Part):
    fused: bool = static(default=False)

    def loss(self, forward, own):
        logits = forward.apply(forward.x[:, :, ::-1], first_order=self.fused).logits
        return Terms(forward.mean(cross_entropy(logits, forward.y, forward.seen)))


@pytest.mark.slow
def test_a_second_pass_that_asks_for_the_kernels_has_the_same_gradient():
    (x,), y = normal(0, (6, 8, 8, 3)), np.arange(6) % 3

    def update(fused):
        recipes = {"mine": Method(parts=(Mirrored(fused),))}
        config = Config(model=Model(network=small_resnet), recipes=recipes)
        algorithm = jaxcl.Algorithm(x, 3, "mine", config)
        arguments = algorithm.init(0), x, y, np.arange(6) < 5
        lowered = jax.jit(algorithm.step).lower(*arguments)
        after, _ = lowered.compile()(*arguments)
        params = (state.learnt.student.params for state in (after, arguments[0]))
        return jax.tree.map(np.subtract, *params), kernels_in(lowered)

    (plain, without), (fused, with_them) = update(False), update(True)
    assert any("normalise_backward" in name for name in set(with_them) - set(without))
    assert_close(fused, plain, 1e-3)
