"""Random images and weights, which cost as much to compute with as real ones."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from tools.accelerator.pieces import Site


def images(site: Site, classes: int, train: int, test: int) -> Path:
    """Shaped like CIFAR's, with so many of each class. A class is a pattern under noise."""
    file = site.work(f"images-{classes}-{train}-{test}.npz")
    if not file.exists():
        random = np.random.default_rng(0)
        arrays = dict[str, Any]()
        patterns = random.integers(128, size=(classes, 4, 4, 3), dtype=np.uint8)
        for split, count in ("train", train), ("test", test):
            y = np.arange(classes * count) % classes
            noise = random.integers(128, size=(len(y), 32, 32, 3), dtype=np.uint8)
            arrays |= {f"x_{split}": patterns[y].repeat(8, 1).repeat(8, 2) + noise, f"y_{split}": y}
        np.savez(partial := site.work("partial.npz"), **arrays)
        partial.replace(file)
    return file


def resnet18(site: Site) -> Path:
    """Named as in timm."""
    layers = [("conv1", "bn1", (64, 3, 7, 7))]
    for stage, width in enumerate((64, 128, 256, 512), 1):
        before = max(64, width // 2)
        for block, number in (0, 1), (0, 2), (1, 1), (1, 2):
            path = f"layer{stage}.{block}"
            inputs = before if (block, number) == (0, 1) else width
            layers.append((f"{path}.conv{number}", f"{path}.bn{number}", (width, inputs, 3, 3)))
        if before < width:
            path = f"layer{stage}.0.downsample"
            layers.append((f"{path}.0", f"{path}.1", (width, before, 1, 1)))
    random = np.random.default_rng(0)
    tensors = {}
    for convolution, norm, shape in layers:
        deviation = np.prod(shape[1:]) ** -0.5
        tensors[f"{convolution}.weight"] = random.normal(0, deviation, shape).astype(np.float32)
        for name, value in ("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1):
            tensors[f"{norm}.{name}"] = np.full(shape[0], value, np.float32)
    folder = site.work("resnet18")
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    about = {"pretrained_cfg": {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}}
    (folder / "config.json").write_text(json.dumps(about))
    return folder
