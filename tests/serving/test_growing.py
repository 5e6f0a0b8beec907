from pathlib import Path

import numpy as np
import pytest

from jaxcl import InputError, Learner
from tests.models import peers
from tests.serving.blobs import TEST, blobs, swapped, taught
from tests.support import load, tiny

X, Y, *_ = load("digits").train
VIT = {"model.name": "vit", "model.weights": "w", "model.width": None, "model.image_size": 16}
# Each kind of state that has an axis of classes.
CHANGES = {name: {} for name in ("derpp", "ar1_undersample", "ncm", "slda", "fecam")}
CHANGES |= {"ranpac": {"recipes.ranpac.ridge.size": 50}, "lora": VIT, "l2p": VIT}


@pytest.mark.slow
def test_a_learner_of_the_last_release_grows_and_goes_on():
    path = Path(__file__).parents[1] / "formats" / "5" / "learner.safetensors"
    old, own = Learner.load(path), Learner.load(path, classes=12, probe=(X[:200], Y[:200]))
    np.testing.assert_allclose(own.logits(X[:64]), old.logits(X[:64]), atol=1e-5)
    observed = own.observe(X[200:], Y[200:])
    assert len(own.class_names) == 10 and observed.accuracy[-1] > 0.3


@pytest.mark.slow
def test_the_served_and_the_unpublished_state_both_grow():
    own = taught(max_drop=0.05)
    own.observe(*swapped())
    own.save("saved")
    with pytest.raises(InputError, match="from 6 to"):
        Learner.load("saved", classes=5)
    grown = Learner.load("saved", classes=9, probe=blobs([4], 10))
    assert np.bincount(grown._now.served.probe.rows.units("012345")).tolist() == [50] * 4 + [10, 50]
    for _ in "served", "unpublished":
        np.testing.assert_allclose(grown.logits(TEST[0]), own.logits(TEST[0]), atol=1e-5)
        own.publish()
        grown.publish()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*replays only")
@pytest.mark.parametrize("method", CHANGES)
def test_the_old_classes_keep_their_logits(method):
    peers.write_miniature("vit", "w")
    own = Learner(X[:64], 2, method, tiny(CHANGES[method] | {"methods": method}))
    rows = np.flatnonzero(Y < 2)[:32]
    own.observe_task(X[rows], Y[rows])
    own.save("saved")
    grown = Learner.load("saved", classes=5)
    np.testing.assert_allclose(grown.logits(X[:1]), own.logits(X[:1]), rtol=1e-4, atol=1e-4)
