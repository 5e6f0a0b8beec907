"""Each streaming head against its solution for all the data at once, in float64 NumPy."""

import jax
import numpy as np
import pytest

import jaxcl
from jaxcl import methods
from jaxcl.config import Config, Model
from tests.reference import random_lda, unit
from tests.support import outcome, prepare, run, tiny

HEADS = {
    "ncm": methods.ncm(distance="cosine"),
    "euclidean": methods.ncm(),
    "slda": methods.slda(),
    "ranpac": methods.ranpac(size=300),
    "fecam": methods.fecam(),
    "random_lda": methods.random_lda(size=300),
}
CLASSES = 7  # The last never comes.


def data(rows, size=24):
    """As a network's features are: far from 0, correlated, and of very different scales."""
    random = np.random.default_rng(0)
    y = random.choice(6, rows, p=np.arange(1, 7) / 21)
    mixing = random.normal(size=(size, size)) * np.geomspace(1, 0.01, size)[:, None]
    x = random.normal(size=(rows, size)) @ mixing + random.normal(size=(6, size))[y] / 3
    return (x + 3 * random.normal(size=size)).astype(np.float32), y


def batch_solution(name, x, y, probe, projection=None):
    x, probe, classes = np.float64(x), np.float64(probe), np.unique(y)
    if name == "ranpac":
        h, hp = (np.maximum(unit(a) @ projection, 0) for a in (x, probe))
        targets = h.T @ (y[:, None] == classes)
        return hp @ np.linalg.solve(h.T @ h + 0.3 * np.eye(h.shape[1]), targets)
    if name == "random_lda":
        return random_lda(x, y, probe, projection)
    if name == "fecam":
        return np.stack([mahalanobis(unit(x[y == c]), unit(probe)) for c in classes], 1)
    means = np.stack([x[y == c].mean(0) for c in classes])
    if name == "ncm":
        return unit(probe) @ unit(means).T
    covariance, size = np.eye(x.shape[1]), x.shape[1]
    if name == "slda":
        residuals = x - means[np.searchsorted(classes, y)]
        covariance = (residuals.T @ residuals + size * covariance) / (len(x) + size)
    kernel = np.linalg.solve(covariance, means.T)
    return probe @ kernel - (means.T * kernel).sum(0) / 2


def mahalanobis(rows, probe):
    if len(rows) == 1:
        return -2 * np.square(probe - rows).sum(1)
    s = np.cov(rows.T)
    s += np.diag(s).mean() * np.eye(len(s))
    offsets = probe - rows.mean(0)
    return -(
        offsets * np.linalg.solve(s / np.sqrt(np.outer(np.diag(s), np.diag(s))), offsets.T).T
    ).sum(1)


def assert_streamed_is_batch(name, x, y, orders):
    """Each order has its rows in batches, with -1 for padding."""
    config = Config(model=Model(mean=0, std=1), recipes={"head": HEADS[name]})
    head = jaxcl.Algorithm(x, CLASSES, "head", config)

    @jax.jit
    def streamed(x, y, batches):
        def step(state, rows):
            return head.step(state, x[rows], y[rows], rows >= 0)

        state = jax.lax.scan(step, head.init(0), batches)[0]
        return head.logits(state, x[:500] * 1.01), state.learnt.parts

    for batches in orders:
        ours, parts = streamed(x, y, batches)
        projection = np.float64(getattr(*parts.values(), "projection", 0))
        expected = batch_solution(name, x, y, x[:500] * 1.01, projection)
        assert (ours[:, 6] < -1e19).all()
        ours, expected = (a - a.mean(1, keepdims=True) for a in (np.float64(ours[:, :6]), expected))
        np.testing.assert_allclose(ours, expected, rtol=0, atol=3e-4 * expected.std())


@pytest.mark.parametrize("name", HEADS)
def test_the_order_and_the_batches_sizes_do_not_matter(name):
    (x, y), random = data(200), np.random.default_rng(1)
    one_by_one = np.pad(np.argsort(y)[:, None], [(0, 0), (0, 19)], constant_values=-1)
    uneven = random.permutation(np.append(np.arange(200), np.full(3800, -1))).reshape(200, 20)
    full = np.append(random.permutation(200), np.full(3800, -1)).reshape(200, 20)
    assert_streamed_is_batch(name, x, y, [one_by_one, uneven, full])


def test_fecam_measures_a_class_of_one_example_as_it_does_the_others():
    x, y = data(200)
    rows = np.append(np.flatnonzero(y > 0)[:19], np.argmin(y))
    assert_streamed_is_batch("fecam", x[rows], y[rows], [np.arange(20)[None]])


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.slow
def test_float32_lasts_for_50_000_rows(name):
    x, y = data(50_000)
    orders = np.argsort(y).reshape(-1, 10), np.arange(50_000).reshape(-1, 500)
    assert_streamed_is_batch(name, x, y, orders)


@pytest.mark.parametrize("name", ["slda", "ranpac", "fecam"])
@pytest.mark.slow
def test_a_run_sees_each_example_once_and_is_exported(name):
    config = tiny({"recipes.head": HEADS[name], "methods": "head", "seeds": "0"})
    results, stream = run(config), prepare(config).stream
    assert len(results.trace().loss) == 9

    dataset, rows = stream.dataset, np.concatenate([stream.rows(task) for task in range(3)])
    (mean,), (std,) = dataset.normalisation
    x, test = ((a.reshape(-1, 64) - mean) / std for a in (dataset.train.x[rows], dataset.test.x[:]))
    (state,) = outcome(results)[1].values()
    scores = batch_solution(
        name, x, dataset.train.y[rows], test, state.get("parts-ridge-projection")
    )
    by_class = np.bincount(dataset.test.y, scores.argmax(1) == dataset.test.y) / np.bincount(
        dataset.test.y
    )
    np.testing.assert_allclose(results.trace().test_class_accuracy[-1], by_class)

    learner = jaxcl.Learner.from_run("work", classes=8)
    learner.observe(dataset.test.x[:3].swapaxes(1, 2), ["turned"] * 3)
    learner.export("model")
    logits = jaxcl.load_model("model").logits(dataset.test.x[:])
    np.testing.assert_allclose(logits, learner.logits(dataset.test.x[:]), rtol=1e-4, atol=1e-4)
    assert logits.shape[1] == 7


@pytest.mark.filterwarnings("ignore:.*(no test set|scale)")
def test_a_head_that_is_not_finite_has_diverged():
    x, y = data(600, size=3)
    changes = {"data.source": {"x": x * 1e12, "y": y}, "model.mean": 0, "model.std": 1}
    assert run(tiny(changes | {"methods": "slda", "seeds": "0"})).rows[0]["status"] == "diverged"
