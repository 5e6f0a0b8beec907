"""The weights of ViT and DINOv2, as timm and as Hugging Face's transformers name them."""

import dataclasses
import math
import re
from typing import Any

import numpy as np

from jaxcl.core.state import Weights
from jaxcl.data.files import reading
from jaxcl.errors import InputError
from jaxcl.models import resizing
from jaxcl.models.pretrained import tensors
from jaxcl.models.pretrained.hub import Beside
from jaxcl.models.pretrained.tensors import Normalisation, Pretrained, TensorFile
from jaxcl.models.resizing import Resize
from jaxcl.models.transformer import Dimensions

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
# The width and the attention heads of timm's architectures, by the word in their names.
_SIZES = {"tiny": (192, 3), "small": (384, 6), "base": (768, 12), "large": (1024, 16)}
_SIZES |= {"huge": (1280, 16)}
_ARCHITECTURE = re.compile(r"(?:vit|deit)_([a-z]+)_patch\d+_(?:\d+|dino\w*)")
_FREE = (  # Arguments of timm's that are read, or that the tensors show.
    *("img_size", "dynamic_img_size", "dynamic_img_pad", "num_heads", "patch_size", "embed_dim"),
    *("depth", "init_values", "mlp_ratio", "qkv_bias", "proj_bias", "qk_norm", "class_token"),
    *("reg_tokens", "no_embed_class", "pre_norm", "final_norm", "fc_norm"),
    *("scale_attn_norm", "scale_mlp_norm"),
)
_PLAIN = {
    "in_chans": (3,),
    "global_pool": ("token", ""),
    "act_layer": ("gelu", None),
    "norm_layer": ("layernorm", None),
    "pos_embed": ("learn",),
}
_INTERPOLATIONS: dict[Any, resizing.Interpolation] = {2: "bilinear", 3: "bicubic"}
_INTERPOLATIONS |= {name: name for name in _INTERPOLATIONS.values()}


_Preprocessing = tuple[Normalisation, Resize, tuple[str, ...]]  # With the unstated settings.


