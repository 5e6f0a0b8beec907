"""The pure `init` and `step`, under the user's own `scan` and `vmap`."""

import jax
import numpy as np
import pytest

import jaxcl
from tests.support import tiny

random = np.random.default_rng(0)
Y = np.arange(64) // 16
X = (random.normal(size=(64, 5)) + Y[:, None]).astype(np.float32)
SCALE = {"model.mean": 1, "model.std": 2}  # Or a Learner would bound its inputs.
CONFIG = tiny(SCALE | {"stream.epochs": 1, "methods": "stable", "recipes.stable.repeats": 2})


@pytest.mark.slow
def test_a_scan_over_seeds_is_a_learner_for_each():
    algorithm = jaxcl.Algorithm(X, 4, "stable", CONFIG)

    def train(seed):
        batches = X.reshape(4, 16, 5), Y.reshape(4, 16)
        state, info = jax.lax.scan(
            lambda s, b: algorithm.step(s, *b), algorithm.init(seed), batches
        )
        return info.loss, algorithm.logits(state, X)

    losses, logits = jax.jit(jax.vmap(train))(np.array([3, 4]))
    learner = jaxcl.Learner(X, 4, "stable", CONFIG, seed=4)
    np.testing.assert_allclose(losses[1], learner.observe(X, Y).loss[1::2], rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(logits[1], learner.logits(X), atol=1e-3)
    assert not np.allclose(*losses)


@pytest.mark.slow
def test_with_boundaries_it_is_a_learner_that_observes_tasks():
    config = tiny(
        SCALE | {"stream.epochs": 2, "memory.batch_size": 20, "optimizer.schedule": "cosine"}
    )
    algorithm = jaxcl.Algorithm(X, 4, "er_class_weight", config, boundaries=True)
    learner = jaxcl.Learner(X, 4, "er_class_weight", config)
    state, step = algorithm.init(0), jax.jit(algorithm.step)
    for rows in np.arange(8, 24), np.arange(30, 46):
        state, losses = algorithm.start_task(state, Y[rows]), []
        for number in range(2):
            state, info = step(state, X[rows], Y[rows], position=(number, 2))
            losses.append(info.loss)
        state = jax.jit(algorithm.end_task)(state, X[rows], Y[rows])
        np.testing.assert_allclose(losses, learner.observe_task(X[rows], Y[rows]).loss, rtol=1e-4)
    with pytest.raises(jaxcl.InputError, match="needs position"):
        algorithm.step(state, X, Y)


def test_what_cannot_work_is_refused():
    for method, message in ("ar1", "plans its tasks on the host"), ("ewc", "boundaries=True"):
        with pytest.raises(jaxcl.InputError, match=message):
            jaxcl.Algorithm(X, 4, method)
    algorithm = jaxcl.Algorithm(X, 4, "er")
    state = jax.eval_shape(algorithm.init, 0)
    for x, y, message in (X[:, :4], Y, r"must be float32\(rows, 5\)"), (X, Y / 2, "whole number"):
        with pytest.raises(jaxcl.InputError, match=message):
            algorithm.step(state, x, y)
    with pytest.raises(jaxcl.InputError, match="boundaries=True"):
        algorithm.end_task(state, X, Y)
