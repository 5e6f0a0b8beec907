"""Read pretrained weights, published or the user's own, into the names of jaxcl's layers."""

import dataclasses
from pathlib import Path

import jax

from jaxcl.core.state import by_name
from jaxcl.errors import InputError
from jaxcl.models.freezing import partition
from jaxcl.models.network import Network
from jaxcl.models.pretrained import convnets, hub, transformers
from jaxcl.models.pretrained.tensors import Pretrained, TensorFile, fingerprint
from jaxcl.models.settings import Model
from jaxcl.utils.pytree import Tree, dotted

__all__ = ["Pretrained", "load"]


def load(model: Model, shape: tuple[int, ...], data_dir: Path) -> Pretrained:
    """Read `model.weights` for inputs of `shape`, and refuse tensors that do not fit."""
    assert model.weights is not None
    path, beside = hub.locate(model.weights, data_dir)
    file = TensorFile(path, model.weights)
    if model.network:
        return _read_own(file, model, shape)
    if model.name == "vit":
        return transformers.read(file, beside)
    return convnets.read(file, model.name, beside("config.json"))


def _read_own(file: TensorFile, model: Model, shape: tuple[int, ...]) -> Pretrained:
    """Read tensors that are named by their places in `model.network`.

    A layer that the file lacks starts at random, and so does the head.
    """
    assert model.network is not None
    shape = (model.image_size, model.image_size, shape[-1]) if model.image_size else shape
    takes_ids = model.input_dtype == "int32"
    network = Network(model.network, shape, 2, model.width, version=object(), takes_ids=takes_ids)
    shapes = network.weight_shapes
    ours = by_name(shapes)
    # The head is whatever depends on the number of classes.
    wider = dotted(dataclasses.replace(network, classes=3).weight_shapes.params)
    heads = tuple(name for name, leaf in wider.items() if leaf.shape != ours[name].shape)
    file.tensors = {
        name.replace("/", ".").removeprefix("params.").removeprefix("batch_stats."): tensor
        for name, tensor in file.tensors.items()
    }
    file.remedy = f"Name each by its place in your network, as {min(ours)}, in Flax's layout."
    found = [name for name in ours if name in file.tensors and name not in heads]
    if not found:
        raise InputError(f"{file.where} has no tensor of model.network. {file.remedy}")

    def take(tree: Tree) -> Tree:
        if "batch_stats" in tree:
            return {"batch_stats": take(tree["batch_stats"])}
        tree = partition(tree, found)[0]
        arrays = [file.take(name, leaf.shape) for name, leaf in dotted(tree).items()]
        return jax.tree.unflatten(jax.tree.structure(tree), arrays)

    weights = shapes.replace(params=take(shapes.params), statistics=take(shapes.statistics))
    file.check_none_left("model.network", heads)
    return Pretrained(weights, fingerprint(weights, sorted(found)), unstated=("mean", "std"))
