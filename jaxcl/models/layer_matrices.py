"""Dense and convolutional layers as matrices, for methods that work on a layer's inputs."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from jaxcl.kernels.normalisation import portable
from jaxcl.utils.pytree import Tree, layers_in, named


def layer_matrices(params: Tree) -> dict[str, Array]:
    """Return each layer that has a kernel as one matrix [inputs, outputs], with any bias last.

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
    """Return `params` with some layers replaced by `matrices`, shaped as by `layer_matrices`."""
    params = jax.tree.map(lambda leaf: leaf, params)  # Its dicts are then ours to change.
    layers = dict(layers_in(params))
    for name, matrix in matrices.items():
        layer = layers[name]
        if _has_bias(layer):
            layer["bias"] = matrix[-1]
            matrix = matrix[:-1]
        layer["kernel"] = matrix.reshape(layer["kernel"].shape)
    return params


def tapped(
    logits_of: Callable[[Tree], Array], params: Tree
) -> tuple[dict[str, Array], Callable[[Array], dict[str, Array]]]:
    """Return each layer's inputs, and a function from the logits' gradient to its outputs'.

    Both are [rows, positions, units]. Layers are read from the jaxpr, so any of Flax's serves.
    """
    with portable():
        traced = jax.make_jaxpr(logits_of)(params)
    products = _products(traced.jaxpr, params)
    program: Any = _with_taps(traced.jaxpr, products)
    leaves = jax.tree.leaves(params)

    def run(zeros: list[Array]) -> tuple[Array, list[Array]]:
        logits, *values = jax.core.eval_jaxpr(program, traced.consts, *leaves, *zeros)
        return logits, values

    def by_position(value: Array) -> Array:
        return value.reshape(traced.out_avals[0].shape[0], -1, value.shape[-1]).astype(jnp.float32)

    def gradients_for(cotangent: Array) -> dict[str, Array]:
        return dict(zip(products, map(by_position, pull_back(cotangent)[0]), strict=True))

    zeros = [jnp.zeros_like(tap.aval) for tap in program.invars[len(leaves) :]]
    _, pull_back, values = jax.vjp(run, zeros, has_aux=True)
    layers = dict(layers_in(params))
    inputs = {}
    for (name, equation), value in zip(products.items(), values, strict=True):
        if equation.primitive.name != "dot_general":
            value = _patches(value, equation)
        ones = [(0, 0), (0, 0), (0, int(_has_bias(layers[name])))]
        inputs[name] = jnp.pad(by_position(value), ones, constant_values=1)
    return inputs, gradients_for


def _with_taps(program: core.Jaxpr, products: Mapping[str, core.JaxprEqn]) -> core.Jaxpr:
    """Add a new argument to each product, to differentiate by, and return its input as well."""
    names = {id(equation): name for name, equation in products.items()}
    equations = []
    taps = {}
    for equation in program.eqns:
        if id(equation) in names:
            like = equation.outvars[0].aval
            # A new function each time, or layers of one shape would share a cached equation.
            (add,) = jax.make_jaxpr(lambda a, b: lax.add(a, b))(like, like).eqns
            output, taps[names[id(equation)]] = add.invars
            equations += [equation.replace(outvars=[output]), add.replace(outvars=equation.outvars)]
        else:
            equations.append(equation)
    return program.replace(
        eqns=equations,
        invars=[*program.invars, *(taps[name] for name in products)],
        outvars=[*program.outvars, *(equation.invars[0] for equation in products.values())],
        debug_info=program.debug_info._replace(arg_names=None, result_paths=None),
    )


def _products(program: core.Jaxpr, params: Tree) -> dict[str, core.JaxprEqn]:
    """Find the equation that multiplies by each layer's kernel."""
    leaves = dict(zip(program.invars, named(params), strict=True))
    layers = dict(layers_in(params))
    products = {}
    for equation in program.eqns:
        kind = equation.primitive.name
        operands = equation.invars
        leaf = leaves.get(operands[-1]) if operands and type(operands[-1]) is core.Var else None
        if leaf and kind == "convert_element_type":
            leaves[equation.outvars[0]] = leaf
        elif leaf and leaf.removesuffix("-kernel") in layers and _is_layer(equation):
            products[leaf.removesuffix("-kernel")] = equation
    return products


def _patches(x: Array, convolution: Any) -> Array:
    """Return [rows, *positions, inputs]: what each window covers, in the order of the kernel."""
    settings = convolution.params
    window = convolution.invars[1].aval.shape[:-2]
    positions = np.array(convolution.outvars[0].aval.shape[1:-1])
    sides = zip(settings["padding"], settings["lhs_dilation"], strict=True)
    padding = [(0, 0, 0), *((low, high, gap - 1) for (low, high), gap in sides), (0, 0, 0)]
    x = lax.pad(x, jnp.zeros((), x.dtype), padding)
    strides = settings["window_strides"]

    def at(offset: tuple[int, ...]) -> Array:
        first = np.multiply(offset, settings["rhs_dilation"])
        last = first + (positions - 1) * strides
        return lax.slice(x, (0, *first, 0), (len(x), *last + 1, x.shape[-1]), (1, *strides, 1))

    return jnp.concatenate([at(offset) for offset in np.ndindex(window)], -1)


def _is_layer(equation: core.JaxprEqn) -> bool:
    rank = getattr(equation.invars[1].aval, "ndim", 0) if len(equation.invars) == 2 else 0
    if equation.primitive.name == "conv_general_dilated":
        channels_last = equation.params["dimension_numbers"].lhs_spec[:2] == (0, rank - 1)
        return channels_last and equation.params["feature_group_count"] == 1
    return equation.primitive.name == "dot_general" and rank == 2


def _has_bias(layer: Tree) -> bool:
    return jnp.ndim(layer.get("bias", 0)) == 1
