"""Record what timm and pytorchcv compute, so that the tests compare with them without PyTorch.

pip install timm pytorchcv
python -m tools.record_peers
"""

import importlib
import json
from typing import Any

import numpy as np
import timm
import torch
from pytorchcv.model_provider import get_model

peers: Any = importlib.import_module("tests.models.peers")


def logits(model: Any, mean: Any, std: Any) -> np.ndarray:
    """Record in float64, so that only jaxcl's rounding is left."""
    x = (peers.images() / 255 - mean) / std
    with torch.no_grad():
        return model.double().eval()(torch.tensor(x).permute(0, 3, 1, 2)).numpy()


def main() -> None:
    resnet = timm.create_model(peers.REAL.removeprefix("timm/"), pretrained=True)
    mobilenet = timm.create_model("mobilenetv1_100.ra4_e3600_r224_in1k")
    theirs = get_model("mobilenet_w1")
    theirs.features.final_pool = torch.nn.AdaptiveAvgPool2d(1)  # Its own is for 224 pixels alone.
    imagenet = resnet.pretrained_cfg["mean"], resnet.pretrained_cfg["std"]
    inception = mobilenet.pretrained_cfg["mean"], mobilenet.pretrained_cfg["std"]
    recorded: dict[str, Any] = {"real": logits(resnet, *imagenet)}
    models = (resnet, imagenet), (mobilenet, inception), (theirs, imagenet)
    for name, (model, preprocessing) in zip(peers.MODELS, models, strict=True):
        shapes = {key: list(tensor.shape) for key, tensor in model.state_dict().items()}
        model.load_state_dict({k: torch.tensor(v) for k, v in peers.random_tensors(shapes).items()})
        recorded |= {name: logits(model, *preprocessing), f"{name}_shapes": json.dumps(shapes)}
    np.savez_compressed(peers.RECORDED, **recorded)


if __name__ == "__main__":
    main()
