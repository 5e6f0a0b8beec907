"""Four published methods in `docs/examples`, each against NumPy on a small MLP."""

import ast
import itertools
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxcl
from jaxcl.config import Augmentation, Config, Memory, Model, Optimizer
from jaxcl.methods import Method
from tests import reference
from tests.support import DOCS, run, tiny

EXAMPLES = sorted((DOCS / "examples").glob("*.py"))
PARTS = sorted(Path(jaxcl.methods.parts.__file__).parent.glob("[a-z]*.py"))
RATE, CLASSES = 0.1, 6
random = np.random.default_rng(0)
Y = np.arange(48) // 8
X = random.normal(size=(48, 5)) + random.normal(size=(CLASSES, 5))[Y]
X = ((X - X.mean(0)) / X.std(0)).astype(np.float32)  # So that normalising changes nothing.
TASKS = [random.permutation(rows) for rows in np.split(np.arange(48), 3)]


def method(name):
    return runpy.run_path(str(DOCS / "examples" / f"{name}.py"))["METHOD"]


def algorithm(recipe, memory=48, **options):
    config = Config(
        model=Model(width=7),
        memory=Memory(size=memory, batch_size=memory),
        optimizer=Optimizer(learning_rate=RATE, momentum=0),
        recipes={"mine": recipe},
    )
    return jaxcl.Algorithm(X, CLASSES, "mine", config, **options)


def weights(state):
    params = state.learnt.student.params
    layers = ("first", "second", "head")
    return [np.float64(params[name][leaf]) for name in layers for leaf in ("kernel", "bias")]


def gradient(w, rows, seen):
    p = reference.softmax(reference.forward(w, X[rows])[2], seen)
    return reference.backward(w, X[rows], (p - np.eye(CLASSES)[Y[rows]]) / len(rows))


def flat(arrays):
    return np.concatenate([a.ravel() for a in arrays])


@pytest.mark.parametrize("file", [*EXAMPLES, *PARTS], ids=lambda file: file.stem)
def test_a_part_uses_only_public_names(file):
    public = {name: getattr(jaxcl, name).__all__ for name in ("config", "methods", "models")}
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            assert not any(alias.name.startswith("jaxcl") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("jaxcl")):
            names = public.get(node.module.removeprefix("jaxcl."), [])
            assert {a.name for a in node.names} <= set(
                jaxcl.__all__ if node.module == "jaxcl" else names
            )
        elif isinstance(node, ast.Attribute):
            assert node.attr not in ("network", "memory")
            assert node.attr == "_replace" or not node.attr.startswith("_")


def test_the_examples_are_short():
    assert len(EXAMPLES) == 4
    assert max(len(file.read_text("utf-8").splitlines()) for file in EXAMPLES) < 50


def test_scr():
    contrast, head = method("scr").parts
    reversing = Augmentation(transform=lambda key, x: x[:, ::-1])
    scr = algorithm(Method([contrast.replace(views=reversing, temperature=0.5), head]), memory=20)
    step, old, new = jax.jit(scr.step), TASKS[0], TASKS[1]
    before, info = step(scr.init(0), X[old], Y[old])
    assert info.loss == 0
    after, info = step(before, X[new], Y[new], np.arange(16) < 9)
    rows, projection = np.append(new[:9], old), before.learnt.student.params["_parts"]["contrast"]

    def loss(w):
        features = reference.forward(w, np.vstack([X[rows], X[rows, ::-1]]))[1]
        u = reference.unit(np.maximum(features @ projection["hidden"], 0) @ projection["out"])
        y, total = np.tile(Y[rows], 2), []
        for i, scores in enumerate(u @ u.T / 0.5):
            others = np.arange(len(y)) != i
            total.append(np.log(np.exp(scores[others]).sum()) - scores[others & (y == y[i])].mean())
        return np.mean(total)

    projection, w = jax.tree.map(np.float64, projection), weights(before)
    assert info.loss == pytest.approx(loss(w), rel=1e-5)
    # The gradient passes through both views: it is the loss's slope in a random direction.
    direction = [random.normal(size=a.shape) for a in w]
    ahead, behind = (
        loss([a + h * d for a, d in zip(w, direction, strict=True)]) for h in (1e-7, -1e-7)
    )
    slope = (flat(w) - flat(weights(after))) @ flat(direction) / RATE
    assert slope == pytest.approx((ahead - behind) / 2e-7, rel=1e-3)


