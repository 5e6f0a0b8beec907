import numpy as np
import pytest

from tests.support import REPLAY_ALL, assert_matches_numpy, assert_same, outcome, run, tiny

BOTH = REPLAY_ALL | {"evaluation.gradients": True, "evaluation.logits": True}


@pytest.mark.parametrize("method", ["er_ed", "er_clip"])
def test_norms_cosine_and_histograms_match_numpy(method):
    config = tiny(BOTH | {"methods": method, "stream.class_order": "shuffled"})
    results = run(config)
    expected, trace = assert_matches_numpy(results, config), results.trace(seed=1)
    recorded = [trace.scalars[n] for n in ("plasticity_norm", "stability_norm", "gradient_cosine")]
    np.testing.assert_allclose(np.transpose(recorded), expected["balance"], rtol=1e-3, atol=1e-5)
    assert np.isnan(recorded[2][:6]).all() and np.isfinite(recorded[2][6:]).all()
    counts = [[np.histogram(z, trace.logit_edges)[0] for z in task] for task in expected["logits"]]
    assert np.abs(trace.logit_counts - counts).sum() <= 2  # One may round across an edge.
    assert not trace.logit_counts[0, 0].any() and trace.logit_counts[1:].any(-1).all()

    for stop in 6, 9:
        run(config, "stopped", stop_after=stop)
    assert_same(outcome(run(config, "stopped")), outcome(results))


def test_they_are_absent_unless_asked_for():
    trace = run(tiny()).trace(seed=0)
    assert trace.scalars == {} and trace.logit_counts is None
