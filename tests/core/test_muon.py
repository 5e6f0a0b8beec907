import jax
import numpy as np
import optax
import pytest

from jaxcl.core.optimizer import muon, orthogonalised

random = np.random.default_rng(0)


@pytest.mark.parametrize("shape", [(3, 3, 6, 8), (1, 1, 6, 12)])
@pytest.mark.parametrize("scale", [1e-4, 1e3])
def test_only_the_singular_values_change(shape, scale):
    kernel = scale * random.normal(size=shape) * 0.3 ** np.arange(shape[-1])
    u, s, v = np.linalg.svd(kernel.reshape(-1, shape[-1]), full_matrices=False)
    s /= np.linalg.norm(s)
    for _ in range(4):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    result = jax.jit(orthogonalised)(kernel.astype(np.float32))
    np.testing.assert_allclose(result, (u * s @ v).reshape(shape), atol=2e-3)


def test_no_gradient_is_no_step():
    assert not orthogonalised(np.zeros((3, 3, 6, 8), np.float32)).any()


def test_it_steps_as_optax_does():
    def tree():
        shapes = {"first": (3, 3, 3, 6), "hidden": (3, 3, 6, 8), "head": (8, 4), "bias": (4,)}
        return {name: random.normal(size=s).astype(np.float32) for name, s in shapes.items()}

    params, ours, adam = tree(), muon(0.005), optax.adam(0.0005)
    # optax corrects the momentum's bias, which counts only in the first steps.
    theirs = optax.contrib.muon(0.005, ns_steps=4, beta=0.9, weight_decay=0.02)
    matrix = params["hidden"].reshape(-1, 8)
    states = ours.init(params), adam.init(params), theirs.init(matrix)

    @jax.jit
    def update(g, states):
        given = (g, params), (g, params), (g["hidden"].reshape(-1, 8), matrix)
        rules = zip((ours, adam, theirs), given, states, strict=True)
        return tuple(zip(*(rule.update(g, s, p) for rule, (g, p), s in rules), strict=True))

    for _ in range(100):
        (step, by_adam, by_muon), states = update(tree(), states)
    expected = by_adam | {"hidden": by_muon.reshape(3, 3, 6, 8)}
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-6), step, expected)
