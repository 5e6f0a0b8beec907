"""Work directories of each released format must open and resume. They are never regenerated.

In `formats/1`, `mlp` has `er_ed` finished and `er_mt_ed` stopped at step 9, and `resnet` has `er`
stopped at step 8. `finished.json` has the losses that the stopped runs had when left to finish.

`formats/2/sweep` has two rates with shuffled classes: `er_ed` finished and selected from, and
`er_mt_ed` stopped at steps 4 and 9.

`formats/3/domains` has rotated, blurred and augmented tasks, and `formats/3/visits` returning
classes in a user's arrays with groups. Each has `er` finished and `er_ed` stopped at step 5.

`formats/4/features` has `ar1_undersample` with synaptic intelligence and a memory of bytes, and
`formats/4/latents` has `ar1_class_weight` above a frozen MobileNet with one of bfloat16. Each has
seed 0 finished and seed 1 stopped in its second task.

`formats/5/work` has both diagnostics and Adam, with `stable` finished and `derpp` stopped at step
9. `learner.safetensors` is a learner that has seen three classes, and `model` is its export.
`kinds.tar.xz` has every method of that release, stopped at step 8. `own` has the methods of
`own_code.py`, stopped at step 9, and `own_learner.safetensors` and `own_model` have one of them.
"""

import csv
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import optax
import pytest

import jaxcl
from jaxcl.config.fields import METHOD_SECTIONS
from jaxcl.config.restoring import restored
from jaxcl.config.schema import method_named
from jaxcl.prepare.sweep import Sweep
from jaxcl.storage import checkpoints
from jaxcl.storage.description import conflict
from jaxcl.storage.migrations import stored_leaf, upgraded
from jaxcl.utils.pytree import named
from tests.models import peers
from tests.support import load, run, tiny