def test_herding():
    herding = algorithm(method("herding"), memory=12, boundaries=True)
    state, end_task, ranked = herding.init(0), jax.jit(herding.end_task), {}
    features = reference.unit(reference.forward(weights(state), X)[1])
    for task, rows in enumerate(TASKS):
        state = end_task(state, X[rows], Y[rows])
        for label in np.unique(Y[rows]):
            left, chosen = list(np.flatnonzero(label == Y)), []
            mean = features[left].mean(0)
            while left:
                errors = [np.linalg.norm(features[[*chosen, row]].mean(0) - mean) for row in left]
                chosen.append(left.pop(np.argmin(errors)))
            ranked[label] = chosen
        expected = [row for order in ranked.values() for row in order[: 6 // (task + 1)]]
        assert sorted(state.learnt.memory.rows["x"].tolist()) == sorted(X[expected].tolist())


def test_gem():
    gem = algorithm(method("gem"), boundaries=True)
    state, step, end_task = gem.init(0), jax.jit(gem.step), jax.jit(gem.end_task)
    w, projected = weights(state), 0
    for task, rows in enumerate(TASKS):
        seen = list(range(2 * task + 2))
        for _ in range(8):
            state, _ = step(state, X[rows], Y[rows])
            g = flat(gradient(w, rows, seen))
            old = np.array([flat(gradient(w, each, seen)) for each in TASKS[:task]]).reshape(
                task, len(g)
            )
            if (old @ g < 0).any():
                g, projected = (
                    g + exact_dual(old @ old.T + 1e-3 * np.eye(task), old @ g) @ old,
                    projected + 1,
                )
            pieces = np.split(flat(w) - RATE * g, np.cumsum([a.size for a in w])[:-1])
            w = [piece.reshape(a.shape) for piece, a in zip(pieces, w, strict=True)]
            np.testing.assert_allclose(flat(weights(state)), flat(w), atol=2e-5)
        state = end_task(state, X[rows], Y[rows])
    assert projected > 8


def exact_dual(gram, slopes, margin=0.5):
    """By trying each set of bounds that may be active."""
    candidates = []
    for free in map(np.array, itertools.product([False, True], repeat=len(slopes))):
        v = np.where(free, 0, margin)
        v[free] = np.linalg.solve(gram[free][:, free], -(slopes + gram @ v)[free])
        candidates += [v] if (v >= margin).all() else []
    return min(candidates, key=lambda v: v @ gram @ v / 2 + slopes @ v)


def test_lpr():
    loss, proximal = method("lpr").parts
    lpr = algorithm(Method([loss, proximal.replace(every=2)]))
    state, step, stored = lpr.init(0), jax.jit(lpr.step), np.zeros(0, int)
    w = weights(state)
    for number, rows in enumerate(np.split(np.concatenate(TASKS), 6)):
        state, _ = step(state, X[rows], Y[rows])
        if number % 2 == 0:
            layers = X[stored], *reference.forward(w, X[stored])[:2]
            inputs = [np.column_stack([z, np.ones(len(z))]) for z in layers]
            damping = [np.eye(z.shape[1]) + 4 * z.T @ z / max(len(z), 1) for z in inputs]
        stored = np.append(stored, rows)
        g = gradient(w, stored, np.unique(Y[stored]))
        for i, matrix in enumerate(damping):
            change = RATE * np.linalg.solve(matrix, np.vstack(g[2 * i : 2 * i + 2]))
            w[2 * i], w[2 * i + 1] = w[2 * i] - change[:-1], w[2 * i + 1] - change[-1]
        np.testing.assert_allclose(flat(weights(state)), flat(w), atol=1e-6)


@pytest.mark.parametrize("name", [file.stem for file in EXAMPLES])
@pytest.mark.slow
def test_an_example_learns_in_a_stream_and_resumes(name):
    config = tiny(
        {"recipes.mine": method(name), "methods": "mine", "seeds": "0", "stream.epochs": 6}
    )
    whole = run(config)
    assert whole.rows[0]["acc"] > 2 / 6  # More than the last task alone would give.
    run(config, "stopped", stop_after=25)
    np.testing.assert_array_equal(run(config, "stopped").trace().loss, whole.trace().loss)
