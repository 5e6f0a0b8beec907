"""Seeded weights and images, on which the scripts `tools/record_*.py` have run the peers."""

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


FEATURES = Path(__file__).with_name("peers_features.npz")
TINY_VIT = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
PUBLISHED = {  # Each with its network and two image sizes.
    TINY_VIT: ("vit", 224, 96),
    "timm/vit_base_patch16_224.augreg_in21k": ("vit", 224, 96),
    "google/vit-base-patch16-224": ("vit", 224, 256),
    "facebook/dinov2-small": ("vit", 224, 112),
    "timm/resnet50.a1_in1k": ("resnet50", 224, 112),
}
_SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "hidden_act": "gelu"}
MINIATURES = {  # In transformers' layout: config.json, and preprocessor_config.json.
    "vit": (
        _SMALL | {"model_type": "vit", "intermediate_size": 128, "patch_size": 8, "image_size": 32},
        {"image_processor_type": "ViTImageProcessor", "size": 32, "resample": 2},
    ),
    "dinov2": (
        _SMALL | {"model_type": "dinov2", "patch_size": 8, "image_size": 56},
        {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 37}, "resample": 3}
        | {"do_center_crop": True, "crop_size": {"height": 32, "width": 32}},
    ),
}


def write_miniature(name, folder, shapes=None):
    """With random weights, named and shaped as transformers saves them."""
    if shapes is None:
        with np.load(FEATURES) as recorded:
            shapes = json.loads(recorded[f"{name}_shapes"].item())
    config, processor = MINIATURES[name]
    processor = processor | {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(config))
    Path(folder, "preprocessor_config.json").write_text(json.dumps(processor))
    tensors = random_tensors(shapes)
    tensors |= {name: array / 3 for name, array in tensors.items() if array.ndim in (2, 4)}
    save_file(tensors, Path(folder, "model.safetensors"))
    return str(folder)


SAVED_BY_TIMM = Path(__file__).with_name("peers_timm.npz")
_NARROW = {"embed_dim": 24, "depth": 2, "img_size": 32, "num_classes": 5}
_TINY = "vit_tiny_patch16_224"
TIMM_PLAIN = {  # Each with its architecture, and the arguments of `timm.create_model`.
    "tiny": (_TINY, _NARROW),
    "small": ("vit_small_patch8_224", _NARROW),
    "own_heads": ("vit_small_patch16_224", _NARROW | {"num_heads": 12, "patch_size": 4}),
    "deit": ("deit_base_patch16_224", _NARROW | {"drop_path_rate": 0.1, "act_layer": "gelu"}),
    "dinov2": ("vit_small_patch14_dinov2", _NARROW | {"img_size": 42, "num_classes": 0}),
    "dynamic": (_TINY, _NARROW | {"dynamic_img_size": True}),
}
TIMM_OTHER = {  # They have the tensors of a plain one.
    "act_layer": (_TINY, _NARROW | {"act_layer": "quick_gelu"}),
    "global_pool": (_TINY, _NARROW | {"global_pool": "avg", "fc_norm": False}),
    "patches": (_TINY, _NARROW | {"img_size": 40}),
    "positions": (_TINY, _NARROW | {"img_size": (16, 64)}),
}


def write_as_timm_saved(name, folder):
    """Write the config.json of timm's `save_for_hf`, and random weights of its shapes."""
    with np.load(SAVED_BY_TIMM) as recorded:
        config = recorded[f"{name}_config"].item()
        shapes = json.loads(recorded[f"{name}_shapes"].item())
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(config)
    save_file(random_tensors(shapes), Path(folder, "model.safetensors"))
    return str(folder)
