"""SCR, iCaRL, GEM, LPR, OCAR, MKD and the authors' variants, each against NumPy on a small MLP."""

import itertools

import jax
import numpy as np
import pytest
from flax import nnx

import jaxcl
from jaxcl import InputError, methods
from jaxcl.config import Config, Memory, Model, Optimizer
from jaxcl.config.fields import for_method
from jaxcl.methods import Method
from tests import reference
from tests.support import prepare, run, tiny

pytestmark = pytest.mark.usefixtures("unoptimised")

RATE, CLASSES = 0.1, 6
random = np.random.default_rng(0)
Y = np.arange(48) // 8
X = random.normal(size=(48, 5)) + random.normal(size=(CLASSES, 5))[Y]
X = ((X - X.mean(0)) / X.std(0)).astype(np.float32)  # So that normalising changes nothing.
TASKS = [random.permutation(rows) for rows in np.split(np.arange(48), 3)]


def algorithm(recipe, memory=48, **options):
    config = Config(
        model=Model(width=7),
        memory=Memory(size=memory, batch_size=memory),
        optimizer=Optimizer(learning_rate=RATE, momentum=0),
        recipes={"mine": recipe},
    )
    return jaxcl.Algorithm(X, CLASSES, "mine", config, **options)


def weights(state, model="student"):
    params = getattr(state.learnt, model).params
    layers = ("first", "second", "head")
    return [np.float64(params[name][leaf]) for name in layers for leaf in ("kernel", "bias")]


def gradient(w, rows, seen):
    p = reference.softmax(reference.forward(w, X[rows])[2], seen)
    return reference.backward(w, X[rows], (p - np.eye(CLASSES)[Y[rows]]) / len(rows))


def flat(arrays):
    return np.concatenate([a.ravel() for a in arrays])


def assert_is_a_step_down(loss, before, after, info):
    """The update is the loss's gradient, by its slope in a random direction."""
    w = weights(before)
    assert info.loss == pytest.approx(loss(w), rel=1e-5)
    direction = [random.normal(size=a.shape) for a in w]
    ahead, behind = (
        loss([a + h * d for a, d in zip(w, direction, strict=True)]) for h in (1e-7, -1e-7)
    )
    slope = (flat(w) - flat(weights(after))) @ flat(direction) / RATE
    assert slope == pytest.approx((ahead - behind) / 2e-7, rel=2e-3)


def two_steps(recipe, memory=20):
    """On the first task, and then on nine rows of the second, which replay all of the first."""
    learner = algorithm(recipe, memory)
    step, (old, new, _) = jax.jit(learner.step), TASKS
    before, first = step(learner.init(0), X[old], Y[old])
    after, info = step(before, X[new], Y[new], np.arange(16) < 9)
    return learner, first, np.append(new[:9], old), (before, after, info)


def log_softmax(z):
    return z - np.log(np.exp(z).sum(1, keepdims=True))


class Reversed:
    def view(self, forward):
        return forward.x[:, ::-1]

    def augmented(self, key, x):
        return x[:, ::-1]


@pytest.mark.slow
@pytest.mark.parametrize("one_pass", [False, True])
def test_scr(one_pass):
    class Contrast(Reversed, methods.Contrast):
        pass

    _, first, rows, step = two_steps(
        methods.scr().replace(parts=[Contrast(0.5, one_pass=one_pass)])
    )
    p = jax.tree.map(np.float64, step[0].learnt.student.params["_parts"]["contrast"])

    def loss(w):
        features = reference.forward(w, np.vstack([X[rows], X[rows, ::-1]]))[1]
        u = reference.unit(np.maximum(features @ p["w1"] + p["b1"], 0) @ p["w2"] + p["b2"])
        y, total = np.tile(Y[rows], 2), []
        for i, scores in enumerate(u @ u.T / 0.5):
            others = np.arange(len(y)) != i
            total.append(np.log(np.exp(scores[others]).sum()) - scores[others & (y == y[i])].mean())
        return np.mean(total)

    assert first.loss == 0
    assert_is_a_step_down(loss, *step)


