"""What all readers of weights share: a .safetensors file, its JSON config, and their result."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np
import safetensors

from jaxcl.core.state import Weights
from jaxcl.data.files import check_memory, reading
from jaxcl.errors import InputError
from jaxcl.models.resizing import Resize
from jaxcl.models.transformer import Dimensions

Normalisation = tuple[tuple[float, ...], tuple[float, ...]]  # Each channel's mean and deviation.

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
INCEPTION = (0.5,) * 3, (0.5,) * 3
_FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": ml_dtypes.bfloat16}
# These arguments of timm's act only on the classifier, on the initial weights or in training.
_HARMLESS = "num_classes", "weight_init", "fix_init", "zero_init_last"
_DROPOUTS = "drop_rate", "drop_path_rate", "drop_block_rate"


@dataclasses.dataclass(frozen=True, eq=False)
class Pretrained:
    """Weights, with what their files say about them.

    Where the files are silent, a value here only holds the place of the setting that `unstated`
    names. Those values are a stored format: the fingerprint has them, and runs of up to format 6
    were made with them.
    """

    weights: Weights  # Of the whole network but its head.
    fingerprint: str
    normalisation: Normalisation | None = None  # Of RGB bytes.
    relu_cap: float | None = None
    transformer: Dimensions | None = None
    resize: Resize | None = None
    smooths_positions: bool = False  # For another image size: timm's way, and not transformers'.
    side: int | None = None  # Of the images that it was trained on, if it has no `resize`.
    unstated: tuple[str, ...] = ()  # Fields of `Model` that a new run must set.
    flaw: str | None = None  # Why no new run may start from it, whatever is set.


class TensorFile:
    """Each tensor is taken once, so that those which are left over can be named."""

    def __init__(self, path: Path, source: str):
        self.where = source if source in str(path) else f"{path.name} of {source}"
        self.remedy = ""
        with reading(path):
            check_memory(path, path.stat().st_size)
            self.tensors: dict[str, Any] = dict(safetensors.deserialize(path.read_bytes()))

    def shape(self, name: str) -> list[int]:
        if name not in self.tensors:
            raise InputError(f"{self.where} has no tensor {name}. {self.remedy}")
        return list(self.tensors[name]["shape"])

    def take(self, name: str, shape: Sequence[int], least: float = -np.inf) -> np.ndarray:
        """Remove a tensor and return it as float32, if it has this shape and no value too low."""
        where = f"In {self.where}, {name}"
        found = self.shape(name)
        if found != list(shape):
            raise InputError(f"{where} has shape {found}, not {list(shape)}. {self.remedy}")
        tensor = self.tensors.pop(name)
        if tensor["dtype"] not in _FLOATS:
            raise InputError(f"{where} is of type {tensor['dtype']}. Use weights that are floats.")
        array = np.frombuffer(tensor["data"], _FLOATS[tensor["dtype"]]).astype(np.float32)
        if not (np.isfinite(array) & (array >= least)).all():
            raise InputError(f"{where} has impossible values. Replace the file with a fresh copy.")
        return array.reshape(shape)

    def dense(self, name: str, inputs: int, outputs: int) -> dict[str, np.ndarray]:
        """Take PyTorch's `Linear`, in Flax's layout."""
        kernel = self.take(f"{name}.weight", (outputs, inputs)).T.copy()
        return {"kernel": kernel, "bias": self.take(f"{name}.bias", (outputs,))}

    def layer_norm(self, name: str, width: int) -> dict[str, np.ndarray]:
        scale = self.take(f"{name}.weight", (width,))
        return {"scale": scale, "bias": self.take(f"{name}.bias", (width,))}

    def check_none_left(self, network: str, unused: tuple[str, ...] = ()) -> None:
        for name in sorted(self.tensors):
            if not name.startswith(unused) and not name.endswith("num_batches_tracked"):
                raise InputError(
                    f"{self.where} has the tensor {name}, which {network} has not. {self.remedy}"
                )


def fingerprint(weights: Weights, settings: Any) -> str:
    digest = hashlib.sha256(json.dumps(settings).encode())
    for array in jax.tree.leaves(weights):
        digest.update(array.data)
    return digest.hexdigest()


def read_json(path: Path | None) -> dict[str, Any]:
    with reading(path or ""):
        return dict(json.loads(path.read_bytes())) if path else {}


def read_normalisation(
    about: Mapping[str, Any], usual: Normalisation, prefix: str = ""
) -> tuple[Normalisation, tuple[str, ...]]:
    """Return a config's mean and std for bytes, and name those that it leaves to `usual`."""
    mean = tuple(map(float, about.get(f"{prefix}mean", usual[0])))
    std = tuple(map(float, about.get(f"{prefix}std", usual[1])))
    if len(mean) != 3 or len(std) != 3 or not np.isfinite([mean, std]).all() or min(std) <= 0:
        raise ValueError(f"its mean and std are {mean} and {std}")
    unstated = tuple(name for name in ("mean", "std") if prefix + name not in about)
    return (tuple(255 * v for v in mean), tuple(255 * v for v in std)), unstated


def odd_arguments(
    config: Mapping[str, Any], free: tuple[str, ...], plain: Mapping[str, tuple[Any, ...]]
) -> list[str]:
    """List, as "name=value", the arguments in timm's config that may change the computation.

    Those in `free` may have any value, and those in `plain` the listed ones. Any other is odd.
    """
    arguments = dict(config.get("model_args") or {})
    if "global_pool" in config:
        arguments.setdefault("global_pool", config["global_pool"])
    return [
        f"{name}={value}"
        for name, value in arguments.items()
        if name not in (*_HARMLESS, *free)
        and not name.endswith(_DROPOUTS)
        and value not in plain.get(name, ())
    ]
