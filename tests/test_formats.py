"""Work directories of each released format must open and resume. They are never regenerated.

In `formats/1`, `mlp` has `er_ed` finished and `er_mt_ed` stopped at step 9, and `resnet` has `er`
stopped at step 8. `finished.json` has the losses that the stopped runs had when left to finish.
"""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxcl
from jaxcl.sweep import Sweep
from tests.support import run, tiny

ONE = Path(__file__).parent / "formats" / "1"
SETTINGS = {
    "mlp": {"model.width": 4, "stream.online": True, "evaluation.ema": True, "methods": "er_mt_ed"},
    "resnet": {"model.name": "slim_resnet18", "model.width": 1, "seeds": "0", "methods": "er"},
}


def test_format_1_opens_with_the_metrics_that_it_was_written_with():
    written = list(csv.DictReader((ONE / "mlp/results.csv").read_text().splitlines()))
    assert len(written) == 4
    for old, new in zip(written, jaxcl.load(ONE / "mlp").rows, strict=True):
        for key, text in old.items():
            assert text == str(new[key]) or float(text) == pytest.approx(new[key])


@pytest.mark.parametrize("name", SETTINGS)
def test_format_1_resumes(name):
    shutil.copytree(ONE / name, "work")
    loss = run(tiny(SETTINGS[name])).trace(SETTINGS[name]["methods"], seed=0).loss
    expected = json.loads((ONE / "finished.json").read_text())[name]
    np.testing.assert_allclose(loss, expected, rtol=1e-3)


def test_default_work_directories_keep_their_names():
    assert Sweep(jaxcl.load_config("digits")).default_workdir().name == "digits-c810e689"
