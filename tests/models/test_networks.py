import jax
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from jaxcl.models.network import ARCHITECTURES, Network
from tests.support import SMALL_RESNET


@pytest.mark.parametrize(
    ("name", "shape", "classes", "parameters"),
    [
        ("mlp", (28, 28, 1), 10, 478_410),
        ("slim_resnet18", (32, 32, 3), 10, 1_094_750),
        ("slim_resnet18", (84, 84, 3), 100, 1_157_240),
        ("resnet32", (32, 32, 3), 100, 472_756),
    ],
)
def test_parameter_counts(name, shape, classes, parameters):
    assert Network(ARCHITECTURES[name], shape, classes).parameters == parameters


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("shape", [(8, 8, 1), (28, 28, 1), (32, 32, 3), (84, 84, 3)])
def test_every_network_fits_every_data_set(name, shape):
    network = Network(ARCHITECTURES[name], shape, 7)
    logits = jax.eval_shape(network.predict, network.weight_shapes, np.zeros((2, *shape)))
    assert logits.shape == (2, 7) and network.spatial == (name not in ("mlp", "linear"))


def test_linear_layers_start_as_in_pytorch():
    layer = Network(ARCHITECTURES["mlp"], (100,), 2).init(jax.random.key(0)).params["first"]
    for values in layer.values():  # U(±1/sqrt(100))
        assert 0.098 < np.abs(values).max() <= 0.1
        assert np.std(values) == pytest.approx(0.1 / np.sqrt(3), rel=0.1)


def numpy_resnet(params, statistics, x, training):
    """The logits, and the statistics that the first layer would be left with."""
    updated = []

    def layer(p, s, x, stride=1):
        size = len(p["conv"]["kernel"])
        padded = np.pad(x, [(0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)])
        windows = sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]
        x = np.einsum("nhwcij,ijco->nhwo", windows, p["conv"]["kernel"])
        mean, variance = s["norm"]["mean"], s["norm"]["variance"]
        if training:
            unbiased = x.var((0, 1, 2), ddof=1)
            updated.append((0.9 * mean + 0.1 * x.mean((0, 1, 2)), 0.9 * variance + 0.1 * unbiased))
            mean, variance = x.mean((0, 1, 2)), x.var((0, 1, 2))
        return (x - mean) / np.sqrt(variance + 1e-5) * p["norm"]["scale"] + p["norm"]["bias"]

    x = np.maximum(layer(params["stem"], statistics["stem"], x), 0)
    for i, stride in enumerate([1, 2]):
        p, s = params["blocks"][i], statistics["blocks"][i]
        shortcut = layer(p["shortcut"], s["shortcut"], x, stride) if stride > 1 else x
        x = np.maximum(layer(p["first"], s["first"], x, stride), 0)
        x = np.maximum(layer(p["second"], s["second"], x) + shortcut, 0)
    pooled = [x[:, i : i + 4, j : j + 4].mean((1, 2)) for i in (0, 4) for j in (0, 4)]
    return np.hstack(pooled) @ params["head"]["kernel"] + params["head"]["bias"], updated[:1]


def test_a_resnet_matches_numpy_and_ignores_padding():
    # 22 px becomes 11, of which the pool drops 3, as at the end of the 84 px network.
    network = Network(SMALL_RESNET.architecture, (22, 22, 3), 4, mean=(9, 99, 199), std=(5, 6, 7))
    random = np.random.default_rng(0)
    shapes = network.weight_shapes
    weights = jax.tree.map(lambda a: random.normal(size=a.shape).astype(np.float32), shapes)
    weights = weights.replace(statistics=jax.tree.map(np.exp, weights.statistics))
    x, valid = random.integers(256, size=(5, 22, 22, 3)), np.array([1, 1, 0, 1, 0], bool)
    normalised = (x - network.mean) / network.std

    with jax.default_matmul_precision("highest"):
        output, statistics = jax.jit(network.train)(weights, x, valid)
        predicted = jax.jit(network.predict)(weights, x)
    expected, (stem,) = numpy_resnet(weights.params, weights.statistics, normalised[valid], True)
    np.testing.assert_allclose(output.logits[valid], expected, atol=1e-4)
    norm = statistics["stem"]["norm"]
    np.testing.assert_allclose([norm["mean"], norm["variance"]], stem, rtol=1e-4)
    expected, _ = numpy_resnet(weights.params, weights.statistics, normalised, False)
    np.testing.assert_allclose(predicted, expected, rtol=1e-3)
