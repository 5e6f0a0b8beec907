"""Record small ViTs as timm saves them, and the features that timm gives once it loads them again.

pip install timm
python -m tools.record_timm
"""

import importlib
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image

peers: Any = importlib.import_module("tests.models.peers")


def features(folder: str) -> np.ndarray:
    """Compute them from the raw images, in float64, so that only jaxcl's rounding is left."""
    model: Any = timm.create_model(f"local-dir:{folder}", pretrained=True).double().eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    x = torch.stack([prepare(Image.fromarray(image)) for image in peers.images()])
    with torch.no_grad():
        return model.forward_head(model.forward_features(x.double()), pre_logits=True).numpy()


def main() -> None:
    recorded: dict[str, Any] = {}
    for name, (architecture, arguments) in (peers.TIMM_PLAIN | peers.TIMM_OTHER).items():
        model = timm.create_model(architecture, **arguments)
        shapes = {key: list(tensor.shape) for key, tensor in model.state_dict().items()}
        model.load_state_dict({k: torch.tensor(v) for k, v in peers.random_tensors(shapes).items()})
        larger = {"input_size": (3, 48, 48)} if name == "dynamic" else None
        with tempfile.TemporaryDirectory() as folder:
            timm.models.save_for_hf(model, folder, safe_serialization=True, data_config=larger)
            recorded[name] = features(folder)
            recorded[f"{name}_config"] = Path(folder, "config.json").read_text()
        recorded[f"{name}_shapes"] = json.dumps(shapes)
    np.savez_compressed(peers.SAVED_BY_TIMM, **recorded)


if __name__ == "__main__":
    main()