ONE, TWO, THREE, FOUR, FIVE = (Path(__file__).parents[1] / "formats" / number for number in "12345")
SETTINGS = {
    "mlp": {"model.width": 4, "stream.online": True, "evaluation.ema": True, "methods": "er_mt_ed"},
    "resnet": {"model.name": "slim_resnet18", "model.width": 1, "seeds": "0", "methods": "er"},
}
RATE = "optimizer.learning_rate"
SWEEP = SETTINGS["mlp"] | {
    "stream.class_order": "shuffled",
    "seeds": "0",
    "sweep": {RATE: [0.05, 0.1]},
}
ROW = np.arange(240)
STREAMS = {
    "domains": {
        "stream.scenario": "rotated",
        "stream.rotation": 40,
        "stream.domain_order": "shuffled",
        "augmentation.crop_padding": 1,
        "augmentation.flip": True,
        "data.train_per_class": 10,
    },
    "visits": {
        "data.source": {"x": ROW[:, None] ** [1, 2, 3] % 241, "y": ROW % 6, "group": ROW // 12},
        "stream.visits": 2,
    },
}
AR1 = {
    "features": {
        "data.source": STREAMS["visits"]["data.source"],
        "model.width": 4,
        "memory.dtype": "uint8",
        "optimizer.later_learning_rate": 0.3,
        "evaluation.probe": "test",
        "methods": "ar1_undersample",
        "recipes.ar1_undersample.si.weight": 10,
    },
    "latents": {
        "data.classes": 3,
        "model.name": "mobilenet_v1",
        "model.width": None,
        "model.weights": "w.safetensors",
        "model.latent_layer": 26,
        "memory.dtype": "bfloat16",
        "memory.size": 8,
        "optimizer.learning_rate": 0.01,
        "methods": "ar1_class_weight",
    },
}


def ar1(name, seeds):
    peers.write_random("pytorchcv_mobilenet", "w.safetensors")
    usual = {"stream.batch_size": 7, "stream.first_task_epochs": 1, "optimizer.reset": "once"}
    return tiny(usual | {"evaluation.test_every": 0, "seeds": seeds} | AR1[name])


def diagnosed(method):
    own = {"model.width": 4, "optimizer.transform": optax.adam, "optimizer.learning_rate": 0.01}
    recorded = {"evaluation.gradients": True, "evaluation.logits": True}
    return tiny(own | recorded | {"seeds": "0", "methods": method})


def stream(name, method):
    usual = {"model.width": 4, "stream.blur": 0.1, "seeds": "0", "methods": method}
    return tiny(usual | STREAMS[name])


@pytest.mark.parametrize(
    ("folder", "rows"),
    [
        (ONE / "mlp", 4),
        (TWO / "sweep", 6),
        (THREE / "domains", 1),
        (FOUR / "latents", 1),
        (FIVE / "work", 1),
    ],
    ids=list("12345"),
)
def test_each_format_opens_with_the_metrics_that_it_was_written_with(folder, rows):
    written = list(csv.DictReader((folder / "results.csv").read_text().splitlines()))
    assert len(written) == rows
    for old, new in zip(written, jaxcl.load(folder).rows, strict=True):
        for key, text in old.items():
            assert text == str(new[key]).replace("nan", "") or float(text) == pytest.approx(
                new[key]
            )


def test_the_oldest_format_gains_every_field():
    stored = jaxcl.load(ONE / "mlp").config
    settings = SETTINGS["mlp"] | {
        "compute.matmul_precision": "highest",
        "compute.exact_encoder": True,
    }
    wanted = Sweep(tiny(settings)).description
    for section in *METHOD_SECTIONS, "data", "evaluation", "compute":
        assert stored[section] == wanted[section]
    own = Sweep(tiny(settings | {"recipes.er_mt_ed.model.input_dtype": "float"}))
    assert 'input_dtype is null there and "float" here' in conflict(stored, own.description, ())


@pytest.mark.parametrize("weight", [None, 0.0, 1.0])
def test_where_format_6_stored_none_for_a_default_it_has_that_default(weight):
    changes = {} if weight is None else {"recipes.er_ace.cross_entropy.new_weight": weight}
    wanted = Sweep(tiny(changes | {"methods": "er_ace,mir"})).description
    stored = json.loads(json.dumps(wanted)) | {"format_version": 6}
    unset = {"new_weight": weight, "replay_weight": None, "keep_unseen": None}
    stored["recipes"]["er_ace"]["cross_entropy"] |= unset
    stored["recipes"]["mir"]["interference"]["other_classes"] = None
    assert upgraded(stored)["recipes"] == wanted["recipes"]


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.slow
def test_format_1_resumes(name):
    shutil.copytree(ONE / name, "work")
    loss = run(tiny(SETTINGS[name])).trace(SETTINGS[name]["methods"], seed=0).loss
    expected = json.loads((ONE / "finished.json").read_text())[name]
    np.testing.assert_allclose(loss, expected, rtol=1e-3)
    assert json.loads(Path("work/config.json").read_text())["format_version"] == 7
    kept = [row for row in jaxcl.load("work").rows if row["method"] == "er_ed"]
    assert kept == jaxcl.load(ONE / name).rows


@pytest.mark.slow
@pytest.mark.parametrize("damaged", [False, True])
def test_format_2_resumes_from_either_checkpoint(damaged, recwarn):
    shutil.copytree(TWO / "sweep", "work")
    if damaged:
        shutil.rmtree(*Path("work/checkpoints/er_mt_ed").glob("step-9-*"))
    results = run(tiny(SWEEP))
    fallbacks = [str(w.message)[-12:] for w in recwarn if "damaged" in str(w.message)]
    assert fallbacks == [", at step 4."] * damaged
    for rate, expected in json.loads((TWO / "finished.json").read_text()):
        loss = results.trace("er_mt_ed", where={RATE: rate}).loss
        np.testing.assert_allclose(loss, expected, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*no test set")
@pytest.mark.parametrize("name", STREAMS)
def test_format_3_resumes(name):
    """It holds every random choice of these streams and splits to what it was."""
    shutil.copytree(THREE / name, "work")
    expected = json.loads((THREE / "finished.json").read_text())[name]
    np.testing.assert_allclose(run(stream(name, "er_ed")).trace("er_ed").loss, expected, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*no test set")
@pytest.mark.parametrize("name", AR1)
def test_format_4_resumes(name):
    shutil.copytree(FOUR / name, "work")
    expected = json.loads((FOUR / "finished.json").read_text())[name]
    np.testing.assert_allclose(run(ar1(name, "1")).trace(seed=1).loss, expected, rtol=1e-3)


def test_format_5_resumes():
    shutil.copytree(FIVE / "work", "work")
    expected = json.loads((FIVE / "finished.json").read_text())
    trace = run(diagnosed("derpp")).trace("derpp")
    np.testing.assert_allclose(trace.loss, expected["loss"], rtol=1e-3)
    np.testing.assert_allclose(trace.scalars["stability_norm"], expected["stability_norm"], 1e-3)
    assert trace.logit_counts.sum(-1).tolist() == expected["logit_counts"]


def test_a_learner_and_a_model_of_format_5_open():
    expected, rows = json.loads((FIVE / "finished.json").read_text()), load("digits").train
    learner = jaxcl.Learner.load(FIVE / "learner.safetensors")
    for model in learner, jaxcl.load_model(FIVE / "model"):
        np.testing.assert_allclose(model.logits(rows.x[:4]), expected["logits"], atol=1e-3)
    observed = learner.observe(rows.x[rows.y == 3][:20], [3] * 20)
    np.testing.assert_allclose(observed.loss, expected["observed"], rtol=1e-3)


def kinds(methods):
    with tarfile.open(FIVE / "kinds.tar.xz") as archive:
        archive.extractall("work", filter="data")
    recipes = {
        "recipes.ncm_head": jaxcl.methods.er().replace(nearest_mean=True),
        "recipes.rar.repeats": 2,
        "recipes.ar1.si.weight": 1,
        "recipes.ar1.cwr.serve_consolidated": True,
    }
    usual = {"model.width": 4, "seeds": "0", "evaluation.ema": True, "methods": methods}
    return tiny(usual | recipes)


KINDS = json.loads((FIVE / "kinds.json").read_text())


@pytest.mark.filterwarnings("ignore:.*replays only")
def test_every_stored_kind_is_rebuilt_with_its_checkpoints_names_and_shapes():
    sweep = Sweep(kinds(list(KINDS)))
    stored = jaxcl.load("work")
    for record in stored._records:
        experiment = sweep.experiment(record.id)
        rebuilt = restored(stored.config, record.method, {}, None, "").recipes[record.method]
        assert rebuilt == method_named(sweep.config.recipes, record.method)
        arrays = checkpoints.read(
            stored.workdir / "checkpoints" / record.method / record.checkpoint
        )
        state = named(experiment.state_shapes)
        for name, leaf in state.items():
            found = stored_leaf(arrays, name)
            assert (found.shape[1:], found.dtype) == (leaf.shape, leaf.dtype)
        assert arrays.keys() <= state.keys()


@pytest.mark.filterwarnings("ignore:.*(replays only|not among the methods)")
@pytest.mark.parametrize("method", KINDS)
@pytest.mark.slow
def test_every_stored_kind_resumes(method):
    results = run(kinds(method))
    np.testing.assert_allclose(results.trace(method).loss, KINDS[method]["loss"], 1e-3, 1e-5)
    # The release gave the moving average the student's class means, which was a fault.
    models = 1 if method == "ncm_head" else 2
    aaa = [row["aaa"] for row in results.rows]
    np.testing.assert_allclose(aaa[:models], KINDS[method]["aaa"][:models], rtol=1e-6)


def own_code():
    """The user's file, after renaming the two helpers that have the names of hooks."""
    with pytest.raises(jaxcl.InputError, match="If it is not meant as that hook, rename it"):
        jaxcl.load_config(FIVE / "own_code.py")
    code = (FIVE / "own_code.py").read_text()
    code = code.replace("transform_batch", "project").replace("eval_weights", "distance")
    Path("own_code.py").write_text(code)
    return jaxcl.load_config("own_code.py")


@pytest.mark.slow
def test_a_directory_with_a_users_code_keeps_its_name_and_resumes():
    shutil.copytree(FIVE / "own", "work")
    expected = json.loads((FIVE / "own.json").read_text())
    config = own_code()
    assert Sweep(config).default_workdir().name == expected["workdir"]
    results = run(config, accept_edits=True)
    for method, loss in expected["loss"].items():
        np.testing.assert_allclose(results.trace(method).loss, loss, rtol=1e-3)
    # A bias before a normalisation has only rounding for its gradient, which Adam magnifies. The
    # loss is blind to it, but evaluation is not: the release gives 0.57 or 0.63, by the CPU.
    accuracies = {row["method"]: row["acc"] for row in results.rows}
    assert accuracies == pytest.approx(expected["acc"], abs=0.1)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:The source code of (?!recipes.mine)")
def test_a_learner_and_a_model_with_a_users_code_open():
    expected, rows = json.loads((FIVE / "own.json").read_text()), load("digits").train
    config = own_code()
    learner = jaxcl.Learner.load(FIVE / "own_learner.safetensors", config=config)
    for model in learner, jaxcl.load_model(FIVE / "own_model", network=config.model.network):
        np.testing.assert_allclose(model.logits(rows.x[:4]), expected["logits"], atol=1e-4)
    observed = learner.observe_task(rows.x[rows.y == 3][:20], [3] * 20)
    np.testing.assert_allclose(observed.loss, expected["observed"], rtol=1e-3)


def test_default_work_directories_keep_their_names():
    assert Sweep(jaxcl.load_config("digits")).default_workdir().name == "digits-c810e689"
    swept = jaxcl.load_config("digits", {"sweep": {RATE: [0.1]}})
    assert Sweep(swept).default_workdir().name == "digits-sweep-defb9d89"
    own = jaxcl.load_config("digits", {"recipes.mine": jaxcl.methods.er(), "methods": "mine"})
    assert Sweep(own).default_workdir().name == "digits-c810e689"
    changed = jaxcl.load_config("digits", {"methods": "ar1", "recipes.ar1.cwr.rule": "once"})
    assert Sweep(changed).default_workdir().name != "digits-c810e689"
