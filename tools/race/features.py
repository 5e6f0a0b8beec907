"""Time a frozen ViT's features of small images, in jaxcl and in timm, both in float32.

    python -m tools.race.features --peers ../peers/bin/python    # with timm installed there

They take turns in new processes. jaxcl's time includes resizing and writing its cache, and timm's
does not. timm takes the best of a few batch sizes.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

_MODELS = "timm/vit_base_patch16_224.augreg_in21k", "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"


def with_jaxcl(name: str, count: int) -> float:
    _seconds_to_cache(name, 32)  # Compiles.
    return _seconds_to_cache(name, count) / count


def _seconds_to_cache(name: str, count: int) -> float:
    import jaxcl
    from jaxcl.prepare.sweep import Sweep

    x = np.random.default_rng(0).integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
    y = np.arange(count) % 2
    test = count // 2
    source = {"x_train": x[test:], "y_train": y[test:], "x_test": x[:test], "y_test": y[:test]}
    changes = {"data.source": source, "model.weights": name, "stream.tasks": 1}
    sweep = Sweep(jaxcl.load_config("cifar100_vit", changes))
    latents = sweep.experiment(sweep.runs[0]).model.latents
    began = time.perf_counter()
    assert latents is not None
    latents.compute()
    return time.perf_counter() - began


def with_timm(name: str, count: int) -> float:
    import timm
    import torch

    model = timm.create_model(name.removeprefix("timm/"), pretrained=True, num_classes=0).eval()
    with torch.inference_mode():
        batches = (torch.rand(size, 3, 224, 224) for size in (4, 8, 16))
        return min(_seconds_an_image(model, x, count // 4) for x in batches)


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
    parser.add_argument("--peers", metavar="PYTHON", default=sys.executable)
    parser.add_argument("--models", nargs="+", default=_MODELS)
    parser.add_argument("--images", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--as", dest="contender", choices=("jaxcl", "timm"), help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.contender:
        timed = with_jaxcl if args.contender == "jaxcl" else with_timm
        print(json.dumps({"seconds": timed(args.models[0], args.images)}))
        return
    from tools.race.processes import child

    pythons = {"jaxcl": sys.executable, "timm": args.peers}
    for name in args.models:
        flags = "--models", name, "--images", args.images
        rounds = [
            [
                1000 * child(python, "features", "--as", who, *flags)["seconds"]
                for who, python in pythons.items()
            ]
            for _ in range(args.repeats)
        ]
        for who, times in zip(pythons, zip(*rounds, strict=True), strict=True):
            median = statistics.median(times)
            spread = f"{min(times):.1f} to {max(times):.1f}"
            print(f"{name}, {who}: {median:.1f} ms an image ({spread})", flush=True)


if __name__ == "__main__":
    main()
