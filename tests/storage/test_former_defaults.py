"""Runs and learners that began under other defaults go on as they began.

`formats/6/former_defaults.tar.xz` has a directory for each of `former_defaults.COMMANDS`, stopped
at step 4, and learners of `steady` and `scr`. Its `finished.json` has the losses that each had when
it was left to go on. It is never regenerated.
"""

import json
import re
import shutil
import tarfile
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxcl
from jaxcl import InputError
from jaxcl.config import restoring
from jaxcl.config.fields import as_dict
from jaxcl.config.schema import Compute
from jaxcl.prepare.sweep import Sweep
from jaxcl.report.comparability import varying_fields
from jaxcl.storage.migrations import as_begun, upgraded
from jaxcl.storage.workdir import Workdir
from tests.storage.former_defaults import X, Y, config
from tests.support import assert_same, run, traces

ARCHIVE = Path(__file__).parents[1] / "formats" / "6" / "former_defaults.tar.xz"


@pytest.fixture
def expected():
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(filter="data")
    return json.loads(Path("finished.json").read_text())


def assert_losses(results, expected):
    for method, loss in expected.items():
        np.testing.assert_allclose(results.trace(method).loss, loss, rtol=1e-4)


@pytest.mark.slow
def test_a_method_goes_on_as_it_began_until_it_is_redone(expected):
    for stop in 6, None:  # The second time, the directory is in the present format.
        with pytest.warns(UserWarning, match="began with recipes.s.*, and go on so") as warned:
            results = run(config("digits"), "digits", stop_after=stop)
    assert_losses(results, expected["digits"])
    assert re.findall(r"--redo (\w+)", " ".join(str(w.message) for w in warned)) == [
        *["steady"] * 4,  # For its colours, its head's two fields, and its head on frozen features.
        "scr",
    ]
    run(config("digits"), "digits", redo=["steady", "scr"])
    redone, fresh = run(config("digits"), "digits"), run(config("digits"), "another")
    assert_same(traces(redone), traces(fresh))
    assert not np.allclose(fresh.trace("steady").loss, expected["digits"]["steady"], rtol=1e-4)


def test_stored_runs_keep_their_precision_and_only_an_accelerator_says_so(expected, monkeypatch):
    def going_on(changes):
        wanted = config("cifar100", changes)
        stored = upgraded(json.loads(Path("cifar100/config.json").read_text()))
        return restoring.going_on(wanted, stored, as_dict(wanted) | {"recipes": {}}, ()).compute

    former = Compute(matmul_precision="highest", exact_encoder=True)
    with warnings.catch_warnings(action="error"):
        assert going_on({}) == former
    assert going_on({"compute.matmul_precision": "high"}).matmul_precision == "high"  # To refuse.
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with pytest.warns(UserWarning, match="began with compute"):
        assert going_on({}) == former


@pytest.mark.parametrize(
    ("device", "fields"), [("cpu", []), ("H100", ["compute.matmul_precision"])]
)
def test_a_report_tells_precisions_apart_only_where_they_count(device, fields, expected):
    shutil.copytree("digits", "other")
    for file, old, new in ("config", "highest", "default"), ("provenance", "cpu", device):
        path = Path("other", f"{file}.json")
        path.write_text(path.read_text().replace(f'"{old}"', f'"{new}"'))
    assert varying_fields([jaxcl.load("digits"), jaxcl.load("other")]) == fields


@pytest.mark.parametrize(
    ("changes", "restored"),
    [
        ({}, {"shrinkage": 0.5, "share": None}),
        ({"shrinkage": 0.3}, {"share": None}),  # The user's own, which is then refused.
        ({"share": None}, {}),
    ],
)
def test_only_steadys_default_head_goes_back(changes, restored, expected):
    head = "recipes.steady.discriminant."
    wanted = config("digits", {head + field: value for field, value in changes.items()})
    stored = upgraded(json.loads(Path("digits/config.json").read_text()))
    settings = as_begun(stored, Sweep(wanted).description, ())
    assert {p.removeprefix(head): v for p, v in settings.items() if head in p} == restored


@pytest.mark.filterwarnings("ignore:.*(go on so|for itself)")
def test_half_of_the_former_head_is_refused_with_the_other_half(expected):
    with pytest.raises(InputError, match=r"with --config\.recipes\.steady\.\w+\.shrinkage=0\.5$"):
        run(config("digits", {"recipes.steady.discriminant.share": None}), "digits")


def test_a_new_directory_takes_no_setting_from_its_runs():
    former = config("digits", {"recipes.steady.rand_augment.recolor": True})
    Workdir("work").open(Sweep(former).description)
    with pytest.raises(InputError, match="recolor is true there and false here"):
        run(config("digits"))


@pytest.mark.filterwarnings("ignore:.*(go on so|for itself)")
@pytest.mark.parametrize("name", ["cifar100", "cifar100_survey"])
@pytest.mark.slow
def test_a_changed_experiment_is_refused_with_the_flags_that_resume_it(name, expected):
    with pytest.raises(InputError, match="go on as they began with") as refusal:
        run(config(name), name)
    flags = dict(re.findall(r"--config\.(\S+)=(\S+)", str(refusal.value)))
    assert_losses(run(config(name, flags), name), expected[name])


def test_no_flags_are_named_where_they_would_not_be_enough(expected):
    with pytest.raises(InputError, match=r"Choose another --workdir\.$"):
        run(config("cifar100", {"memory.size": 9}), "cifar100")


@pytest.mark.parametrize("method", ["steady", "scr"])
@pytest.mark.slow
def test_a_learner_keeps_its_method(method, expected):
    jaxcl.Learner.load(f"{method}.safetensors").save("again.safetensors")
    observed = jaxcl.Learner.load("again.safetensors").observe(X[16:32], Y[16:32])
    np.testing.assert_allclose(observed.loss, expected[method], rtol=1e-4)


def test_a_users_part_of_the_same_name_gains_no_field(expected):
    stored = json.loads(Path("digits/config.json").read_text())
    own = {
        "rand_augment": {"kind": "RandAugment", "magnitude": 5},
        "contrast": {"kind": "MyViews", "resized_crop": 0.2},
    }
    stored["recipes"]["steady"] |= own
    recipe = stored["recipes"]["steady"]
    built_in = {"discriminant": recipe["discriminant"] | {"share": None}}
    assert upgraded(stored)["recipes"]["steady"] == recipe | built_in
