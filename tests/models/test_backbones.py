"""`peers.npz` has what timm 1.0.32 and pytorchcv 0.0.74 gave, in float64."""

import http.server
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import jax
import numpy as np
import pytest
from jax import lax
from safetensors.numpy import load_file, save_file

from jaxcl.config import Compute, Model
from jaxcl.errors import InputError
from jaxcl.models import pretrained
from jaxcl.models.backbones import convolve
from jaxcl.models.pretrained import hub
from jaxcl.prepare.blueprint import Blueprint
from jaxcl.prepare.model import complete, given_weights
from tests.models import peers
from tests.support import MODULE

CLASSIFIERS = "fc", "classifier", "output"


def load(model, source):
    return pretrained.load(Model(name=model, weights=str(source)), (), Path("data"))


def logits(model, source, tensors, cut):
    """Through the frozen layers and then the trained ones, with ImageNet's head on top."""
    (name,) = (name for name in CLASSIFIERS if f"{name}.weight" in tensors)
    x, loaded = peers.images(), load(model, source)
    settings = Model(name=model, weights=str(source), latent_layer=cut)
    blueprint = complete(
        Blueprint(settings, Compute(), x.shape[1:], "uint8", (0,), (1,), 1000), loaded
    )
    given, head = (
        given_weights(blueprint, loaded),
        {"head": {"kernel": tensors[f"{name}.weight"].T}},
    )
    latents = jax.jit(blueprint.encoder.encode)(given.encoder, x)
    upper = given.initial.replace(params=given.initial.params | head)
    return jax.jit(blueprint.network.predict)(upper, latents) + tensors[f"{name}.bias"]


@pytest.mark.parametrize(("peer", "cut"), list(zip(peers.MODELS, (8, 19, 22), strict=True)))
def test_random_weights_give_the_peers_logits(peer, cut):
    tensors = peers.write_random(peer, "w.safetensors")
    ours = logits(peers.MODELS[peer], "w.safetensors", tensors, cut)
    expected = np.load(peers.RECORDED)[peer]
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-4)
    assert abs(expected[0] - expected[1]).max() > 0.1  # The image has reached the output.


@pytest.mark.slow
def test_real_weights_by_name_give_timms_logits(real_weights):
    tensors = load_file(hub.locate(real_weights, Path("data"))[0])
    ours = logits("resnet18", real_weights, tensors, 6)
    np.testing.assert_allclose(ours, np.load(peers.RECORDED)["real"], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("size", "window", "stride", "groups"),
    [((3, 3), 3, 1, 1), ((1, 2), 3, 1, 1), ((7, 6), 3, 2, 1), ((9, 8), 1, 2, 1), ((7, 6), 3, 2, 4)],
)
def test_the_cpus_convolutions_and_their_gradients_are_xlas(size, window, stride, groups):
    random = np.random.default_rng(0)
    x = random.normal(size=(2, *size, 4)).astype("f4")
    kernel = random.normal(size=(window, window, 4 // groups, 4)).astype("f4")
    options = {"feature_group_count": groups, "dimension_numbers": ("NHWC", "HWIO", "NHWC")}

    def outcome(function):
        def loss(x, kernel):
            y = function(x, kernel, (stride,) * 2, [(window // 2,) * 2] * 2, **options)
            return jax.numpy.sin(y).sum(), y

        return jax.tree.leaves(jax.jit(jax.grad(loss, (0, 1), has_aux=True))(x, kernel))

    for a, b in zip(outcome(convolve), outcome(lax.conv_general_dilated), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4)


def test_a_folder_brings_its_preprocessing_and_half_precision_is_read():
    Path("data/mine").mkdir(parents=True)
    tensors = peers.write_random("timm_mobilenet", "w.safetensors")
    halved = {name: tensor.astype("f2") for name, tensor in tensors.items()}
    save_file(halved, "data/mine/model.safetensors")
    about = {"pretrained_cfg": {"mean": [0.2, 0.4, 0.6], "std": [1, 1, 0.2]}}
    Path("data/mine/config.json").write_text(json.dumps(about), "utf-8-sig")
    weights, bare = load("mobilenet_v1", "mine"), load("mobilenet_v1", "w.safetensors")
    np.testing.assert_allclose(weights.normalisation, [(51, 102, 153), (255, 255, 51)])
    for a, b in zip(*map(jax.tree.leaves, (weights.weights, bare.weights)), strict=True):
        np.testing.assert_array_equal(a, b.astype("f2"))
    assert weights.fingerprint != bare.fingerprint


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"conv_stem.weight": np.zeros((16, 3, 3, 3))}, r"conv_stem.weight has shape \[16, .*\[32"),
        ({"blocks.2.1.bn2.bias": None}, "has no tensor blocks.2.1.bn2.bias"),
        ({"conv_head.weight": np.zeros(1)}, "conv_head.weight, which mobilenet_v1 has not"),
        ({"bn1.running_var": -np.ones(32)}, "bn1.running_var has impossible values"),
        ({"bn1.bias": np.full(32, np.nan)}, "bn1.bias has impossible values"),
        ({"bn1.bias": np.zeros(32, "i1")}, "bn1.bias is of type I8"),
        ({"blocks.0.0.conv_dw.weight": None}, "not named as in timm or pytorchcv"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_tensors_are_named_with_their_file(change, message):
    tensors = peers.write_random("timm_mobilenet", "w.safetensors") | change
    save_file({name: a for name, a in tensors.items() if a is not None}, "w.safetensors")
    with pytest.raises(InputError, match=f"w.safetensors.*{message}"):
        load("mobilenet_v1", "w.safetensors")


def test_wrong_files_are_named():
    peers.write_random("timm_mobilenet", "w.safetensors")
    Path("cut.safetensors").write_bytes(Path("w.safetensors").read_bytes()[:-9])
    Path("empty").mkdir()
    for source, message in {
        "w.safetensors": "holds a mobilenet_v1, and model.name is resnet18",
        "cut.safetensors": "cut.safetensors is damaged",
        "models/w.safetensors": "there is nothing at",
        "w.pth": "convert_pytorchcv.py",
        "empty": "which has no model.safetensors",
        "nobody/nothing": "JAXCL_OFFLINE forbids a download",
    }.items():
        with pytest.raises(InputError, match=message):
            load("resnet18", source)


@pytest.mark.slow
def test_a_hub_that_refuses_exits_2():
    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(403)

        do_GET = do_HEAD

    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        changes = {"HF_ENDPOINT": address, "HF_HUB_CACHE": "hub", "JAXCL_OFFLINE": "0"}
        done = subprocess.run(
            [*MODULE, "--config", "core50"],
            env=os.environ | changes,
            capture_output=True,
            text=True,
        )
        server.shutdown()
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert "config.json of timm/mobilenetv1_100.ra4_e3600_r224_in1k" in done.stderr
    assert "answered 403" in done.stderr and "name a folder" in done.stderr


def test_the_converter_keeps_every_tensor():
    torch = pytest.importorskip("torch", reason="only the converter needs PyTorch")
    tensors = peers.write_random("pytorchcv_mobilenet", "expected.safetensors")
    state = {name: torch.tensor(tensor) for name, tensor in tensors.items()}
    torch.save(state, "w.pth", _use_new_zipfile_serialization=False)
    tool = Path(__file__).parents[2] / "tools" / "convert_pytorchcv.py"
    subprocess.run([sys.executable, tool, "w.safetensors", "--source", "w.pth"], check=True)
    ours, expected = (load("mobilenet_v1", f"{name}.safetensors") for name in ("w", "expected"))
    assert ours.fingerprint == expected.fingerprint
