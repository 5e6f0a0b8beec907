"""The `model` section of a config."""

import dataclasses
import os
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from jaxcl.utils.bounds import Count, Positive

Size = Annotated[int, Field(ge=1, le=4096)]


def _path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _numbers(value: Any) -> Any:
    """Make a list of one number, or of text with commas."""
    if isinstance(value, str):
        return value.split(",")
    return [value] if isinstance(value, int | float) else value


_Finite = Annotated[float, Field(allow_inf_nan=False)]
_Means = Annotated[tuple[_Finite, ...], BeforeValidator(_numbers), Field(min_length=1)]
_Deviations = Annotated[tuple[Positive, ...], BeforeValidator(_numbers), Field(min_length=1)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model:
    """The network: the `model` section of a config.

    Attributes:
        name: The name of a built-in network.
        width: Its hidden units, or its first stage's channels. None is the network's own.
        mask_unseen: Leave classes not yet trained on out of the softmax and of predictions.
        cosine_scale: Make the logits this multiple of the cosines between the features and the
            columns of the layer named `head`, whose bias is then not used.
        weights: Pretrained weights: a path, or a name on Hugging Face, which may end in
            `@REVISION`.
        latent_layer: The last frozen layer of a backbone, whose output is cached and replayed.
        network: What builds a Flax module of your own, in place of `name`.
        tuning: What is trained: "all"; a linear "head" on the frozen features or, without
            `weights`, on the inputs; or a head and either "lora" adapters or "prompts".
        frozen: Layers that stay as `weights` has them, and are not cached: a backbone's up to this
            number, or those of these names, with commas between.
        lora_rank: The rank of each adapter.
        prompts: The prompts in the pool.
        prompt_length: The tokens of each prompt.
        prompts_used: How many prompts each image takes.
        prompt_init: "small" starts as L2P's authors do: a head of zeros, and prompts and keys
            uniform on [0, 0.01). "wide" has a random head, and [−1, 1).
        image_size: Resize images to this side on the device. None is a transformer's own size.
        crop: The share of the shorter side that is then kept. None is a transformer's own, or
            else the whole image, stretched.
        mean: Subtracted from each channel, after bytes are divided by 255. None is the checkpoint's
            own or, without `weights`, the data's.
        std: What each channel is then divided by.
        attention_heads: Their number, for a transformer whose checkpoint does not give it.
        input_dtype: What `network` is given: "int32" for ids, which arrive unchanged, or "float"
            for normalised values. None is "float", unless the inputs could be ids.
    """

    name: str = "mlp"
    width: Annotated[int, Field(ge=1, le=2**16)] | None = None
    mask_unseen: bool = True
    cosine_scale: Positive | None = None
    weights: Annotated[str, BeforeValidator(_path), Field(min_length=1)] | None = None
    latent_layer: Count | None = None
    network: Callable[..., Any] | None = None
    tuning: Literal["all", "head", "lora", "prompts"] = "all"
    frozen: Annotated[Count | str, Field(union_mode="left_to_right")] | None = None
    lora_rank: Size = 8
    prompts: Size = 10
    prompt_length: Size = 5
    prompts_used: Size = 5
    prompt_init: Literal["small", "wide"] = "wide"
    image_size: Size | None = None
    crop: Annotated[float, Field(ge=0.1, le=1)] | None = None
    mean: _Means | None = None
    std: _Deviations | None = None
    attention_heads: Size | None = None
    input_dtype: Literal["int32", "float"] | None = None


def is_cached(model: Model) -> bool:
    """Tell whether frozen layers run once for each example, and their output is trained on."""
    return model.weights is not None and (model.tuning == "head" or model.latent_layer is not None)