@pytest.mark.slow
def test_both_of_scrs_views_move_the_running_statistics():
    class Shifted(methods.Contrast):
        def augmented(self, key, x):
            return x + 4

    class Normed(nnx.Module):
        def __init__(self, classes, rngs):
            self.norm = nnx.BatchNorm(5, momentum=0, rngs=rngs)
            self.head = nnx.Linear(5, classes, rngs=rngs)

        def __call__(self, x):
            features = self.norm(x)
            return self.head(features), features

    (part,) = methods.scr().parts
    recipe = methods.scr().replace(parts=[Shifted(**vars(part))])
    config = Config(model=Model(network=Normed), recipes={"mine": recipe})
    learner = jaxcl.Algorithm(X, CLASSES, "mine", config)
    state, _ = jax.jit(learner.step)(learner.init(0), X[:16], Y[:16], np.arange(16) < 9)
    mean = state.learnt.student.statistics["norm"]["mean"]
    np.testing.assert_allclose(mean, np.vstack([X[:9], X[:9] + 4]).mean(0), atol=1e-4)


def test_the_surveys_scr_has_a_plain_first_view_and_steps_as_far_as_avalanches():
    config = for_method(jaxcl.load_config("cifar100_survey"), "scr")
    (part,) = config.recipes["scr"].parts
    assert config.augmentation == methods.Augmentation() and part.one_pass
    assert config.optimizer.learning_rate == pytest.approx(0.0818 * part.temperature / 0.07)


