"""The weights of the convolutional backbones, as timm and pytorchcv name them."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcl.data.files import reading
from jaxcl.errors import InputError
from jaxcl.models.backbones import BACKBONES
from jaxcl.models.network import Network
from jaxcl.models.pretrained import tensors
from jaxcl.models.pretrained.tensors import Normalisation, Pretrained, TensorFile

_UNITS = [(stage, unit) for stage, count in enumerate((1, 2, 2, 6, 2)) for unit in range(count)]
_LEAVES = {"scale": "weight", "bias": "bias", "mean": "running_mean", "variance": "running_var"}
_SIDE = 224  # Of each of these architectures, in timm and in pytorchcv.
_PLAIN = {"in_chans": (3,), "global_pool": ("avg", ""), "output_stride": (32,)}


def _timm_resnet(stages: tuple[int, ...], layer: int, inner: str) -> tuple[str, str]:
    if layer == 0:
        return "conv1", "bn1"
    block = [f"layer{i + 1}.{j}" for i, count in enumerate(stages) for j in range(count)][layer - 1]
    if inner == "shortcut":
        return f"{block}.downsample.0", f"{block}.downsample.1"
    number = 1 + ("first", "second", "third").index(inner)
    return f"{block}.conv{number}", f"{block}.bn{number}"


def _timm_mobilenet(layer: int, _: str) -> tuple[str, str]:
    if layer == 0:
        return "conv_stem", "bn1"
    unit = "blocks.{}.{}".format(*_UNITS[(layer - 1) // 2])
    return (f"{unit}.conv_dw", f"{unit}.bn1") if layer % 2 else (f"{unit}.conv_pw", f"{unit}.bn2")


def _pytorchcv_mobilenet(layer: int, _: str) -> tuple[str, str]:
    stage, unit = _UNITS[(layer - 1) // 2]
    block = f"stage{stage + 1}.unit{unit + 1}.{'dw' if layer % 2 else 'pw'}_conv"
    block = block if layer else "init_block"
    return f"features.{block}.conv", f"features.{block}.bn"


class _Publisher(NamedTuple):
    model: str
    names: Callable[[int, str], tuple[str, str]]  # Of a convolution and of its normalisation.
    classifier: str
    preprocessing: Normalisation  # Unless a config.json says otherwise.
    cap: float | None = None
    varies: bool = True  # Whether its checkpoints differ in their preprocessing.


_PUBLISHERS = (  # The first whose first block's last convolution is in the file is taken.
    _Publisher("resnet50", functools.partial(_timm_resnet, (3, 4, 6, 3)), "fc.", tensors.IMAGENET),
    _Publisher("resnet18", functools.partial(_timm_resnet, (2, 2, 2, 2)), "fc.", tensors.IMAGENET),
    _Publisher("mobilenet_v1", _timm_mobilenet, "classifier.", tensors.INCEPTION, cap=6.0),
    _Publisher("mobilenet_v1", _pytorchcv_mobilenet, "output.", tensors.IMAGENET, varies=False),
)


def read(file: TensorFile, model: str, config: Path | None) -> Pretrained:
    publisher = _publisher(model, file)
    backbone = BACKBONES[model]
    file.remedy = f"Set model.weights to those of {model}, or model.name to their network."

    def tensor(keys: tuple[Any, ...], like: jax.ShapeDtypeStruct) -> np.ndarray:
        _, _, layer, inner, *_, leaf = (getattr(key, "key", "") for key in keys)
        conv, norm = publisher.names(int(layer), inner)
        if leaf != "kernel":
            least = 0 if leaf == "variance" else -np.inf
            return file.take(f"{norm}.{_LEAVES[leaf]}", like.shape, least)
        kernel = file.take(f"{conv}.weight", [like.shape[i] for i in (3, 2, 0, 1)])
        return np.ascontiguousarray(kernel.transpose(2, 3, 1, 0))

    shapes = Network(backbone.up_to(backbone.last), (32, 32, 3), 0).weight_shapes
    weights = jax.tree.map_with_path(tensor, shapes)
    file.check_none_left(model, (publisher.classifier,))
    with reading(config or ""):
        told = tensors.read_json(config)
        name = told.get("architecture", "")
        if re.search("aa|blur", name):  # It has the same tensors.
            raise InputError(
                f"{file.where} is a {name}, which filters before it strides. {file.remedy}"
            )
        odd = tensors.odd_arguments(told, (), _PLAIN)
        about = told.get("pretrained_cfg") or {}
        normalisation, unstated = tensors.read_normalisation(about, publisher.preprocessing)
        side = int(max(about.get("input_size", [_SIDE])))
    return Pretrained(
        weights,
        tensors.fingerprint(weights, [model, *normalisation, publisher.cap]),
        normalisation,
        publisher.cap,
        side=side,
        unstated=unstated if publisher.varies else (),
        flaw=f"{file.where} has {odd[0]}, which {model} has not. {file.remedy}" if odd else None,
    )


def _publisher(model: str, file: TensorFile) -> _Publisher:
    def is_theirs(publisher: _Publisher) -> bool:
        last = "third" if publisher.model == "resnet50" else "second"
        return f"{publisher.names(1, last)[0]}.weight" in file.tensors

    found = next(filter(is_theirs, _PUBLISHERS), None)
    is_transformer = any(name.endswith("cls_token") for name in file.tensors)
    if not (found or is_transformer):
        raise InputError(
            f"{file.where} has tensors such as {min(file.tensors, default='none')}, which are not "
            f"named as in timm or pytorchcv. Set model.weights to one of their {model} models."
        )
    if not found or found.model != model:
        held = found.model if found else "vit"
        raise InputError(
            f"{file.where} holds a {held}, and model.name is {model}. Change one of the two."
        )
    return found
