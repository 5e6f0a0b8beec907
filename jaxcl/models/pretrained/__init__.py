"""Published weights, and the user's own: found, checked, and renamed as jaxcl's layers are."""

from pathlib import Path

from jaxcl.models.pretrained import convnets, hub, transformers, users
from jaxcl.models.pretrained.tensors import Pretrained, TensorFile
from jaxcl.models.settings import Model

__all__ = ["Pretrained", "load"]


def load(model: Model, shape: tuple[int, ...], data_dir: Path) -> Pretrained:
    """`shape` is that of one input. Raises `InputError` unless the tensors suit the network."""
    assert model.weights is not None
    path, beside = hub.locate(model.weights, data_dir)
    file = TensorFile(path, model.weights)
    if model.network:
        return users.read(file, model, shape)
    if model.name == "vit":
        return transformers.read(file, beside)
    return convnets.read(file, model.name, beside("config.json"))
