"""Whether the fields of `model` suit each other, the weights and the inputs."""

import dataclasses

from jaxcl.config.schema import Augmentation, Config
from jaxcl.core.state import Weights, by_name
from jaxcl.errors import InputError
from jaxcl.models.backbones import BACKBONES
from jaxcl.models.freezing import Freezing, lies_in
from jaxcl.models.network import ARCHITECTURES, NEED_IMAGES
from jaxcl.models.pretrained import Pretrained
from jaxcl.models.settings import is_cached
from jaxcl.prepare.blueprint import Blueprint

_PRETRAINED = *BACKBONES, "vit"


def check_model(config: Config) -> None:
    """For one point of a grid, since these fields may be swept together. It reads no file."""
    model, is_backbone = config.model, config.model.name in _PRETRAINED
    numbered = model.latent_layer is not None or isinstance(model.frozen, int)
    if not is_backbone and (numbered or (model.weights and not model.network)):
        raise InputError(
            f"model.weights and numbered layers are for {', '.join(_PRETRAINED)}, and model.name "
            f"is {model.name}. Set model.name to their network, or set them to None."
        )
    if is_backbone and model.width is not None:
        raise InputError(f"{model.name} has its own width. Set model.width=None.")
    needing_weights = {
        "model.name=vit takes its size from a checkpoint": model.name == "vit",
        "model.latent_layer freezes layers": model.latent_layer is not None,
        f"A head alone is trained on {model.name}": is_backbone and model.tuning == "head",
        "model.frozen freezes layers": model.frozen is not None,
        f"model.tuning={model.tuning} freezes layers": model.tuning in ("lora", "prompts"),
    }
    for reason in (reason for reason, applies in needing_weights.items() if applies):
        if model.weights is None:
            raise InputError(f"{reason}, so it needs model.weights.")
    if model.tuning == "prompts" and model.name != "vit":
        raise InputError(f"Prompts are tokens, so they need model.name=vit, not {model.name}.")
    if model.attention_heads and model.name != "vit":
        raise InputError(f"model.attention_heads is for vit, not {model.name}. Set it to None.")
    if model.input_dtype == "int32" and not model.network:
        raise InputError(
            f"model.input_dtype=int32 is for model.network, and {model.name} looks up no ids. "
            "Set it to None."
        )
    if model.input_dtype == "int32" and (model.mean or model.std):
        raise InputError("Ids are not normalised. Set model.mean and model.std to None.")
    if model.prompts_used > model.prompts:
        raise InputError(f"model.prompts_used cannot be above model.prompts, {model.prompts}.")
    if is_cached(model) and config.augmentation != Augmentation():
        raise InputError(
            "augmentation changes images, and with model.latent_layer or model.tuning=head, which "
            "a streaming head sets, each is encoded only once. Switch it off, as with "
            "augmentation.crop_padding=0 and augmentation.flip=false, or use model.frozen, which "
            "caches nothing."
        )


def check_blueprint(blueprint: Blueprint, pretrained: Pretrained | None) -> None:
    model, backbone, channels = blueprint.model, blueprint.backbone, blueprint.shape[-1]
    is_picture = len(blueprint.shape) == 3 and blueprint.dtype == "uint8"
    if pretrained and backbone and not (is_picture and channels in (1, 3)):
        raise InputError(
            "model.weights need grey or RGB images of bytes, from 0 to 255, and the data has "
            f"{blueprint.dtype} rows of shape {blueprint.shape}. Save such images as uint8."
        )
    trains_it = model.tuning != "head"
    if trains_it and len(blueprint.shape) != 3 and ARCHITECTURES.get(model.name) in NEED_IMAGES:
        raise InputError(
            f"model.name={model.name} needs images, and the data has {blueprint.shape[0]} features "
            "a row. Set model.name=mlp."
        )
    if blueprint.resize and not is_picture:
        raise InputError(
            f"model.image_size needs images of bytes, and the data has {blueprint.dtype} rows of "
            f"shape {blueprint.shape}."
        )
    if blueprint.dtype == "uint8" and max([0, *(model.mean or ()), *(model.std or ())]) > 1:
        raise InputError("model.mean and model.std are for pixels from 0 to 1. Divide them by 255.")
    counts = (1, channels, 3) if backbone and channels == 1 else (1, channels)
    for field in ("mean", "std"):
        if (values := getattr(model, field)) and len(values) not in counts:
            raise InputError(f"model.{field} has {len(values)} numbers. Give one, or {channels}.")
    if (
        blueprint.transformer
        and blueprint.resize
        and blueprint.resize.size % (patch := blueprint.transformer.patch)
    ):
        below = blueprint.resize.size // patch * patch
        raise InputError(
            f"model.image_size is {blueprint.resize.size}, which patches of {patch} pixels do not "
            f"divide. Set it to {below or 2 * patch} or {below + patch}."
        )
    for field in "latent_layer", "frozen":
        if backbone and isinstance(layer := getattr(model, field), int) and layer > backbone.last:
            raise InputError(
                f"model.{field} is {layer}, and {model.name} has the layers 0 to {backbone.last}."
            )
    if (
        backbone
        and model.tuning in ("lora", "prompts")
        and backbone.last in (model.latent_layer, model.frozen if model.tuning == "lora" else None)
    ):
        raise InputError(f"With all layers frozen, none is left for {model.tuning}. Freeze fewer.")
    if pretrained and model.attention_heads:
        _check_heads(model.attention_heads, model.weights, pretrained)
    if pretrained and model.frozen is not None and model.tuning != "head":
        _check_frozen(blueprint, pretrained.weights)


def _check_heads(heads: int, source: str | None, pretrained: Pretrained) -> None:
    size = pretrained.transformer
    assert size is not None
    if "attention_heads" not in pretrained.unstated and heads != size.heads:
        raise InputError(
            f"model.attention_heads is {heads}, and by its config.json {source} has {size.heads}. "
            "Set it to None, or correct that file."
        )
    if size.width % heads:
        raise InputError(
            f"model.attention_heads is {heads}, which does not divide the width of {size.width}."
        )


def _check_frozen(blueprint: Blueprint, pretrained: Weights) -> None:
    whole = by_name(dataclasses.replace(blueprint.network, freezing=Freezing()).weight_shapes)
    loaded = by_name(pretrained)
    for layer in blueprint.frozen_names:
        wanted, found = (
            {n for n in names if lies_in(n.split("."), [layer])} for names in (whole, loaded)
        )
        if not found or wanted - found:
            raise InputError(
                f"model.frozen names {layer}, and {blueprint.model.weights} has no "
                f"{min(wanted - found, default='such layer')}. It has names such as {min(loaded)}."
            )
