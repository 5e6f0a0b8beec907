"""The size at which image files are decoded for a pretrained network."""

import json
from pathlib import Path

import numpy as np
import pytest
from flax import nnx
from PIL import Image
from safetensors.numpy import save_file

import jaxcl
from jaxcl.config import Axis
from jaxcl.errors import InputError
from jaxcl.prepare.sweep import Sweep
from tests.models import peers
from tests.support import prepare, run, tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*(resized|for itself)")

VIT = {"model.name": "vit", "model.weights": "w", "model.image_size": 80}
RESNET = {"model.name": "resnet18", "model.weights": "resnet"}


def photographs(side):
    random, paths = np.random.default_rng(0), []
    for row, split in enumerate(["train"] * 12 + ["test"] * 2):
        path = Path("photos", split, "ab"[row % 2], f"{row}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(side, side, 3), dtype=np.uint8)).save(path)
        paths.append(path)
    return paths


def config(changes):
    peers.write_miniature("vit", "w")
    data = {"data.source": "./photos", "data.classes": None, "data.train_per_class": None}
    own = {"model.width": None, "stream.tasks": 2, "evaluation.probe_per_class": 1}
    return tiny(data | own | {"methods": "ncm", "seeds": "0"} | changes)


@pytest.mark.parametrize(
    ("changes", "files", "decoded"),
    [
        (VIT, 150, 80),
        (VIT | {"model.crop": 0.8}, 150, 100),
        (VIT | {"model.weights": "dinov2", "model.image_size": None}, 150, 37),
        (VIT | {"data.image_size": 20}, 150, 20),
        (VIT, 32, 32),
        (RESNET, 200, 160),
        (RESNET | {"model.image_size": 96}, 200, 96),
        (RESNET, 32, 32),
    ],
)
def test_a_run_and_a_learner_decode_at_the_networks_side(changes, files, decoded):
    paths = photographs(files)
    peers.write_miniature("dinov2", "dinov2")
    if changes["model.name"] == "resnet18":
        Path("resnet").mkdir()
        peers.write_random("timm_resnet18", "resnet/model.safetensors")
        about = {"mean": [0.5] * 3, "std": [0.5] * 3, "input_size": [3, 160, 160]}
        Path("resnet/config.json").write_text(json.dumps({"pretrained_cfg": about}))
    shape = decoded, decoded, 3
    assert prepare(config(changes)).model.inputs.shape[1:] == shape
    assert jaxcl.Algorithm(paths, 2, "ncm", config(changes))._setup.blueprint.shape == shape


class Pooled(nnx.Module):
    def __init__(self, classes, rngs):
        self.body = nnx.Linear(3, 4, use_bias=False, rngs=rngs)
        self.head = nnx.Linear(4, classes, rngs=rngs)

    def __call__(self, x):
        features = self.body(x).mean((1, 2))
        return self.head(features), features


def test_the_users_weights_need_their_side():
    paths = photographs(150)
    save_file({"body.kernel": np.ones((3, 4), "f4")}, "own.safetensors")
    own = {"model.network": Pooled, "model.weights": "own.safetensors"}
    own |= {"model.mean": 0, "model.std": 1}
    with pytest.raises(InputError, match=r"Set model\.image_size to"):
        run(config(own))
    with pytest.raises(InputError, match=r"Set model\.image_size to"):
        jaxcl.Learner(paths, 2, "ncm", config(own))
    experiment = prepare(config(own | {"model.image_size": 96}))
    assert experiment.doubt is None and experiment.model.inputs.shape[1:] == (96, 96, 3)


@pytest.mark.slow
def test_each_model_of_a_sweep_has_its_own_side_in_its_run_and_its_export():
    paths = photographs(150)
    run(config(VIT))
    swept = config(VIT | {"sweep": [Axis({"model.image_size": (80, 16)})]})
    sweep = Sweep(swept)
    assert [sweep.experiment(each).model.inputs.shape[1] for each in sweep.runs] == [80, 16]
    run(swept)
    for side in 80, 16:
        learner = jaxcl.Learner.from_run("work", where={"model.image_size": side})
        assert learner._setup.blueprint.shape == (side, side, 3)
    Image.new("RGB", (150, 150)).save(paths[0])
    with pytest.raises(InputError, match="another experiment"):
        run(swept)


@pytest.mark.slow
def test_a_directory_whose_photographs_had_64_pixels_resumes_with_that_size():
    photographs(150)
    probe = VIT | {"methods": "er", "model.tuning": "head"}
    at_64 = config(probe | {"data.image_size": 64})
    run(at_64, stop_after=1)
    stored = json.loads(Path("work/config.json").read_text())
    stored["data"]["image_size"] = None  # As format 6 has it, where 64 was the default.
    stored["swept_data_fingerprints"] = {}
    Path("work/config.json").write_text(json.dumps(stored | {"first_format": 6}))
    with pytest.raises(InputError, match=r"another experiment.*--config\.data\.image_size"):
        run(config(probe))
    np.testing.assert_array_equal(run(at_64).trace().loss, run(at_64, "whole").trace().loss)
