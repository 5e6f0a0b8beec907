"""`peers_features.npz` has what timm 1.0.32 and transformers 5.27.1 gave, from the raw images."""

import json
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

import jaxcl
from jaxcl.config import Config, Model
from jaxcl.errors import InputError
from jaxcl.main import main
from jaxcl.models.resizing import Resize
from jaxcl.prepare.latent_cache import encode
from jaxcl.serving.standalone import Standalone
from tests.models import peers
from tests.support import TINY_FLAGS, prepare, tiny


def features(**fields):
    x, config = peers.images(), Config(model=Model(**fields))
    setup = Standalone.for_sample(x, 2, "ncm", config, 0)
    return encode(setup.blueprint.encoder, setup.encoder, x)


@pytest.mark.parametrize("size", [32, 48])
@pytest.mark.parametrize("name", peers.MINIATURES)
def test_a_miniature_gives_the_features_of_transformers(name, size):
    ours = features(name="vit", weights=peers.write_miniature(name, "w"), image_size=size)
    expected = np.load(peers.FEATURES)[f"{name} {size}"]
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-3)
    assert abs(expected[0] - expected[1]).max() > 0.05  # The image has reached the output.


@pytest.mark.parametrize("which", [1, 2])
@pytest.mark.parametrize("name", peers.PUBLISHED)
@pytest.mark.slow
def test_real_weights_by_name_give_their_publishers_features(name, which, downloaded):
    if name != peers.TINY_VIT and not os.environ.get("JAXCL_TEST_LARGE"):
        pytest.skip("JAXCL_TEST_LARGE=1 downloads 900 MB of weights")
    network, size = peers.PUBLISHED[name][0], peers.PUBLISHED[name][which]
    given = None if network == "vit" and which == 1 else size  # The first is the checkpoint's own.
    ours = features(name=network, weights=downloaded(name), image_size=given)
    expected = np.load(peers.FEATURES)[f"{name.replace('/', ' ')} {size}"]
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [20, 130])
def test_resizing_is_pillows(interpolation, size):
    x, way = peers.images(), Image.Resampling[interpolation.upper()]
    ours = jax.jit(Resize(size, None, interpolation).apply)(x.astype(np.float32))
    np.testing.assert_array_equal(ours, [Image.fromarray(a).resize((size, size), way) for a in x])


VIT = {"model.name": "vit", "model.weights": "w", "model.width": None}
NORM = "layernorm.weight"


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({NORM: None}, {}, "has no tensor norm.weight. Set model.weights"),
        ({NORM: np.ones(5, "f4")}, {}, r"has shape \[5\], not \[32\]"),
        ({"embeddings.register_tokens": np.ones(1, "f4")}, {}, "has the tensor register_tokens"),
        ({"embeddings.position_embeddings": None}, {}, "is no vision transformer"),
        ({}, {"hidden_act": "quick_gelu"}, "has hidden_act=quick_gelu"),
        ({}, {"architecture": "vit_base_patch16_clip_quickgelu_224"}, "has the architecture"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_kind_of_checkpoint_is_refused(tensors, config, message):
    peers.write_miniature("dinov2", "w")
    changed = load_file("w/model.safetensors") | tensors
    save_file({name: a for name, a in changed.items() if a is not None}, "w/model.safetensors")
    Path("w/config.json").write_text(json.dumps(peers.MINIATURES["dinov2"][0] | config))
    with pytest.raises(InputError, match=message):
        prepare(tiny(VIT))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.name": "resnet18"}, "holds a vit, and model.name is resnet18"),
        ({"model.weights": None}, "takes its size from a checkpoint"),
        ({"model.latent_layer": 3}, "has the layers 0 to 2"),
        ({"model.frozen": 2, "methods": "lora"}, "none is left for lora"),
        ({"model.frozen": "layers", "methods": "lora"}, "none is left for lora"),
        ({"model.std": 58}, "Divide them by 255"),
        ({"model.frozen": "layers.7"}, "model.frozen names layers.7"),
        ({"model.mean": "0.5,0.5"}, "model.mean has 2 numbers"),
        ({"model.prompts_used": 11}, "cannot be above model.prompts"),
        ({"methods": "ncm", "augmentation.flip": True}, "encoded only once"),
        ({"methods": "l2p", "stream.online": True}, "l2p needs task boundaries"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_settings_that_do_not_suit_it_are_refused(changes, message):
    peers.write_miniature("vit", "w")
    with pytest.raises(jaxcl.InputError, match=message):
        prepare(tiny(VIT | changes))


def test_a_size_that_the_patches_do_not_divide_exits_2(capsys):
    peers.write_miniature("vit", "w")
    flags = [f"--config.{key}={value}" for key, value in (VIT | {"model.image_size": 30}).items()]
    assert main(["run", *TINY_FLAGS, *flags]) == 2
    assert "patches of 8 pixels do not divide. Set it to 24 or 32." in capsys.readouterr().err
