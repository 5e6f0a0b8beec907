"""The C++ kernels as functions of float32 arrays, NHWC and HWIO. See `cpp/handlers.cc`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl.kernels import library


class Axis(NamedTuple):
    stride: int
    padding: int  # Before the image. What comes after it follows from the size of the result.
    dilation: int  # Of the image.


class Finish(NamedTuple):
    """The last step of a layer: relu(value × scale + bias + shortcut)."""

    scale: Array | None = None  # [channels]
    bias: Array | None = None
    shortcut: Array | None = None  # Shaped like the result.
    relu: bool = False

    @property
    def arrays(self) -> list[Array]:
        return [each for each in self[:3] if each is not None]

    @property
    def settings(self) -> list[bool]:
        return [*(each is not None for each in self[:3]), self.relu]


def convolve(
    lanes: int, x: Array, w: Array, size: Sequence[int], down: Axis, across: Axis, finish: Finish
) -> Array:
    """`size` is the height and width of the result."""
    shape, settings = (len(x), *size, w.shape[-1]), [*down, *across, *finish.settings]
    return call("convolve", lanes, [x, w, *finish.arrays], [shape], settings)[0]


def window_gradient(
    lanes: int, x: Array, of_y: Array, size: Sequence[int], down: Axis, across: Axis
) -> Array:
    """`size` is the height and width of the window."""
    shape = *size, x.shape[-1], of_y.shape[-1]
    return call("window_gradient", lanes, [x, of_y], [shape], [*down, *across])[0]


def sparse_product(lanes: int, x: Array, w: Array) -> Array:
    """x @ w, fast where most of each row of x is its least number."""
    return _product("sparse_product", lanes, x, w)


def dense_product(lanes: int, x: Array, w: Array) -> Array:
    """x @ w, fast where x has thousands of rows. w's columns must fill whole vectors."""
    return _product("dense_product", lanes, x, w)


def _product(handler: str, lanes: int, x: Array, w: Array) -> Array:
    arrays, shape = [x[:, None, None], w[None, None]], (len(x), 1, 1, w.shape[1])
    return call(handler, lanes, arrays, [shape], [])[0].reshape(len(x), -1)


def moments(lanes: int, x: Array, valid: Array) -> list[Array]:
    """The mean and variance of each channel over the valid images."""
    return call("moments", lanes, [x, valid], [x.shape[-1:]] * 2, [])


def normalise(lanes: int, x: Array, mean: Array, finish: Finish) -> Array:
    """finish(x − mean)"""
    return call("normalise", lanes, [x, mean, *finish.arrays], [x.shape], finish.settings)[0]


def normalise_backward(
    lanes: int, given: Sequence[Array], of_y: Array, relu: bool, y: Array | None
) -> list[Array]:
    """The gradients of x, the scale, the bias and any shortcut. `y` is None if there was none.

    `given` is x, valid, the mean, the inverse deviation, the scale and the bias.
    """
    arrays, shapes = [*given, of_y], [of_y.shape, of_y.shape[-1:], of_y.shape[-1:]]
    if y is not None:
        arrays, shapes = [*arrays, y], [*shapes, y.shape]
    return call("normalise_backward", lanes, arrays, shapes, [relu, y is not None])


def call(
    handler: str, lanes: int, arrays: Sequence[Array], shapes: Any, settings: Sequence[int]
) -> list[Array]:
    devices = max(1, jax.sharding.get_abstract_mesh().size)  # Of a sweep, which share the cores.
    results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    kernel = jax.ffi.ffi_call(library.target(handler, lanes), results, vmap_method="sequential")
    return list(kernel(*arrays, settings=np.array([*settings, devices], np.int64)))
