"""Weights for a network of the user's own, named by their places in its parameters."""

import dataclasses

import jax
import numpy as np

from jaxcl.core.state import by_name
from jaxcl.errors import InputError
from jaxcl.models.freezing import partition
from jaxcl.models.network import Network
from jaxcl.models.pretrained.tensors import Pretrained, TensorFile, fingerprint
from jaxcl.models.settings import Model
from jaxcl.utils.pytree import Tree, dotted


def read(file: TensorFile, model: Model, shape: tuple[int, ...]) -> Pretrained:
    """A layer that the file lacks starts at random, and so does the head."""
    assert model.network is not None
    shape = (model.image_size, model.image_size, shape[-1]) if model.image_size else shape
    takes_ids = model.input_dtype == "int32"
    network = Network(model.network, shape, 2, model.width, version=object(), takes_ids=takes_ids)
    shapes, wider = network.weight_shapes, dataclasses.replace(network, classes=3).weight_shapes
    ours = by_name(shapes)
    heads = tuple(n for n, leaf in dotted(wider.params).items() if leaf.shape != ours[n].shape)
    file.tensors = {
        name.replace("/", ".").removeprefix("params.").removeprefix("batch_stats."): t
        for name, t in file.tensors.items()
    }
    file.remedy = f"Name each by its place in your network, as {min(ours)}, in Flax's layout."
    if not (found := [name for name in ours if name in file.tensors and name not in heads]):
        raise InputError(f"{file.where} has no tensor of model.network. {file.remedy}")

    def taken(tree: Tree) -> Tree:
        if "batch_stats" in tree:
            return {"batch_stats": taken(tree["batch_stats"])}
        leaves, structure = dotted(tree := partition(tree, found)[0]), jax.tree.structure(tree)
        arrays: list[np.ndarray] = [file.take(name, leaf.shape) for name, leaf in leaves.items()]
        return jax.tree.unflatten(structure, arrays)

    weights = shapes.replace(params=taken(shapes.params), statistics=taken(shapes.statistics))
    file.check_none_left("model.network", heads)
    return Pretrained(weights, fingerprint(weights, sorted(found)), unstated=("mean", "std"))
