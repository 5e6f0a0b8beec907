"""Experiments whose weights or inputs leave something open. Format 6 ran them on assumptions."""

import numpy as np
from flax import nnx
from safetensors.numpy import save_file

from tests.models import peers
from tests.support import tiny

ROW = np.arange(60)
COUNTS = {"x": (ROW[:, None] ** [1, 2, 3] % 23) + 9 * (ROW[:, None] % 2), "y": ROW % 2}
SMALL = {"data.classes": 2, "stream.tasks": 2, "seeds": "0", "model.width": None}


class Mine(nnx.Module):
    def __init__(self, shape, classes, rngs):
        self.body = nnx.Linear(shape[-1], 4, rngs=rngs)
        self.head = nnx.Linear(4, classes, rngs=rngs)

    def __call__(self, x):
        features = nnx.tanh(self.body(x))
        return self.head(features), features


def write_bare_vit(path):
    """With timm's names, one block, the width of ViT-Tiny and images of 16 pixels."""
    shapes = {"cls_token": (1, 1, 192), "pos_embed": (1, 5, 192)}
    block = {"norm1": (192,), "norm2": (192,), "attn.qkv": (576, 192), "attn.proj": (192, 192)}
    block |= {"mlp.fc1": (768, 192), "mlp.fc2": (192, 768)}
    layers = {f"blocks.0.{name}": shape for name, shape in block.items()}
    for name, shape in (layers | {"patch_embed.proj": (192, 3, 8, 8), "norm": (192,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    save_file(peers.random_tensors(shapes), path)
    return path


def experiment(kind, changes=None):
    if kind == "vit":
        own = {"model.name": "vit", "model.weights": write_bare_vit("w.safetensors")}
        own |= {"model.tuning": "head", "optimizer.learning_rate": 0.001}
    elif kind == "users":
        save_file(peers.random_tensors({"body.kernel": (3, 4), "body.bias": (4,)}), "w.safetensors")
        own = {"model.network": Mine, "model.weights": "w.safetensors"}
        own["data.source"] = COUNTS | {"x": COUNTS["x"] / 7}
    else:
        own = {"model.network": Mine, "data.source": COUNTS}
    if kind != "vit":
        own["data.repeats"] = "keep"  # These counts coincide, and format 6 kept every row.
    return tiny(SMALL | own | (changes or {}))
