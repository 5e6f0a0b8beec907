"""Finding the files that `model.weights` names: on disk, or on the Hugging Face Hub."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path

from jaxcl.data.downloads import offline
from jaxcl.data.files import first
from jaxcl.errors import InputError

Beside = Callable[[str], Path | None]  # Finds a file by its name.

_WEIGHTS, _CONFIG = "model.safetensors", "config.json"
_PICKLED = ".pth", ".pt", ".bin", ".zip"


def locate(source: str, data_dir: Path) -> tuple[Path, Beside]:
    """The weights, and a way to the files that come with them."""
    path = Path(os.path.expanduser(source))
    if path.suffix.lower() in _PICKLED:
        raise InputError(
            f"model.weights is {source}, and jaxcl reads only .safetensors files. "
            "tools/convert_pytorchcv.py in its repository converts pytorchcv's MobileNetV1."
        )
    for place in path.absolute(), data_dir / path:
        if os.path.isdir(place) and not os.path.isfile(place := place / _WEIGHTS):
            raise InputError(f"model.weights is the folder {source}, which has no {_WEIGHTS}.")
        if os.path.isfile(place):
            return place, functools.partial(_beside, place)
    if path.suffix == ".safetensors" or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        raise InputError(
            f"model.weights is {source}, and there is nothing at {path.absolute()}. Name a "
            ".safetensors file, or a model on Hugging Face such as timm/resnet18.a1_in1k."
        )
    _fetched(source, _CONFIG)  # It is small, and every model has one.
    return _fetched(source, _WEIGHTS), functools.partial(_fetched, source)


def _beside(weights: Path, name: str) -> Path | None:
    return first(weights.parent, name) if weights.name == _WEIGHTS else None


def _fetched(repository: str, name: str) -> Path:
    """A copy that was downloaded before is used as it is, so a run resumes without a network."""
    import huggingface_hub as hub

    try:
        if isinstance(cached := hub.try_to_load_from_cache(repository, name), str):
            return Path(cached)
        if not offline():
            return Path(hub.hf_hub_download(repository, name))
        reason = "JAXCL_OFFLINE forbids a download"
    except Exception as error:  # Which ones the Hub's client raises depends on its version.
        status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
        reason = f"the Hub answered {status}" if status else "it could not be reached"
    raise InputError(
        f"Could not get {name} of {repository} from Hugging Face: {reason}. Check the name and "
        f"the network, or set model.weights to a folder with its {_WEIGHTS} and {_CONFIG}."
    )
