"""Dense and convolutional layers as matrices, for methods that work on a layer's inputs."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from jaxcl.core.state import Weights
from jaxcl.kernels.normalisation import portable
from jaxcl.models.network import Network
from jaxcl.utils.pytree import Tree, layers_in, named


def layer_matrices(params: Tree) -> dict[str, Array]:
    """Each layer that has a kernel, as one matrix [inputs, outputs] whose last row is any bias.

    Args:
        params: A network's parameters, or a gradient of them.

    Returns:
        The matrices by their layers' names, such as "head" or "blocks-0-first-conv".
    """
    matrices = {}
    for name, layer in layers_in(params):
        kernel = layer["kernel"].reshape(-1, layer["kernel"].shape[-1])
        matrices[name] = jnp.vstack([kernel, layer["bias"]]) if _has_bias(layer) else kernel
    return matrices


def with_layer_matrices(params: Tree, matrices: Mapping[str, Array]) -> Tree:
    """`params` with some layers replaced by `matrices`, which are as in `layer_matrices`."""
    params = jax.tree.map(lambda leaf: leaf, params)  # Its dicts are then ours to change.
    layers = dict(layers_in(params))
    for name, matrix in matrices.items():
        if _has_bias(layer := layers[name]):
            matrix, layer["bias"] = matrix[:-1], matrix[-1]
        layer["kernel"] = matrix.reshape(layer["kernel"].shape)
    return params


def layer_inputs(network: Network, weights: Weights, x: Array) -> dict[str, Array]:
    """As `Context.layer_inputs`. They are read from the program, so any Flax layer serves."""
    with portable():
        traced = jax.make_jaxpr(lambda p: network.infer(weights.replace(params=p), x))(
            weights.params
        )
    leaves = dict(zip(traced.jaxpr.invars, named(weights.params), strict=True))
    layers, products = dict(layers_in(weights.params)), {}
    for equation in traced.eqns:
        kind, operands = equation.primitive.name, equation.invars
        leaf = leaves.get(operands[-1]) if operands and type(operands[-1]) is core.Var else None
        if leaf and kind == "convert_element_type":
            leaves[equation.outvars[0]] = leaf
        elif leaf and (name := leaf.removesuffix("-kernel")) in layers and _is_layer(equation):
            products[name] = equation
    tapped = traced.jaxpr.replace(outvars=[equation.invars[0] for equation in products.values()])
    values = jax.core.eval_jaxpr(tapped, traced.consts, *jax.tree.leaves(weights.params))
    inputs = {}
    for (name, equation), value in zip(products.items(), values, strict=True):
        shape = layers[name]["kernel"].shape[:-1]
        if len(shape) > 1:  # With the identity for a kernel, a convolution gives its patches.
            identity = jnp.eye(math.prod(shape), dtype=value.dtype).reshape(*shape, -1)
            value = equation.primitive.bind(value, identity, **equation.params)
        value = value.reshape(len(x), -1, value.shape[-1]).astype(jnp.float32)
        ones = int(_has_bias(layers[name]))
        inputs[name] = jnp.pad(value, [(0, 0), (0, 0), (0, ones)], constant_values=1)
    return inputs


def _is_layer(equation: core.JaxprEqn) -> bool:
    if equation.primitive.name == "conv_general_dilated":
        return equation.params["feature_group_count"] == 1
    return (
        equation.primitive.name == "dot_general"
        and getattr(equation.invars[1].aval, "ndim", 0) == 2
    )


def _has_bias(layer: Tree) -> bool:
    return jnp.ndim(layer.get("bias", 0)) == 1
