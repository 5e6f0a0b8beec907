"""Time a frozen network's latents or features on a CPU, in jaxcl and in timm.

    python -m tools.race.features --peers ../peers/bin/python    # with timm installed there

They take turns in new processes. jaxcl's time includes normalising, writing its cache and, for a
ViT, resizing CIFAR's images. timm's does not. timm takes the best of a few batch sizes, with
channels last and normalisation folded.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tools.race.plan import answer


class Encoder(NamedTuple):
    weights: str | None  # None is a MobileNet at random.
    side: int
    images: int


_LATENT_LAYER = 19
_ENCODERS = {
    "vit_base": Encoder("timm/vit_base_patch16_224.augreg_in21k", 224, 64),
    "vit_tiny": Encoder("timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", 224, 256),
    "mobilenet": Encoder(None, 128, 2048),
}


def with_jaxcl(encoder: Encoder, dtype: str) -> float:
    from tools.race.works import random_mobilenet

    with tempfile.TemporaryDirectory() as folder:
        changes: dict[str, Any] = {"model.weights": encoder.weights, "compute.dtype": dtype}
        if encoder.weights is None:
            changes |= {"model.name": "mobilenet_v1", "model.latent_layer": _LATENT_LAYER}
            changes |= {"model.tuning": "all", "model.crop": None, **random_mobilenet(Path(folder))}
        side = 32 if encoder.weights else encoder.side  # CORe50's images have their size.
        _seconds_to_cache(changes, 64, side, seed=0)  # Compiles.
        return _seconds_to_cache(changes, encoder.images, side, seed=1) / encoder.images


def _seconds_to_cache(changes: dict[str, Any], count: int, side: int, seed: int) -> float:
    import jaxcl
    from jaxcl.prepare.sweep import Sweep

    x = np.random.default_rng(seed).integers(256, size=(count, side, side, 3), dtype=np.uint8)
    y = np.arange(count) % 2
    test = count // 2
    source = {"x_train": x[test:], "y_train": y[test:], "x_test": x[:test], "y_test": y[:test]}
    stream = {"stream.tasks": 1, "evaluation.probe": "test", "evaluation.probe_per_class": 1}
    overrides = changes | stream | {"data.source": source, "methods": "finetune"}
    sweep = Sweep(jaxcl.load_config("cifar100_vit", overrides))
    latents = sweep.experiment(sweep.runs[0]).model.latents
    began = time.perf_counter()
    assert latents is not None
    latents.compute()
    return time.perf_counter() - began


def with_timm(encoder: Encoder, dtype: str) -> float:
    import timm
    import torch

    from tools.race import pytorch

    if encoder.weights is None:
        layers = pytorch.mobilenet()[: 1 + _LATENT_LAYER]
        model = pytorch.folded(torch.nn.Sequential(*layers).eval())
    else:
        name = encoder.weights.removeprefix("timm/")
        model = timm.create_model(name, pretrained=True, num_classes=0).eval()
    shapes = ((rows, encoder.side, encoder.side, 3) for rows in (2, 4, 8, 16))
    batches = (torch.rand(shape).permute(0, 3, 1, 2) for shape in shapes)
    with torch.inference_mode(), pytorch.autocast(dtype == "bfloat16"):
        return min(_seconds_an_image(model, x, encoder.images // 4) for x in batches)


def _seconds_an_image(model: Callable[[Any], Any], x: Any, count: int) -> float:
    model(x)
    began = time.perf_counter()
    calls = max(1, count // len(x))
    for _ in range(calls):
        model(x)
    return (time.perf_counter() - began) / (calls * len(x))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    flag = parser.add_argument
    flag("--peers", metavar="PYTHON", default=sys.executable)
    flag("--models", nargs="+", choices=_ENCODERS, default=_ENCODERS)
    flag("--dtype", choices=("float32", "bfloat16"), default="float32")
    flag("--repeats", type=int, default=3)
    flag("--as", dest="contender", choices=("jaxcl", "timm"), help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.contender:
        timed = with_jaxcl if args.contender == "jaxcl" else with_timm
        answer(seconds=timed(_ENCODERS[args.models[0]], args.dtype))
        return
    from tools.race.processes import child

    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    pythons = {"jaxcl": sys.executable, "timm": args.peers}
    for name in args.models:
        flags = "--models", name, "--dtype", args.dtype
        rounds = [
            [
                1000 * child(python, "features", "--as", who, *flags)["seconds"]
                for who, python in pythons.items()
            ]
            for _ in range(args.repeats)
        ]
        for who, times in zip(pythons, zip(*rounds, strict=True), strict=True):
            median = statistics.median(times)
            spread = f"{min(times):.3g} to {max(times):.3g}"
            print(f"{name}, {who}: {median:.3g} ms an image ({spread})", flush=True)


if __name__ == "__main__":
    main()
