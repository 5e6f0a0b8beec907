import types

import jax
import numpy as np
import pytest

from jaxcl.methods import Terms
from jaxcl.methods.parts.clipping import PlasticityClipping, StepLimit
from jaxcl.methods.parts.cross_entropy import CrossEntropy
from jaxcl.methods.parts.distillation import Distillation, ElasticDistillation
from tests.reference import softmax
from tests.support import forward_with

OLD, SEEN, ROWS = [0, 3], [0, 1, 3, 4], [0, 1, 3, 4]
random = np.random.default_rng(0)
Z, U = random.normal(size=(2, 5, 6)) * 3
FORWARD = forward_with(
    logits=Z,
    teacher_logits=U,
    y=np.array([1, 4, 0, 0, 3]),
    valid=np.isin(range(5), ROWS),
    replayed=np.arange(5) >= 3,
    seen=np.isin(range(6), SEEN),
    known=np.isin(range(6), OLD),
)


def test_cross_entropy_is_one_mean_split_into_new_and_replayed_rows():
    each = -np.log(softmax(Z, SEEN)[range(5), FORWARD.y])
    terms = CrossEntropy().loss(FORWARD, None)
    assert terms.plasticity == pytest.approx(each[:2].sum() / 4, rel=1e-5)
    assert terms.stability == pytest.approx(each[3:].sum() / 4, rel=1e-5)


@pytest.mark.parametrize("temperature", [0.5, 1.0, 2.0])
@pytest.mark.parametrize(("part", "support"), [(Distillation, OLD), (ElasticDistillation, SEEN)])
def test_distillation(part, support, temperature):
    q, p = softmax(U / temperature, OLD)[:, OLD], softmax(Z / temperature, support)[:, OLD]
    terms = part(0.7, temperature).loss(FORWARD, None)
    assert terms.plasticity == 0
    assert terms.stability == pytest.approx(-0.7 * (q * np.log(p)).sum(1)[ROWS].mean(), rel=1e-5)


def test_elastic_is_lwf_plus_a_penalty_on_the_mass_of_new_classes():
    elastic, lwf = (p().loss(FORWARD, None).stability for p in (ElasticDistillation, Distillation))
    old_mass = softmax(Z, SEEN)[:, OLD].sum(1)
    assert elastic == pytest.approx(float(lwf) - np.log(old_mass)[ROWS].mean(), rel=1e-5)


@pytest.mark.parametrize("part", [Distillation(), ElasticDistillation(temperature=1e-3)])
def test_a_teacher_that_knows_nothing_adds_nothing(part):
    def loss(logits):
        return part.loss(FORWARD.replace(logits=logits, known=np.zeros(6, bool)), None).stability

    value, gradient = jax.value_and_grad(loss)(Z)
    assert value == 0 and not gradient.any()


@pytest.mark.parametrize(
    ("gradient", "clipped"), [([6, 8], [1.2, 1.6]), ([0.6, 0.8], [0.6, 0.8]), ([0, 0], [0, 0])]
)
def test_clipping_takes_the_global_norm_and_spares_the_stability_gradient(gradient, clipped):
    terms = Terms(list(map(np.float32, gradient)), [30.0, 40.0])
    result = PlasticityClipping(2.0).gradients(terms, None)
    np.testing.assert_allclose(result.plasticity, clipped, rtol=1e-6)
    assert result.stability == [30, 40]


@pytest.mark.parametrize(
    ("y", "rate", "expected"),
    [([0, 1, 0], 1.0, [0.3, 0.4]), ([0, 1, 0], 0.09, [3, 4]), ([0, 0, 0], 1.0, [3, 4])],
    ids=["too far", "near enough", "the teacher has something to learn"],
)
def test_a_gradient_is_shortened_only_where_the_teacher_is_right(y, rate, expected):
    logits = np.array([[1.0, 0, 9], [0, 1, 9], [0, 1, 9]])  # The last row is padding.
    valid, known = np.array([True, True, False]), np.array([True, True, False])
    forward = forward_with(
        params=[np.array([6.0, 8.0])],
        teacher_logits=logits,
        y=np.array(y),
        valid=valid,
        known=known,
        context=types.SimpleNamespace(learning_rate=rate / 2),
    )
    limited, _ = StepLimit(momentum=0.5).transform_gradient(np.array([3.0, 4.0]), forward, None)
    np.testing.assert_allclose(limited, expected, 1e-6)
