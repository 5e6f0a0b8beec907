"""A backbone's published weights: timm's or pytorchcv's tensors, checked and renamed."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import ml_dtypes
import numpy as np
import safetensors

from jaxcl.core.state import Weights
from jaxcl.data.files import check_memory, reading
from jaxcl.data.inputs import Inputs
from jaxcl.errors import InputError
from jaxcl.models import hub
from jaxcl.models.backbones import BACKBONES, Backbone
from jaxcl.models.network import Network

Triple = tuple[float, ...]

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_UNITS = [(stage, unit) for stage, count in enumerate((1, 2, 2, 6, 2)) for unit in range(count)]
_LEAVES = {"scale": "weight", "bias": "bias", "mean": "running_mean", "variance": "running_var"}
_FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": ml_dtypes.bfloat16}


def _timm_resnet(layer: int, inner: str) -> tuple[str, str]:
    if layer == 0:
        return "conv1", "bn1"
    block = f"layer{(layer + 1) // 2}.{(layer + 1) % 2}"
    if inner == "shortcut":
        return f"{block}.downsample.0", f"{block}.downsample.1"
    number = 1 if inner == "first" else 2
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
    preprocessing: tuple[Triple, Triple]  # Unless a config.json says otherwise.
    cap: float | None = None


_PUBLISHERS = (
    _Publisher("resnet18", _timm_resnet, "fc.", _IMAGENET),
    _Publisher("mobilenet_v1", _timm_mobilenet, "classifier.", ((0.5,) * 3, (0.5,) * 3), cap=6.0),
    _Publisher("mobilenet_v1", _pytorchcv_mobilenet, "output.", _IMAGENET),
)


@dataclasses.dataclass(frozen=True, eq=False)
class Pretrained:
    backbone: Backbone
    layers: Weights  # Each has a subtree for each layer, and no head.
    mean: Triple  # Of RGB bytes.
    std: Triple
    fingerprint: str

    def weights(self, part: Any) -> Weights:
        """Those of a `Backbone` that has some of the layers."""
        wanted = range(part.first, part.last + 1)
        trees = [
            {key: layer for key, layer in tree.items() if int(key) in wanted}
            for tree in (self.layers.params, self.layers.statistics)
        ]
        return Weights(*({"layers": layers} if layers else {} for layers in trees))


def load(model: str, source: str, data_dir: Path) -> Pretrained:
    """Raises `InputError` unless `source` has exactly the tensors of this backbone."""
    path, config = hub.locate(source, data_dir)
    where = source if source in str(path) else f"{path.name} of {source}"
    with reading(path):
        check_memory(path, path.stat().st_size)
        tensors = dict(safetensors.deserialize(path.read_bytes()))
    publisher = _publisher(model, tensors, where)
    backbone = dataclasses.replace(BACKBONES[model], cap=publisher.cap)
    shapes = Network(backbone.up_to(backbone.last), (32, 32, 3), 0).weight_shapes
    remedy = f"Set model.weights to those of {model}, or model.name to their network."

    def tensor(keys: tuple[Any, ...], like: jax.ShapeDtypeStruct) -> np.ndarray:
        _, layer, inner, *_, leaf = (getattr(key, "key", None) for key in keys)
        conv, norm = publisher.names(int(str(layer)), str(inner))
        name = f"{conv}.weight" if leaf == "kernel" else f"{norm}.{_LEAVES[str(leaf)]}"
        if (found := tensors.pop(name, None)) is None:
            raise InputError(f"{where} has no tensor {name}. {remedy}")
        wanted = [like.shape[i] for i in ((3, 2, 0, 1) if leaf == "kernel" else (0,))]
        if list(found["shape"]) != wanted:
            raise InputError(
                f"In {where}, {name} has shape {found['shape']}, not {wanted}. {remedy}"
            )
        array = _floats(found, f"In {where}, {name}", least=0 if leaf == "variance" else -np.inf)
        return np.ascontiguousarray(array.transpose(2, 3, 1, 0)) if leaf == "kernel" else array

    layers = Weights(shapes.params["layers"], shapes.statistics["layers"])
    layers = jax.tree.map_with_path(tensor, layers)
    for name in sorted(tensors):
        if not name.startswith(publisher.classifier) and not name.endswith("num_batches_tracked"):
            raise InputError(f"{where} has the tensor {name}, which {model} has not. {remedy}")
    mean, std = (tuple(255 * v for v in values) for values in _preprocessing(config, publisher))
    digest = hashlib.sha256(json.dumps([model, mean, std, publisher.cap]).encode())
    for array in jax.tree.leaves(layers):
        digest.update(array.data)
    return Pretrained(backbone, layers, mean, std, digest.hexdigest())


def check_images(x: Inputs) -> None:
    if len(x.shape) != 4 or x.dtype != np.uint8 or x.shape[-1] not in (1, 3):
        raise InputError(
            f"model.weights need grey or RGB images of bytes, from 0 to 255, and the data has "
            f"{x.dtype} rows of shape {x.shape[1:]}. Save such images as uint8."
        )


def _publisher(model: str, tensors: Mapping[str, Any], where: str) -> _Publisher:
    found = [
        publisher
        for publisher in _PUBLISHERS
        if f"{publisher.names(1, 'first')[0]}.weight" in tensors
    ]
    if not found:
        raise InputError(
            f"{where} has tensors such as {min(tensors, default='none')}, which are not named as "
            f"in timm or pytorchcv. Set model.weights to one of their {model} models."
        )
    if found[0].model != model:
        raise InputError(
            f"{where} holds a {found[0].model}, and model.name is {model}. Change one of the two."
        )
    return found[0]


def _floats(tensor: Mapping[str, Any], subject: str, least: float) -> np.ndarray:
    if tensor["dtype"] not in _FLOATS:
        raise InputError(f"{subject} is of type {tensor['dtype']}. Use weights that are floats.")
    array = np.frombuffer(tensor["data"], _FLOATS[tensor["dtype"]]).astype(np.float32)
    if not (np.isfinite(array) & (array >= least)).all():
        raise InputError(f"{subject} has impossible values. Replace the file with a fresh copy.")
    return array.reshape(tensor["shape"])


def _preprocessing(config: Path | None, publisher: _Publisher) -> tuple[Triple, Triple]:
    if config is None:
        return publisher.preprocessing
    with reading(config):
        if (about := json.loads(config.read_bytes()).get("pretrained_cfg")) is None:
            return publisher.preprocessing
        mean, std = (tuple(map(float, about[key])) for key in ("mean", "std"))
        if len(mean) != 3 or len(std) != 3 or not np.isfinite([mean, std]).all() or min(std) <= 0:
            raise ValueError(f"its mean and std are {mean} and {std}")
    return mean, std
