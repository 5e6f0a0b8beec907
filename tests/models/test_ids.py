"""Whole numbers that the user's network looks up."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from safetensors.numpy import save_file

import jaxcl
from jaxcl.errors import InputError
from jaxcl.methods import CrossEntropy, Method, Part
from jaxcl.prepare.experiment import can_shift
from tests.models.unstated import COUNTS, SMALL, Mine
from tests.support import prepare, run, tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*(no test set|repeat a training|for itself)")

# Neither bfloat16 nor 256 levels hold these. Each is 3 modulo 7, plus its class.
Y = np.arange(60) % 2
X = np.random.default_rng(0).integers(10**5, 2 * 10**6, (60, 3)) * 7 + 3 + Y[:, None]
IDS = {"model.input_dtype": "int32"}


class Lookup(nnx.Module):
    def __init__(self, classes, rngs):
        self.table = nnx.Embed(7, 4, rngs=rngs)
        self.head = nnx.Linear(4, classes, rngs=rngs)

    def __call__(self, x):
        features = self.table(x % 7).mean(1)
        return self.head(features), features, {"rest": x % 7}


class LinenLookup(linen.Module):
    classes: int

    @linen.compact
    def __call__(self, x):
        features = linen.Embed(7, 4)(x % 7).mean(1)
        return linen.Dense(self.classes)(features), features, {"rest": x % 7}


class Intact(Part):
    def log(self, forward, own):
        intact = forward.exposed["rest"] == 3 + forward.y[:, None]
        return {"share": forward.mean(intact.mean(-1))}


def config(changes, x=X):
    own = {"data.source": {"x": x, "y": Y}, "model.network": Lookup, "optimizer.learning_rate": 0.5}
    return tiny(SMALL | own | {"stream.epochs": 8, "data.repeats": "keep"} | changes)


def by_numpy(params, x):
    features = np.asarray(params["table"]["embedding"])[x % 7].mean(1)
    return features @ params["head"]["kernel"] + params["head"]["bias"]


@pytest.mark.parametrize(("network", "dtype"), [(Lookup, "bfloat16"), (LinenLookup, "float32")])
@pytest.mark.slow
def test_ids_arrive_in_training_replay_evaluation_and_a_continued_run(network, dtype):
    own = {"recipes.mine": Method([CrossEntropy(), Intact()]), "methods": "mine"}
    settings = config(IDS | own | {"model.network": network, "compute.dtype": dtype})
    results = run(settings)
    assert (results.trace().scalars["intact.share"] == 1).all()
    assert results.rows[0]["acc"] == 1
    learner = jaxcl.Learner.from_run("work", config=settings)
    assert (learner.observe(X[:8], Y[:8]).scalars["intact.share"] == 1).all()
    np.testing.assert_array_equal(learner.predict(X), Y)


@pytest.mark.slow
def test_a_learner_and_its_copies_take_ids_that_float32_would_round():
    settings, x = config(IDS), X + 7 * 10**8
    learner = jaxcl.Learner(X, 2, "er", settings)
    learner.observe(x, Y)
    expected = by_numpy(learner._now.state.student.params, x)
    learner.save("saved")
    learner.export("model")
    copies = jaxcl.load_model("model"), jaxcl.load_model("model", network=Lookup)
    for model in learner, jaxcl.Learner.load("saved", config=settings), *copies:
        np.testing.assert_allclose(model.logits(x), expected, atol=1e-5)
    for wrong in x + 0.5, x * 10:
        with pytest.raises(InputError, match="takes ids that fit int32"):
            learner.logits(wrong)


def test_an_algorithm_takes_integers_alone():
    algorithm = jaxcl.Algorithm(X, 2, "finetune", config(IDS | {"model.mask_unseen": False}))
    state = algorithm.init(0)
    expected = by_numpy(state.learnt.student.params, X)
    np.testing.assert_allclose(algorithm.logits(state, X), expected, atol=1e-5)
    with pytest.raises(InputError, match="must be int32"):
        algorithm.logits(state, jnp.float32(X))


@pytest.mark.parametrize("x", [X, (X % 200).astype(np.uint8)], ids=["int64", "uint8"])
def test_a_frozen_table_gets_them_too(x):
    table = np.random.default_rng(0).normal(size=(7, 4)).astype("f4")
    save_file({"table.embedding": table}, "w.safetensors")
    data = {"x_train": x[:50], "y_train": Y[:50], "x_test": x[50:], "y_test": Y[50:]}
    frozen = {"model.weights": "w.safetensors", "methods": "ncm", "data.source": data}
    experiment = prepare(config(IDS | frozen))
    assert experiment.doubt is None
    features = experiment.stream.dataset.test.x[:]
    np.testing.assert_allclose(features, table[x[50:] % 7].mean(1), atol=1e-6)


UNSCALED = {"model.mean": 0, "model.std": 1}


@pytest.mark.parametrize(
    ("x", "changes", "refused"),
    [
        (X, {}, True),
        (X, UNSCALED, False),
        (X, UNSCALED | {"compute.dtype": "bfloat16"}, True),
        (X, UNSCALED | {"memory.dtype": "uint8"}, True),
        (COUNTS["x"].astype(np.uint8), UNSCALED, True),
        (X, {"model.input_dtype": "float"}, False),
        (X, {"model.network": None}, False),
        (X / 2, {}, False),
        (X % 2, {}, False),
    ],
)
def test_whole_numbers_that_could_be_either_are_refused(x, changes, refused):
    settings = config({"model.network": Mine} | changes, x)
    if not refused:
        assert prepare(settings).doubt is None
        jaxcl.Algorithm(x, 2, "er", settings)
        return
    for start in lambda: run(settings), lambda: jaxcl.Learner(x, 2, "er", settings):
        with pytest.raises(InputError, match=r"model\.input_dtype=int32 for ids"):
            start()


@pytest.mark.parametrize(
    ("x", "changes", "message", "remedy"),
    [
        (X / 2, {}, "takes whole numbers", {"model.input_dtype": "float"}),
        (X * 2.0, {}, "below 16,777,216", {"data.source": {"x": X % 7, "y": Y}}),
        (X, {"memory.dtype": "uint8"}, "Set memory.dtype=float32", {"memory.dtype": "float32"}),
        (X, {"model.std": 2}, "Ids are not normalised", {"model.std": None}),
        (X, {"model.network": None}, "mlp looks up no ids", {"model.input_dtype": None}),
    ],
)
def test_what_would_change_ids_is_refused(x, changes, message, remedy):
    changes = IDS | {"model.network": Mine} | changes
    with pytest.raises(InputError, match=message):
        prepare(config(changes, x))
    assert prepare(config(changes | remedy, x)).doubt is None


def test_no_method_shifts_a_grid_of_ids():
    assert can_shift(config({}), (32, 32, 1)) and not can_shift(config(IDS), (32, 32, 1))
