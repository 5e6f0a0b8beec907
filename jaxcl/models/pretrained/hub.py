"""Find the files that `model.weights` names: on disk, or on the Hugging Face Hub."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path

from jaxcl.data.downloads import offline
from jaxcl.data.files import first_file
from jaxcl.errors import InputError

Beside = Callable[[str], Path | None]  # Finds a file by its name.

_WEIGHTS = "model.safetensors"
_CONFIG = "config.json"
_PICKLED = ".pth", ".pt", ".bin", ".zip"
_ON_HUB = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?")


def locate(source: str, data_dir: Path, setting: str = "model.weights") -> tuple[Path, Beside]:
    """Return the path of the weights, and a function that finds the files that come with them."""
    path = Path(os.path.expanduser(source))
    if path.suffix.lower() in _PICKLED:
        raise InputError(
            f"{setting} is {source}, and jaxcl reads only .safetensors files. "
            "tools/convert_pytorchcv.py in its repository converts pytorchcv's MobileNetV1."
        )
    for place in path.absolute(), data_dir / path:
        file = place / _WEIGHTS if os.path.isdir(place) else place
        if os.path.isfile(file):
            return file, functools.partial(_beside, file)
        if file != place:
            raise InputError(f"{setting} is the folder {source}, which has no {_WEIGHTS}.")
    named = _ON_HUB.fullmatch(source)
    if path.suffix == ".safetensors" or not named:
        raise InputError(
            f"{setting} is {source}, and there is nothing at {path.absolute()}. Name a "
            ".safetensors file, or a model on Hugging Face such as timm/resnet18.a1_in1k."
        )
    # Every model has a config. Its folder is named by its commit, from which the rest must come.
    config = _fetched(source, named["repository"], named["revision"], _CONFIG)
    beside = functools.partial(_fetched, source, named["repository"], config.parent.name)
    return beside(_WEIGHTS), beside


def _beside(weights: Path, name: str) -> Path | None:
    return first_file(weights.parent, name) if weights.name == _WEIGHTS else None


def _fetched(source: str, repository: str, revision: str | None, name: str) -> Path:
    """Download a file, unless that was done before, so that a run resumes without a network."""
    import huggingface_hub as hub

    try:
        cached = hub.try_to_load_from_cache(repository, name, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        if not offline():
            return Path(hub.hf_hub_download(repository, name, revision=revision))
        reason = "JAXCL_OFFLINE forbids a download"
    except Exception as error:  # Which ones the Hub's client raises depends on its version.
        status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
        reason = f"the Hub answered {status}" if status else "it could not be reached"
    raise InputError(
        f"Could not get {name} of {source} from Hugging Face: {reason}. Check the name and "
        f"the network, or name a folder with its {_WEIGHTS} and {_CONFIG}."
    )
