"""The weights of ViT and DINOv2, as timm and as Hugging Face's transformers name them."""

import dataclasses
import math
import re
import warnings
from typing import Any

import numpy as np

from jaxcl.core.state import Weights
from jaxcl.data.files import reading
from jaxcl.errors import InputError
from jaxcl.models import resizing
from jaxcl.models.pretrained import tensors
from jaxcl.models.pretrained.hub import Beside
from jaxcl.models.pretrained.tensors import Channels, Pretrained, TensorFile
from jaxcl.models.resizing import Resize
from jaxcl.models.transformer import Dimensions

Preprocessing = tuple[tuple[Channels, Channels], Resize]

_TO_TIMM = {  # transformers' names, in the order in which they are replaced.
    r"^(vit|dinov2)\.": "",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.": "",
    r"^encoder\.layer": "blocks",
    r"^layernorm": "norm",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"attention\.attention": "attn",
    r"attention\.output\.dense": "attn.proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
}
_UNUSED = "head.", "classifier.", "pooler.", "mask_token"
_HEADS = {192: 3, 384: 6, 768: 12, 1024: 16}  # By width. timm's files do not say.
_INTERPOLATIONS: dict[Any, resizing.Interpolation] = {2: "bilinear", 3: "bicubic"}
_INTERPOLATIONS |= {name: name for name in _INTERPOLATIONS.values()}


