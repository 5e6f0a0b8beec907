"""Record the features that timm and transformers compute, each with its own preprocessing.

pip install timm transformers
python -m tools.record_features
"""

import importlib
import json
import tempfile
from typing import Any

import numpy as np
import timm
import torch
import transformers
from PIL import Image
from safetensors.numpy import load_file

peers: Any = importlib.import_module("tests.models.peers")
IMAGES = [Image.fromarray(image) for image in peers.images()]


def by_timm(name: str, size: int) -> np.ndarray:
    options = {"img_size": size} if "vit" in name else {}
    model = timm.create_model(name.removeprefix("timm/"), pretrained=True, num_classes=0, **options)
    about = timm.data.resolve_model_data_config(model) | {"input_size": (3, size, size)}
    if "vit" not in name:  # jaxcl gives a convolutional network the whole image.
        about |= {"crop_pct": 1.0, "crop_mode": "squash"}
    prepare = timm.data.create_transform(**about)
    return model.eval()(torch.stack([prepare(image) for image in IMAGES])).numpy()


def by_transformers(name: str, size: int) -> np.ndarray:
    model = transformers.AutoModel.from_pretrained(name)
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    square = {"height": size, "width": size}
    options: dict[str, Any] = {"size": square}
    if getattr(processor, "do_center_crop", None):
        scaled = processor.size["shortest_edge"] * size // processor.crop_size["height"]
        options = {"size": {"shortest_edge": scaled}, "crop_size": square}
    x = processor(IMAGES, return_tensors="pt", **options)["pixel_values"]
    extra = {"interpolate_pos_encoding": True} if model.config.model_type == "vit" else {}
    return model.eval()(x, **extra).last_hidden_state[:, 0].numpy()


@torch.no_grad()
def main() -> None:
    recorded: dict[str, Any] = {}
    for name, (_, *sizes) in peers.PUBLISHED.items():
        peer = by_timm if name.startswith("timm/") else by_transformers
        recorded |= {f"{name.replace('/', ' ')} {size}": peer(name, size) for size in sizes}
    for name, (config, _) in peers.MINIATURES.items():
        with tempfile.TemporaryDirectory() as folder:
            built = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**config))
            built.save_pretrained(folder)
            shapes = {k: a.shape for k, a in load_file(f"{folder}/model.safetensors").items()}
            peers.write_miniature(name, folder, shapes)
            recorded |= {f"{name} {size}": by_transformers(folder, size) for size in (32, 48)}
        recorded[f"{name}_shapes"] = json.dumps(shapes)
    np.savez_compressed(peers.FEATURES, **recorded)


if __name__ == "__main__":
    main()