@pytest.mark.slow
def test_mkd():
    class Distillation(Reversed, methods.MomentumDistillation):
        pass

    mkd, _, rows, step = two_steps(methods.mkd().replace(parts=[Distillation()], overrides=()))
    teacher, student = weights(step[0], "ema"), weights(step[0])
    np.testing.assert_allclose(
        flat(teacher), 0.99 * flat(weights(mkd.init(0))) + 0.01 * flat(student), atol=1e-6
    )

    def loss(w):
        t, view, plain = (
            reference.forward(each, x)[2][:, :4]
            for each, x in [(teacher, X[rows, ::-1]), (w, X[rows, ::-1]), (w, X[rows])]
        )
        log_q = log_softmax(t / 4)
        d = [16 * (np.exp(log_q) * (log_q - log_softmax(s / 4))).sum(1) for s in (view, plain)]
        return -log_softmax(view)[np.arange(len(rows)), Y[rows]].mean() + 5.5 * np.mean(d)

    assert_is_a_step_down(loss, *step)
    halfway = [(a + b) / 2 for a, b in zip(teacher, student, strict=True)]
    expected = reference.forward(halfway, X)[2][:, :2]
    np.testing.assert_allclose(mkd.logits(step[0], X)[:, :2], expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("shares", [None, (0.2, 0.7)])
def test_the_variants_of_er_ace(shares):
    recipe = methods.er_ace(original=True)
    if shares:
        part = methods.AsymmetricCrossEntropy(new_weight=shares[0], replay_weight=shares[1])
        recipe = methods.er_ace().replace(parts=[part])
    _, _, rows, step = two_steps(recipe)

    def loss(w):
        _, features, z = reference.forward(w, X[rows])
        z = z if shares else 10 * reference.unit(features) @ reference.unit(w[4].T).T
        new = log_softmax(z[:9, 2 : 4 if shares else 6])[np.arange(9), Y[rows[:9]] - 2]
        old = log_softmax(z[9:, :4])[np.arange(16), Y[rows[9:]]]
        return -np.dot(shares or (1, 1), [new.mean(), old.mean()])

    assert_is_a_step_down(loss, *step)


@pytest.mark.slow
def test_the_original_mir_replays_no_row_of_the_new_classes():
    mir = algorithm(methods.mir(original=True))
    step, old = jax.jit(mir.step), TASKS[0]
    before, _ = step(mir.init(0), X[old], Y[old])
    new = np.resize(old[Y[old] == 0], 16)

    def loss(w):
        log_p = log_softmax(reference.forward(w, X)[2][:, :2])
        return -log_p[new, 0].mean() - log_p[Y == 1, 1].mean()

    assert_is_a_step_down(loss, before, *step(before, X[new], Y[new]))
    # Where that would leave nothing, it replays all: here the new rows again.
    log_p = log_softmax(reference.forward(weights(before), X[old])[2][:, :2])
    expected = -2 * log_p[np.arange(16), Y[old]].mean()
    assert step(before, X[old], Y[old])[1].loss == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_icarl():
    icarl = algorithm(methods.icarl(), boundaries=True)
    state, step, (old, new) = icarl.init(0), jax.jit(icarl.step), (TASKS[0], TASKS[1][:9])
    state, _ = step(icarl.start_task(state, Y[old]), X[old], Y[old])
    state = icarl.start_task(jax.jit(icarl.end_task)(state, X[old], Y[old]), Y[new])
    teacher, arguments = weights(state), (X[TASKS[1]], Y[TASKS[1]], np.arange(16) < 9)
    before, rows = step(state, *arguments)[0], np.append(new, old)

    def loss(w):
        p, q = (1 / (1 + np.exp(-reference.forward(a, X[rows])[2][:, :4])) for a in (w, teacher))
        q[:, 2:] = Y[rows, None] == [2, 3]
        return -(q * np.log(p) + (1 - q) * np.log(1 - p)).sum(1).mean()

    assert_is_a_step_down(loss, before, *step(before, *arguments))


def test_herding():
    herding = algorithm(
        Method([methods.CrossEntropy(), methods.Herding()]), memory=12, boundaries=True
    )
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
    gem = algorithm(methods.gem(), boundaries=True)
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


@pytest.mark.slow
@pytest.mark.parametrize("most", [None, 40])
def test_lpr(most):
    loss, proximal = methods.lpr().parts
    lpr = algorithm(Method([loss, proximal.replace(every=2, rows=most)]))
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


@pytest.mark.slow
def test_lpr_knows_a_task_as_soon_as_it_has_ended():
    results = run(tiny({"methods": "lpr,er", "seeds": "0", "model.width": 15}))
    ours, plain = (results.trace(name).loss for name in ("lpr", "er"))
    np.testing.assert_allclose(ours[:7], plain[:7], rtol=1e-5)
    assert abs(ours[7] - plain[7]) > 1e-3


def kronecker_factors(w, rows, replayed, seen):
    """A and G of each layer, with one backward pass for each class."""
    first, second, z = reference.forward(w, X[rows])
    p, weight = reference.softmax(z, seen), np.where(replayed, len(seen) / 2, 1)
    g = [0, 0, 0]
    for c in seen:
        deltas = [np.eye(CLASSES)[c] - p]
        for kernel, hidden in (w[4], second), (w[2], first):
            deltas.insert(0, deltas[0] @ kernel.T * (hidden > 0))
        g = [total + (d.T * weight * p[:, c]) @ d for total, d in zip(g, deltas, strict=True)]
    inputs = [np.column_stack([a, np.ones(len(a))]) for a in (X[rows], first, second)]
    return [[a.T @ a / len(rows), each / len(rows)] for a, each in zip(inputs, g, strict=True)]


def ocar(samples):
    part = methods.Curvature(newest=0.3, growth=0.02, task_classes=2, every=4, samples=samples)
    return algorithm(Method([methods.CrossEntropy(), part]))


@pytest.mark.slow
def test_ocar():
    exact, sampled = ocar(None), ocar(2000)
    state, step, stored, classes = exact.init(0), jax.jit(exact.step), np.zeros(0, int), 0
    w, factors = weights(state), None
    for number, rows in enumerate(np.split(np.concatenate(TASKS), 6)):
        before, (state, _) = state, step(state, X[rows], Y[rows])
        replayed, stored = np.arange(len(stored) + 8) < len(stored), np.append(stored, rows)
        seen = np.unique(Y[stored])
        if number % 4 == 0 or len(seen) > classes:
            fresh = kronecker_factors(w, stored, replayed, seen)
            factors = jax.tree.map(lambda a, new: 0.7 * a + 0.3 * new, factors or fresh, fresh)
            factors[2][1], classes, root = fresh[2][1], len(seen), np.sqrt(RATE + 0.02 * number)
        gradients = gradient(w, stored, seen)
        for i, (a, g) in enumerate(factors):
            pi = np.sqrt(np.trace(a) / len(a) / (np.trace(g) / (classes if i == 2 else len(g))))
            change = np.linalg.solve(
                a + pi * root * np.eye(len(a)), np.vstack(gradients[2 * i :][:2])
            )
            change = RATE * change @ np.linalg.inv(g + root / pi * np.eye(len(g)))
            w[2 * i], w[2 * i + 1] = w[2 * i] - change[:-1], w[2 * i + 1] - change[-1]
        np.testing.assert_allclose(flat(weights(state)), flat(w), atol=1e-5)
        if number == 4:  # Many samples give what the exact sum does.
            ours = jax.jit(sampled.step)(before, X[rows], Y[rows])[0].learnt.parts["curvature"]
            for name, (_, g) in zip(("first", "second", "head"), factors, strict=True):
                np.testing.assert_allclose(ours.layers[name].g, g, atol=0.02 * g.max())


@pytest.mark.parametrize(
    "stream", [{"stream.blur": 0.2}, {"stream.visits": 2}, {"stream.scenario": "rotated"}]
)
def test_icarl_is_refused_where_classes_return(stream):
    prepare(tiny({"methods": "icarl"}))
    with pytest.raises(InputError, match="each class to come in one task"):
        prepare(tiny({"methods": "icarl", **stream}))
