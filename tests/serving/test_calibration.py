import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

import jaxcl
from jaxcl.serving.predictor import fit_temperature, probabilities
from tests.serving.blobs import PROBE, TEST, taught


def reference(logits, y):
    """Minimises the cross-entropy itself, where the library finds a root of its slope."""
    logits, true = logits.astype(float), np.eye(logits.shape[1])[y]
    rival = np.eye(logits.shape[1])[np.where(true, -np.inf, logits).argmax(1)]
    targets = true + (rival - true) / (len(y) + 2)

    def loss(log_temperature):
        return -(targets * log_softmax(logits / np.exp(log_temperature), 1)).sum()

    return np.exp(minimize_scalar(loss, bounds=(-6, 6), options={"xatol": 1e-7}).x)


@pytest.mark.parametrize("scale", [1e-4, 1, 1e6])
def test_the_true_temperature_is_found_at_any_scale(scale):
    random = np.random.default_rng(0)
    logits = 2 * random.normal(size=(4000, 5))
    y = (logits + random.gumbel(size=logits.shape)).argmax(1)  # A draw from their softmax.
    with_masked = np.pad(scale * (logits - 50), [(0, 0), (0, 1)], constant_values=-1e20)
    found = fit_temperature(with_masked, y)
    assert found / scale == pytest.approx(reference(logits, y), rel=1e-4)
    assert found / scale == pytest.approx(1, abs=0.1)
    assert not probabilities(with_masked, found)[:, -1].any()


def test_a_probe_with_no_mistake_does_not_make_it_certain():
    y = np.arange(18) % 2
    logits = np.eye(2)[y]
    assert probabilities(logits, fit_temperature(logits, y))[0, 0] == pytest.approx(19 / 20)


@pytest.mark.filterwarnings("error:These probabilities")
def test_a_learner_and_its_export_are_calibrated_on_the_probe():
    own, known = taught(), PROBE[1] < 4
    temperature = reference(own.logits(PROBE[0][known]), PROBE[1][known])
    own.export("model")
    for model in own, jaxcl.load_model("model"):
        expected = softmax(own.logits(TEST[0]) / temperature, 1)
        np.testing.assert_allclose(model.predict_proba(TEST[0]), expected, atol=1e-3)


def test_without_a_probe_it_is_the_plain_softmax_and_says_so():
    own = taught(probe=None)
    with pytest.warns(UserWarning, match="not calibrated"):
        found = own.predict_proba(TEST[0])
    np.testing.assert_allclose(found, softmax(own.logits(TEST[0]), 1), atol=1e-6)
