import numpy as np
import pytest
from sklearn.utils.estimator_checks import check_estimator

from jaxcl.sklearn import ContinualClassifier


@pytest.mark.slow
def test_scikit_learns_checks_pass():
    check_estimator(ContinualClassifier())


def test_a_stream_that_starts_with_one_row_and_keeps_adding_classes():
    random, y = np.random.default_rng(0), np.arange(20).repeat(60)
    x = 1000 * (3 * random.normal(size=(20, 8))[y] + random.normal(size=(1200, 8)))
    y = np.char.add("class ", y.astype(str))
    model = ContinualClassifier()
    for rows in np.split(np.arange(1200), [1, 2, 500, 900, 1100]):
        model.partial_fit(reused := x[rows], y[rows])
        reused[:] = 0
    assert model.classes_.tolist() == sorted(set(y)) and model.score(x, y) > 0.97


@pytest.mark.parametrize("rows", [10, 100])  # With 100, it would be scaled anew.
@pytest.mark.parametrize("call", ["fit", "partial_fit"])
def test_a_refused_batch_leaves_no_trace(rows, call):
    y = np.arange(200) % 2
    x = np.random.default_rng(0).normal(size=(200, 3)) + y[:, None]
    model, clean = (ContinualClassifier().fit(x[:100], y[:100]) for _ in range(2))
    with pytest.raises(ValueError, match="sample_weight"):
        getattr(model, call)(x[:rows], y[:rows] + 1, sample_weight=np.full(rows, 1e7))
    np.testing.assert_array_equal(model.predict_proba(x), clean.predict_proba(x))
    for each in model, clean:
        each.partial_fit(x[100:], y[100:])
    np.testing.assert_array_equal(model.predict_proba(x), clean.predict_proba(x))
