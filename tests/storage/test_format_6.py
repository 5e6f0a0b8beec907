"""What format 6 added must keep opening and resuming. It is never regenerated.

In `formats/6`, `kinds.tar.xz` has the streaming heads, LoRA and L2P on a miniature transformer,
stopped at step 4. `monitored` was left at step 17. `learner.safetensors` has a guard that holds
back a burst of wrong labels, and `model` is its calibrated export. `finished.json` has what each
gave when it was left to go on.
"""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import jaxcl
from tests.models import peers
from tests.monitor import support as monitored
from tests.serving.blobs import TEST, blobs
from tests.support import run, tiny

SIX = Path(__file__).parents[1] / "formats" / "6"
METHODS = "ncm", "slda", "ranpac", "fecam", "lora", "l2p"


@pytest.fixture
def expected():
    return json.loads((SIX / "finished.json").read_text())


def kinds(methods):
    network = {"name": "vit", "weights": peers.write_miniature("vit", "w"), "width": None}
    network |= {"latent_layer": 1, "image_size": 8, "mean": 0, "std": 0.03}
    changes = {f"model.{field}": value for field, value in network.items()}
    changes |= {"seeds": "0", "methods": methods, "recipes.ranpac.ridge.size": 32}
    return tiny(changes | {"memory.size": 8})


@pytest.mark.filterwarnings("ignore:.*(replays only|not among the methods|for itself|go on so)")
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_every_new_kind_resumes(method, expected):
    with tarfile.open(SIX / "kinds.tar.xz") as archive:
        archive.extractall("work", filter="data")
    assert len(jaxcl.load("work").trace(method).loss) == 4
    trace = run(kinds(method)).trace(method)
    np.testing.assert_allclose(trace.loss, expected[method]["loss"], 1e-3, 1e-4)
    # Another CPU's rounding may move a row or two of the probe.
    np.testing.assert_allclose(trace.accuracy[-1], expected[method]["accuracy"], atol=0.11)


def test_a_monitored_run_goes_on():
    shutil.copytree(SIX / "monitored", "work")
    monitored.assert_same(monitored.record(resume_at=17), monitored.record("undisturbed"))


def test_a_guarded_learner_keeps_both_its_states_and_an_export_its_calibration(expected):
    learner, x = jaxcl.Learner.load(SIX / "learner.safetensors"), TEST[0][:4]
    for model in learner, jaxcl.load_model(SIX / "model"):
        np.testing.assert_allclose(model.predict_proba(x), expected["served"], atol=1e-4)
    observed = learner.observe(*blobs([0], 16))
    assert not observed.published
    np.testing.assert_allclose(observed.loss, expected["observed"], rtol=1e-3)