def read(file: TensorFile, beside: Beside) -> Pretrained:
    file.remedy = "Set model.weights to a plain ViT or DINOv2, or model.name to their network."
    is_timm = "pos_embed" in file.tensors
    file.tensors = {_as_in_timm(name): tensor for name, tensor in file.tensors.items()}
    if "pos_embed" not in file.tensors:
        raise InputError(
            f"{file.where} is no vision transformer of timm or transformers. {file.remedy}"
        )
    config = tensors.read_json(beside("config.json"))
    about_inputs = config if is_timm else tensors.read_json(beside("preprocessor_config.json"))
    with reading(f"The config of {file.where}"):
        heads = _stated_heads(config, file.shape("patch_embed.proj.weight")[0])
        size = _dimensions(file, config, heads, is_timm)
        side = size.patch * math.isqrt(file.shape("pos_embed")[1] - 1)
        usual = tensors.IMAGENET if size.layer_scale else tensors.INCEPTION
        preprocessing = _timm_preprocessing if is_timm else _hf_preprocessing
        normalisation, resize, unstated = preprocessing(about_inputs, usual, side)
    weights = Weights({"layers": _layers(file, size, side // size.patch)}, {})
    file.check_none_left("a plain ViT or DINOv2", _UNUSED)
    # Each of timm's networks with these tensors has GELU and one epsilon. transformers' differ.
    needs_config = (
        f"{file.where} is a model of transformers, whose attention heads, activation and epsilon "
        "only its config.json has. Use a folder with its model.safetensors and .json files."
    )
    return Pretrained(
        weights,
        tensors.fingerprint(weights, [normalisation, vars(size), vars(resize)]),
        normalisation,
        transformer=size,
        resize=resize,
        smooths_positions=is_timm,
        unstated=unstated if heads else ("attention_heads", *unstated),
        flaw=None if is_timm or heads else needs_config,
    )


def at_grid(pretrained: Pretrained, grid: int) -> Pretrained:
    """Interpolate the positions for `grid` × `grid` patches, as the publisher's code does."""
    layers = pretrained.weights.params["layers"]
    positions = layers["00"]["positions"]
    before = math.isqrt(len(positions) - 1)
    if before == grid:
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


def _stated_heads(config: dict[str, Any], width: int) -> int | None:
    """Find the attention heads. The tensors are the same for any number of them."""
    arguments = config.get("model_args") or {}
    heads = config.get("num_attention_heads") or arguments.get("num_heads")
    if heads:
        return int(heads)
    named = _ARCHITECTURE.fullmatch(config.get("architecture", ""))
    if not named or named[1] not in _SIZES:
        return None
    usual_width, heads = _SIZES[named[1]]
    # With another width, it was built with arguments that the config leaves out.
    return heads if arguments.get("embed_dim", usual_width) == width else None


def _dimensions(
    file: TensorFile, config: dict[str, Any], heads: int | None, is_timm: bool
) -> Dimensions:
    width, _, patch, _ = file.shape("patch_embed.proj.weight")
    depth = len({name.split(".")[1] for name in file.tensors if name.startswith("blocks.")})
    scaled = "blocks.0.ls1.gamma" in file.tensors
    heads = heads or dict(_SIZES.values()).get(width, 1)  # If unstated, it only holds the place.
    odd = _oddities(config)
    if not depth or heads < 1 or width % heads:
        odd.append(f"{depth} blocks of width {width} with {heads} heads")
    if odd:
        raise InputError(
            f"{file.where} has {odd[0]}, which jaxcl's transformer has not. {file.remedy}"
        )
    epsilon = config.get("layer_norm_eps", 1e-6 if is_timm or scaled else 1e-12)
    return Dimensions(width, depth, heads, patch, float(epsilon), scaled)


def _oddities(config: dict[str, Any]) -> list[str]:
    """List what makes this another network. It may have the tensors of a plain one."""
    odd = tensors.odd_arguments(config, _FREE, _PLAIN)
    if config.get("hidden_act", "gelu") != "gelu":
        odd.append(f"hidden_act={config['hidden_act']}")
    if "architecture" in config and not _ARCHITECTURE.fullmatch(config["architecture"]):
        odd.append(f"the architecture {config['architecture']}")
    sides = (config.get("model_args") or {}).get("img_size", config.get("image_size"))
    if isinstance(sides, list) and len(set(sides)) > 1:
        odd.append(f"positions for images of {sides}")
    return odd


def _layers(file: TensorFile, size: Dimensions, grid: int) -> dict[str, Any]:
    width = size.width

    def block(name: str) -> dict[str, Any]:
        layers: dict[str, Any] = {
            norm: file.layer_norm(f"{name}.{norm}", width) for norm in ("norm1", "norm2")
        }
        is_joined = f"{name}.attn.qkv.weight" in file.tensors
        joined = file.dense(f"{name}.attn.qkv", width, 3 * width) if is_joined else {}
        for i, role in enumerate(("query", "key", "value")):
            thirds = {key: np.split(array, 3, -1)[i].copy() for key, array in joined.items()}
            layers[role] = thirds or file.dense(f"{name}.attn.{role}", width, width)
        layers["output"] = file.dense(f"{name}.attn.proj", width, width)
        layers["up"] = file.dense(f"{name}.mlp.fc1", width, 4 * width)
        layers["down"] = file.dense(f"{name}.mlp.fc2", 4 * width, width)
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
    layers[f"{size.depth:02}"]["norm"] = file.layer_norm("norm", width)
    return layers


def _timm_preprocessing(config: dict[str, Any], usual: Normalisation, side: int) -> _Preprocessing:
    about = config.get("pretrained_cfg", {})
    arguments = config.get("model_args") or {}
    sides = arguments.get("img_size", side)
    if arguments.get("dynamic_img_size"):  # Then its images need not fit its positions.
        sides = about.get("input_size", sides)
    interpolation = _INTERPOLATIONS[about.get("interpolation", "bicubic")]
    resize = Resize(int(np.max(sides)), float(about.get("crop_pct", 0.9)), interpolation)
    normalisation, unstated = tensors.read_normalisation(about, usual)
    crops_centre = "crop_pct" in about and about.get("crop_mode", "center") == "center"
    return normalisation, resize, unstated if crops_centre else (*unstated, "crop")


def _hf_preprocessing(about: dict[str, Any], usual: Normalisation, side: int) -> _Preprocessing:
    def length(size: Any) -> int:
        if isinstance(size, dict):
            size = size.get("shortest_edge") or size["height"]
        return int(size)

    scaled = length(about.get("size", side))
    crops = about.get("do_center_crop")
    size = length(about["crop_size"]) if crops else scaled
    interpolation = _INTERPOLATIONS[about.get("resample", 2)]
    stretches = isinstance(about.get("size"), dict) and "height" in about["size"]
    factor = about.get("rescale_factor", 1 / 255) if about.get("do_rescale", True) else 1
    if (crops and stretches and scaled != size) or not math.isclose(factor * 255, 1, rel_tol=1e-4):
        raise InputError("jaxcl cannot prepare images as this preprocessor_config.json says.")
    if not about.get("do_normalize", True):
        about = about | {"image_mean": [0] * 3, "image_std": [1] * 3}
    resize = Resize(size, size / scaled if crops else None, interpolation, rounds_margin_down=True)
    normalisation, unstated = tensors.read_normalisation(about, usual, "image_")
    return normalisation, resize, unstated if "size" in about else (*unstated, "crop")
