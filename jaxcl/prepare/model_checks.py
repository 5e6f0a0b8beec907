"""Checks that the fields of `model` suit each other, the weights and the inputs."""

import dataclasses

import numpy as np

from jaxcl.config.schema import Augmentation, Config, Model
from jaxcl.core.state import Weights, by_name
from jaxcl.data.inputs import Inputs, blocks
from jaxcl.errors import InputError
from jaxcl.models.backbones import BACKBONES
from jaxcl.models.freezing import Freezing, lies_in
from jaxcl.models.network import ARCHITECTURES, NEED_IMAGES
from jaxcl.models.pretrained import Pretrained
from jaxcl.models.settings import is_cached
from jaxcl.prepare.blueprint import Blueprint

_PRETRAINED = *BACKBONES, "vit"


def check_model(config: Config) -> None:
    """Check one point of a grid, since these fields may be swept together. It reads no file."""
    model = config.model
    is_backbone = model.name in _PRETRAINED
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
    for reason, applies in needing_weights.items():
        if applies and model.weights is None:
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
    model = blueprint.model
    _check_preprocessing(blueprint, pretrained)
    if blueprint.backbone:
        _check_layers(model, blueprint.backbone.last)
    if pretrained and model.attention_heads:
        _check_heads(model.attention_heads, model.weights, pretrained)
    if pretrained and model.frozen is not None and model.tuning != "head":
        _check_frozen(blueprint, pretrained.weights)


def find_doubt(config: Config, pretrained: Pretrained | None, x: Inputs, sized: bool) -> str | None:
    """Say what neither the weights, the inputs nor the config settle, and which setting would.

    `x` has some inputs, and `sized` is False if the readers may have chosen their size.
    """
    model = config.model
    if _may_be_ids(config, x):
        return (
            "The inputs are whole numbers, which model.network may look up or compute with. Set "
            "model.input_dtype=int32 for ids, which then arrive unchanged, or "
            "model.input_dtype=float for quantities, which are normalised."
        )
    if pretrained is None:
        return None
    unstated = pretrained.unstated
    is_square_picture = x.dtype == np.uint8 and len(x.shape) == 4 and x.shape[1] == x.shape[2]
    if model.network and is_square_picture and not sized:
        unstated += ("image_size",)
    unset = [f"model.{name}" for name in unstated if getattr(model, name) is None]
    if pretrained.flaw or not unset or model.input_dtype == "int32":  # Ids are not preprocessed.
        return pretrained.flaw or None
    listed = " and ".join(filter(None, (", ".join(unset[:-1]), unset[-1])))
    other = "" if model.network else ", or use a folder with its model.safetensors and .json files"
    return (
        f"{model.weights} does not say all that it needs, and a guess could give other features. "
        f"Set {listed} to what it was trained with{other}."
    )


def _may_be_ids(config: Config, x: Inputs) -> bool:
    """Tell whether the user's network gets whole numbers that are neither flags nor pixels."""
    model = config.model
    is_called = model.network and (model.weights or model.tuning != "head")
    # With a scale of the user's choice, and in float32, nothing rounds or divides them unasked.
    in_float32 = config.compute.dtype == config.memory.dtype == x.dtype.name == "float32"
    if not is_called or model.input_dtype or (model.mean and model.std and in_float32):
        return False
    block = next(blocks(x))
    return bool(block.max() > (255 if block.ndim == 4 else 1) and (block == block.round()).all())


def _check_preprocessing(blueprint: Blueprint, pretrained: Pretrained | None) -> None:
    model = blueprint.model
    channels = blueprint.shape[-1]
    is_picture = len(blueprint.shape) == 3 and blueprint.dtype == "uint8"
    if pretrained and blueprint.backbone and not (is_picture and channels in (1, 3)):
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
    counts = (1, channels, 3) if blueprint.backbone and channels == 1 else (1, channels)
    for field, values in ("mean", model.mean), ("std", model.std):
        if values and len(values) not in counts:
            raise InputError(f"model.{field} has {len(values)} numbers. Give one, or {channels}.")
    patch = blueprint.transformer.patch if blueprint.transformer else 1
    if blueprint.resize and blueprint.resize.size % patch:
        below = blueprint.resize.size // patch * patch
        raise InputError(
            f"model.image_size is {blueprint.resize.size}, which patches of {patch} pixels do not "
            f"divide. Set it to {below or 2 * patch} or {below + patch}."
        )


def _check_layers(model: Model, last: int) -> None:
    for field, layer in ("latent_layer", model.latent_layer), ("frozen", model.frozen):
        if isinstance(layer, int) and layer > last:
            raise InputError(
                f"model.{field} is {layer}, and {model.name} has the layers 0 to {last}."
            )
    all_frozen = model.latent_layer == last or (model.tuning == "lora" and model.frozen == last)
    if all_frozen and model.tuning in ("lora", "prompts"):
        raise InputError(f"With all layers frozen, none is left for {model.tuning}. Freeze fewer.")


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
        wanted = {name for name in whole if lies_in(name.split("."), [layer])}
        found = {name for name in loaded if lies_in(name.split("."), [layer])}
        if not found or wanted - found:
            raise InputError(
                f"model.frozen names {layer}, and {blueprint.model.weights} has no "
                f"{min(wanted - found, default='such layer')}. It has names such as {min(loaded)}."
            )
