import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxcl
from jaxcl.main import main
from tests.models import peers
from tests.support import REPLAY_ALL, example, files, load, run, tiny

DIGITS = load("digits", classes=6, train_per_class=25)
TEST = DIGITS.test


def by_class(predicted, y=TEST.y):
    return np.bincount(y, predicted == y) / np.bincount(y)


@pytest.mark.slow
def test_a_new_process_gets_the_runs_test_accuracy_with_jaxcl_and_without():
    trace = run(tiny({"methods": "stable", "stream.online": True})).trace(seed=1)
    assert main(["export", "work", "--seed=1", "--out=model"]) == 0
    assert b"network.py" not in Path("model/model.jax").read_bytes()
    shutil.rmtree("work")
    np.save("x.npy", TEST.x[:])
    script = [
        "import json, sys, numpy",
        "images = numpy.load('x.npy')",
        "print = lambda a: sys.stdout.write(json.dumps(a.tolist()) + '\\n')",
        example("serving.md", 2),
        "assert not {'jaxcl', 'flax'} & set(sys.modules)",
        example("serving.md", 1),
    ]
    printed = subprocess.check_output([sys.executable, "-c", "\n".join(script)], text=True)
    accuracies = [by_class(np.array(json.loads(line))) for line in printed.splitlines()]
    np.testing.assert_allclose(accuracies, [trace.test_class_accuracy[-1]] * 2)


@pytest.mark.slow
def test_each_model_of_each_point_of_a_sweep():
    rate = "optimizer.learning_rate"
    swept = {"recipes.er.nearest_mean": True, "sweep": {rate: [0.05, 0.2]}, "seeds": "0"}
    results, found = run(tiny(REPLAY_ALL | swept)), set()
    for value, model in (0.05, "student"), (0.2, "student"), (0.2, "ema"):
        out = f"{model}{value}"
        assert (
            main(["export", "work", f"--where={rate}={value}", "--model", model, "--out", out]) == 0
        )
        expected = results.trace(model=model, where={rate: value}).test_class_accuracy[-1]
        np.testing.assert_allclose(by_class(jaxcl.load_model(out).predict(TEST.x[:])), expected)
        found.add(expected.tobytes())
    assert len(found) == 3


@pytest.mark.filterwarnings("ignore:.*replays only")
@pytest.mark.slow
def test_a_run_on_latents_is_exported_and_continued_with_its_backbone():
    peers.write_random("pytorchcv_mobilenet", "w.safetensors")
    frozen = {"model.name": "mobilenet_v1", "model.weights": "w.safetensors", "model.width": None}
    config = tiny(frozen | {"model.latent_layer": 26, "methods": "ar1", "seeds": "0"})
    expected = run(config).trace().test_class_accuracy[-1]
    assert main(["export", "work", "--out=model"]) == 0
    jaxcl.Learner.from_run("work").save("learner")
    Path("w.safetensors").unlink()
    model, learner = jaxcl.load_model("model"), jaxcl.Learner.load("learner")
    np.testing.assert_allclose(by_class(model.predict(TEST.x[:])), expected)
    program = jax.export.deserialize(Path("model/model.jax").read_bytes())
    for logits in program.call(TEST.x[:3]), learner.logits(TEST.x[:3]):
        np.testing.assert_allclose(logits, model.logits(TEST.x[:3]), rtol=1e-3, atol=1e-5)
    assert np.isfinite(learner.observe_task(TEST.x[:3], TEST.y[:3]).loss).all()


def test_a_run_of_the_first_format_is_exported():
    folder = str(Path(__file__).parents[1] / "formats" / "1" / "mlp")
    assert main(["export", folder, "--method=er_ed", "--seed=0", "--model=ema", "--out=m"]) == 0
    expected = jaxcl.load(folder).trace("er_ed", 0, "ema").test_class_accuracy[-1]
    np.testing.assert_allclose(by_class(jaxcl.load_model("m").predict(TEST.x[:])), expected)


def test_what_cannot_be_exported_is_named_and_nothing_is_replaced(capsys):
    def refused(*flags):
        assert main(["export", "work", "--out=model", *flags]) == 2
        return capsys.readouterr().err

    assert "not a work directory" in refused()
    run(tiny(), stop_after=3)
    assert "Seed 0 of er is unfinished" in refused("--seed=0")
    run(tiny())
    assert "2 runs in" in refused()
    assert "no moving average" in refused("--seed=0", "--model=ema")
    assert "FIELD=VALUE" in refused("--where=memory.size")
    assert not Path("model").exists()
    assert main(["export", "work", "--seed=0", "--out=model"]) == 0
    before = files("model")
    assert "already has a model" in refused("--seed=1") and files("model") == before
    shutil.rmtree("work/checkpoints")
    assert "is damaged" in refused("--seed=1")


def test_a_newer_format_is_refused_by_its_number(monkeypatch):
    run(tiny())
    with monkeypatch.context() as future:
        future.setattr("jaxcl.storage.bundles.FORMAT_VERSION", 99)
        assert main(["export", "work", "--seed=0", "--out=model"]) == 0
    with pytest.raises(jaxcl.InputError, match="format version 99"):
        jaxcl.load_model("model")
