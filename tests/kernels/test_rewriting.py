"""Any convolution, wherever it stands in a program, by the C++ kernels and on XLA's path."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxcl import kernels
from tests.kernels.support import NHWC, assert_close

CASES = {
    "3x3": ((5, 9, 10, 3), (3, 3, 3, 4), (1, 1), "SAME", {}),
    "strided, even": ((5, 16, 18, 3), (3, 3, 3, 4), (2, 2), "SAME", {}),
    "strided, odd": ((5, 21, 21, 2), (3, 3, 2, 4), (2, 2), [(1, 1), (1, 1)], {}),
    "1x1, strided": ((5, 16, 16, 3), (1, 1, 3, 4), (2, 2), "VALID", {}),
    "uneven": ((3, 20, 14, 2), (5, 2, 2, 3), (2, 1), [(0, 2), (-1, 1)], {}),
    "dilated": ((3, 14, 14, 2), (3, 3, 2, 3), (1, 1), "SAME", {"rhs_dilation": (2, 3)}),
    "transposed": ((3, 6, 6, 2), (3, 3, 2, 3), (1, 1), [(2, 1), (2, 1)], {"lhs_dilation": (2, 2)}),
    "depthwise": ((3, 9, 9, 4), (3, 3, 1, 8), (1, 1), "SAME", {"feature_group_count": 4}),
    "small image": ((5, 4, 4, 6), (3, 3, 6, 4), (1, 1), "SAME", {}),
    "window fills the image": ((5, 9, 9, 2), (8, 8, 2, 3), (1, 1), "VALID", {}),
    "narrow, in tiles": ((3, 9, 12, 3), (3, 3, 3, 8), (1, 1), "SAME", {}),
    "tiles of two": ((3, 8, 10, 16), (3, 3, 16, 16), (1, 1), [(1, 1), (1, 1)], {}),
    "strided, as in PyTorch": ((3, 16, 16, 4), (3, 3, 4, 8), (2, 2), [(1, 1), (1, 1)], {}),
    "a stem": ((2, 24, 32, 3), (7, 7, 3, 4), (2, 2), [(3, 3), (3, 3)], {}),
    "strides beyond the window": ((2, 27, 24, 2), (2, 1, 2, 3), (3, 3), "VALID", {}),
    "channels first": ((5, 3, 9, 10), (4, 3, 3, 3), (1, 1), "SAME", {"dimension_numbers": None}),
    "1-d": ((5, 70, 3), (3, 3, 4), (1,), "SAME", {"dimension_numbers": ("NWC", "WIO", "NWC")}),
}


def looped(strides, padding, options):
    """Values and both gradients of a convolution, within a branch within a loop."""

    def loss(x, w):
        y = lax.conv_general_dilated(
            x, w, strides, padding, **{"dimension_numbers": NHWC} | options
        )
        return jnp.sin(y).sum(), y

    def step(_, inputs):
        gradients = jax.grad(loss, (0, 1), has_aux=True)
        x, w = inputs
        return None, lax.cond(x.sum() > 0, gradients, lambda x, w: gradients(-x, w), x, w)

    return lambda x, w: lax.scan(step, None, (x, w))[1]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("path", ["cpp", pytest.param("xla", marks=pytest.mark.slow)])
def test_values_and_gradients_equal_the_native_convolution(monkeypatch, path, case):
    monkeypatch.setenv("JAXCL_KERNELS", path)
    x_shape, w_shape, *settings = CASES[case]
    random, plain = np.random.default_rng(0), looped(*settings)
    x, w = (random.normal(size=(2, *shape)).astype(np.float32) / 3 for shape in (x_shape, w_shape))
    with jax.default_matmul_precision("highest"):
        ours, native = jax.jit(kernels.tuned(plain))(x, w), jax.jit(plain)(x, w)
    assert_close(ours, native, tolerance=2e-5)


@pytest.mark.parametrize(
    ("x", "w", "dtype", "options"),
    [
        ((1, 8, 8, 1), (8, 8, 1, 1), np.int32, {}),  # Too large a sum for float32.
        ((0, 10, 10, 3), (3, 3, 3, 8), np.float32, {}),
        ((2, 8, 8, 0), (8, 8, 0, 4), np.float32, {}),
        ((2, 16, 16, 2), (1, 1, 2, 4), np.float32, {"lhs_dilation": (2, 2)}),
    ],
)
def test_integers_empty_shapes_and_windows_that_meet_no_input(x, w, dtype, options):
    def plain(x, w):
        strides, padding = options.get("lhs_dilation", (1, 1)), [(len(options), 0)] * 2
        return lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=NHWC, **options)

    operands = np.full(x, 1001, dtype), np.full(w, 1003, dtype)
    np.testing.assert_array_equal(jax.jit(kernels.tuned(plain))(*operands), plain(*operands))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads the CPU compiler's output")
@pytest.mark.parametrize("case", ["3x3", "strided, even", "small image", "channels first"])
def test_only_channels_last_convolutions_are_left_in_a_loop(monkeypatch, case):
    monkeypatch.setenv("JAXCL_KERNELS", "xla")
    x_shape, w_shape, *settings = CASES[case]

    def layouts(function):
        compiled = jax.jit(function).lower(np.ones((2, *x_shape)), np.ones((2, *w_shape))).compile()
        return set(re.findall(r"dim_labels=([\w>-]+)", compiled.as_text()))

    assert layouts(kernels.tuned(looped(*settings))) == {"b01f_01io->b01f"}
