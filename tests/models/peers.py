"""Seeded weights and images, on which `tools/record_peers.py` has run timm and pytorchcv."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

RECORDED = Path(__file__).with_name("peers.npz")
REAL = "timm/resnet18.a1_in1k"
MODELS = {
    "timm_resnet18": "resnet18",
    "timm_mobilenet": "mobilenet_v1",
    "pytorchcv_mobilenet": "mobilenet_v1",
}


def images():
    """Blocks of colour with noise. The odd sizes reach each layer's padding."""
    random = np.random.default_rng(0)
    blocks = random.integers(200, size=(2, 5, 5, 3)).repeat(20, 1).repeat(20, 2)[:, :99, :84]
    return (blocks + random.integers(56, size=blocks.shape)).astype(np.uint8)


def random_tensors(shapes):
    """Scaled so that the last layers still depend on the image, and some activations pass 6."""
    random, tensors = np.random.default_rng(0), {}
    gain = 10 if "fc.weight" in shapes else 24  # A ResNet's shortcuts add to the variance.
    for name, shape in shapes.items():
        values = random.random(shape, np.float32) - np.float32(0.5)
        if len(shape) > 1:
            values *= np.sqrt(gain / np.prod(shape[1:]))
        elif name.endswith(("running_var", "weight")):
            values += 1
        tensors[name] = np.asarray(values, np.float32)
    return tensors


def write_random(peer, path):
    """Named and shaped as the peer's own model has them."""
    with np.load(RECORDED) as recorded:
        tensors = random_tensors(json.loads(recorded[f"{peer}_shapes"].item()))
    save_file(tensors, path)
    return tensors