def read(file: TensorFile, beside: Beside) -> Pretrained:
    file.remedy = "Set model.weights to a plain ViT or DINOv2, or model.name to their network."
    is_timm = "pos_embed" in file.tensors
    file.tensors = {_as_in_timm(name): tensor for name, tensor in file.tensors.items()}
    if "pos_embed" not in file.tensors:
        raise InputError(
            f"{file.where} is no vision transformer of timm or transformers. {file.remedy}"
        )
    config = tensors.read_json(beside("config.json"))
    processor = {} if is_timm else tensors.read_json(beside("preprocessor_config.json"))
    with reading(f"The config of {file.where}"):
        size = _dimensions(file, config, is_timm)
        side = size.patch * math.isqrt(file.shape("pos_embed")[1] - 1)
        usual = tensors.IMAGENET if size.layer_scale else tensors.INCEPTION
        normalisation, resize = (
            _timm(config, usual, side) if is_timm else _processor(processor, usual, side)
        )
    if not (config if is_timm else processor):
        warnings.warn(
            f"No preprocessing comes with {file.where}, so its mean and std are taken to be "
            f"{usual}. Set model.mean and model.std, or keep it as model.safetensors beside its "
            ".json files.",
            stacklevel=1,
        )
    weights = Weights({"layers": _layers(file, size, side // size.patch)}, {})
    file.check_none_left("a plain ViT or DINOv2", _UNUSED)
    settings = [normalisation, vars(size), vars(resize)]
    return Pretrained(
        weights, tensors.fingerprint(weights, settings), normalisation, None, size, resize, is_timm
    )


def at_grid(pretrained: Pretrained, grid: int) -> Pretrained:
    """With positions for `grid` × `grid` patches, interpolated as its publisher's code does."""
    layers = pretrained.weights.params["layers"]
    positions = layers["00"]["positions"]
    if (before := math.isqrt(len(positions) - 1)) == grid:
        return pretrained
    if pretrained.smooths_positions:
        weights = resizing.pillow_weights(before, grid, "bicubic")
    else:
        weights = resizing.torch_bicubic_weights(before, grid)
    patches = positions[1:].reshape(before, before, -1)
    patches = np.einsum("ih,jw,hwc->ijc", weights, weights, patches, optimize=True)
    positions = np.vstack([positions[:1], patches.reshape(grid * grid, -1)]).astype(np.float32)
    layers = layers | {"00": layers["00"] | {"positions": positions}}
    return dataclasses.replace(pretrained, weights=Weights({"layers": layers}, {}))


def _as_in_timm(name: str) -> str:
    for pattern, replacement in _TO_TIMM.items():
        name = re.sub(pattern, replacement, name)
    return name


def _dimensions(file: TensorFile, config: dict[str, Any], is_timm: bool) -> Dimensions:
    """Some variants have the tensors of a plain one, and only their config tells."""
    width, _, patch, _ = file.shape("patch_embed.proj.weight")
    depth = len({name.split(".")[1] for name in file.tensors if name.startswith("blocks.")})
    heads, scaled = (
        config.get("num_attention_heads", _HEADS.get(width)),
        "blocks.0.ls1.gamma" in file.tensors,
    )
    plain = {"hidden_act": "gelu", "global_pool": "token", "model_args": None}
    odd = [
        f"{key}={config[key]}" for key, usual in plain.items() if config.get(key, usual) != usual
    ]
    if not re.fullmatch(
        r"(vit|deit)_[a-z]+_patch\d+_(\d+|dino\w*)",
        name := config.get("architecture", "vit_any_patch1_1"),
    ):
        odd.append(f"the architecture {name}")
    if odd or not (heads and depth) or width % heads:
        reason = odd[0] if odd else f"{depth} blocks of width {width}"
        raise InputError(
            f"{file.where} has {reason}, which jaxcl's transformer has not. {file.remedy}"
        )
    epsilon = config.get("layer_norm_eps", 1e-6 if is_timm or scaled else 1e-12)
    return Dimensions(width, depth, int(heads), patch, float(epsilon), scaled)


def _layers(file: TensorFile, size: Dimensions, grid: int) -> dict[str, Any]:
    width = size.width

    def dense(name: str, inputs: int, outputs: int) -> dict[str, np.ndarray]:
        kernel = file.take(f"{name}.weight", (outputs, inputs)).T.copy()
        return {"kernel": kernel, "bias": file.take(f"{name}.bias", (outputs,))}

    def norm(name: str) -> dict[str, np.ndarray]:
        return {
            "scale": file.take(f"{name}.weight", (width,)),
            "bias": file.take(f"{name}.bias", (width,)),
        }

    def block(name: str) -> dict[str, Any]:
        layers: dict[str, Any] = {"norm1": norm(f"{name}.norm1"), "norm2": norm(f"{name}.norm2")}
        joined = (
            dense(f"{name}.attn.qkv", width, 3 * width)
            if f"{name}.attn.qkv.weight" in file.tensors
            else {}
        )
        for i, role in enumerate(("query", "key", "value")):
            thirds = {key: np.split(array, 3, -1)[i].copy() for key, array in joined.items()}
            layers[role] = thirds or dense(f"{name}.attn.{role}", width, width)
        layers["output"] = dense(f"{name}.attn.proj", width, width)
        layers["up"] = dense(f"{name}.mlp.fc1", width, 4 * width)
        layers["down"] = dense(f"{name}.mlp.fc2", 4 * width, width)
        for i in (1, 2) if size.layer_scale else ():
            layers[f"scale{i}"] = file.take(f"{name}.ls{i}.gamma", (width,))
        return layers

    kernel = file.take("patch_embed.proj.weight", (width, 3, size.patch, size.patch))
    projection = {"kernel": kernel.transpose(2, 3, 1, 0).reshape(-1, width).copy()}
    embedding = {
        "projection": projection | {"bias": file.take("patch_embed.proj.bias", (width,))},
        "class_token": file.take("cls_token", (1, 1, width))[0, 0],
        "positions": file.take("pos_embed", (1, 1 + grid * grid, width))[0],
    }
    layers = {"00": embedding} | {f"{i + 1:02}": block(f"blocks.{i}") for i in range(size.depth)}
    layers[f"{size.depth:02}"]["norm"] = norm("norm")
    return layers


def _timm(config: dict[str, Any], usual: tuple[Channels, Channels], side: int) -> Preprocessing:
    about = config.get("pretrained_cfg", {})
    crop = float(about.get("crop_pct", 0.9))
    resize = Resize(side, crop, _INTERPOLATIONS[about.get("interpolation", "bicubic")])
    return tensors.in_bytes(about.get("mean", usual[0]), about.get("std", usual[1])), resize


def _processor(about: dict[str, Any], usual: tuple[Channels, Channels], side: int) -> Preprocessing:
    def length(size: Any) -> int:
        return (
            int(size.get("shortest_edge") or size["height"])
            if isinstance(size, dict)
            else int(size)
        )

    scaled, crops = length(about.get("size", side)), about.get("do_center_crop")
    size = length(about["crop_size"]) if crops else scaled
    interpolation = _INTERPOLATIONS[about.get("resample", 2)]
    stretches = isinstance(about.get("size"), dict) and "height" in about["size"]
    factor = about.get("rescale_factor", 1 / 255) if about.get("do_rescale", True) else 1
    if (crops and stretches and scaled != size) or not math.isclose(factor * 255, 1, rel_tol=1e-4):
        raise InputError("jaxcl cannot prepare images as this preprocessor_config.json says.")
    if not about.get("do_normalize", True):
        about = about | {"image_mean": [0] * 3, "image_std": [1] * 3}
    resize = Resize(size, size / scaled if crops else None, interpolation, rounds_margin_down=True)
    return tensors.in_bytes(
        about.get("image_mean", usual[0]), about.get("image_std", usual[1])
    ), resize
