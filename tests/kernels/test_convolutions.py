"""The C++ convolutions against XLA's own."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from jax import lax

from jaxcl.kernels import library, tuned
from tests.kernels.support import (
    NHWC,
    assert_close,
    kernels_in,
    needs_kernels,
    normal,
    widths,
    with_lanes,
)

pytestmark = needs_kernels


@st.composite
def layers(draw):
    """Images, a window, strides and padding. Half of them suit Winograd's form."""

    def pair(least, most):
        return draw(st.tuples(st.integers(least, most), st.integers(least, most)))

    usual = draw(st.booleans())
    window, strides = (
        ((3, 3), (draw(st.integers(1, 2)),) * 2) if usual else (pair(1, 5), pair(1, 3))
    )
    padding = pair(-1, 3), pair(-1, 3)
    sides = zip(pair(1, 19), window, padding, strict=True)
    size = [max(n, k - sum(own), 1 - min(own[0], 0) - min(own[1], 0)) for n, k, own in sides]
    inputs, outputs = pair(1, 52)
    return (draw(st.integers(1, 7)), *size, inputs), (*window, inputs, outputs), strides, padding


def with_gradients(strides, padding, pad_first=False):
    """XLA's own convolution misreads some negative paddings, and is spared them by `pad_first`."""

    def function(x, w):
        def convolve(x, w):
            if pad_first:
                x = lax.pad(x, 0.0, [(0, 0, 0), *((*own, 0) for own in padding), (0, 0, 0)])
            left = "VALID" if pad_first else padding
            options = {"dimension_numbers": NHWC, "feature_group_count": x.shape[3] // w.shape[2]}
            return lax.conv_general_dilated(x, w, strides, left, **options)

        y, pull_back = jax.vjp(convolve, x, w)
        return y, *pull_back(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))

    return function


def check(layer, mapped=False):
    x, w, *how = layer
    operands = normal(0, (2, *x) if mapped else x, (2, *w) if mapped else w)
    over_runs = jax.vmap if mapped else lambda function: function
    native = jax.jit(over_runs(with_gradients(*how, pad_first=True)))(*operands)
    for lanes in widths():
        with with_lanes(lanes):
            ours = jax.jit(over_runs(tuned(with_gradients(*how)))).lower(*operands)
        assert len(kernels_in(ours)) >= 2 and "stablehlo.convolution" not in ours.as_text()
        assert_close(ours.compile()(*operands), native)


NO_SHRINKING = Phase.explicit, Phase.generate  # Each try compiles.
SAME = (1, 1), (1, 1)


@settings(max_examples=3, phases=NO_SHRINKING)  # The slow test below draws many more.
@given(layers(), st.booleans())
@example(((1, 1, 1, 1), (1, 1, 1, 1), (1, 1), ((0, 0), (0, 0))), False)
@example(((9, 21, 21, 20), (3, 3, 20, 20), (1, 1), SAME), False)  # Many blocks and parts.
@example(((5, 21, 21, 20), (3, 3, 20, 40), (2, 2), SAME), True)
def test_values_and_both_gradients_equal_the_native_ones(layer, mapped):
    check(layer, mapped)


@pytest.mark.slow
@settings(max_examples=50, phases=NO_SHRINKING)
@given(layers(), st.booleans())
@example(((3, 4, 5, 200), (3, 3, 200, 170), (1, 1), SAME), False)  # By panels.
@example(((2, 4, 4, 320), (3, 3, 320, 64), (1, 1), SAME), False)  # Deeper than one piece.
@example(((45, 8, 8, 192), (3, 3, 192, 170), (1, 1), SAME), False)  # In slices.
@example(((3, 7, 7, 640), (1, 1, 640, 450), (1, 1), ((0, 0), (0, 0))), False)
@example(((2, 5, 5, 400), (3, 3, 400, 310), (2, 2), SAME), False)
@example(((3, 8, 16, 130), (3, 3, 130, 170), (2, 2), SAME), False)
@example(((9, 32, 31, 20), (3, 3, 20, 40), (2, 2), ((0, 1), (1, 1))), False)
@example(((2, 33, 30, 3), (7, 7, 3, 64), (2, 2), ((3, 3), (3, 3))), False)
@example(((64, 84, 84, 3), (3, 3, 3, 20), (1, 1), SAME), False)  # A long sum.
@example(((3, 11, 11, 40), (1, 1, 40, 80), (2, 2), ((0, 0), (0, 0))), True)
def test_many_more_layers(layer, mapped):
    check(layer, mapped)


@st.composite
def depthwise_layers(draw):
    (*images, _), (*window, _, _), *how = draw(layers())
    channels = draw(st.integers(4, 70))
    return (*images, channels), (*window, 1, channels), *how


@settings(max_examples=2, phases=NO_SHRINKING)
@given(depthwise_layers())
@example(((9, 15, 14, 36), (3, 3, 1, 36), (2, 2), SAME))
def test_depthwise_layers(layer):
    check(layer)


@pytest.mark.slow
@settings(max_examples=25, phases=NO_SHRINKING)
@given(depthwise_layers())
@example(((2, 9, 9, 20), (7, 7, 1, 20), (1, 1), ((3, 3), (3, 3))))
def test_many_more_depthwise_layers(layer):
    check(layer)


@pytest.mark.parametrize("path", ["cpp", "xla"])
def test_a_padding_that_cuts_one_side_and_adds_to_the_other(monkeypatch, path):
    monkeypatch.setenv("JAXCL_KERNELS", path)
    how, operands = ((1, 1), ((0, 0), (-1, 1))), normal(0, (3, 3, 3, 11), (3, 3, 11, 1))
    expected = with_gradients(*how, pad_first=True)(*operands)
    assert_close(jax.jit(tuned(with_gradients(*how)))(*operands), expected)


def test_a_worked_example():
    """A window of ones counts the pixels under it, and a weight's gradient those that it meets."""
    x, w = np.ones((1, 5, 5, 16), np.float32), np.ones((3, 3, 16, 16), np.float32)

    def total(w, x):
        y = lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=NHWC)
        return y.sum(), y

    of_w, y = jax.jit(tuned(jax.grad(total, has_aux=True)))(w, x)
    np.testing.assert_allclose(y[0, ..., 7], 16 * np.outer(*[[2, 3, 3, 3, 2]] * 2), 1e-5)
    np.testing.assert_allclose(of_w[..., 3, 9], np.outer(*[[4, 5, 4]] * 2), 1e-5)


def test_a_number_that_is_not_finite_stays_within_its_image_and_is_not_hidden_by_a_relu():
    x, w = normal(0, (3, 6, 6, 20), (3, 3, 20, 20))
    x[1, 2, 2, 0] = np.nan

    def layer(x, w):
        return jax.nn.relu(lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=NHWC))

    y = np.asarray(jax.jit(tuned(layer))(x, w))
    assert np.isnan(y[1, 1:4, 1:4]).all() and np.isfinite(y[::2]).all()


_ON_CORES = """
import hashlib, os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import jax
from jaxcl.kernels import tuned
from tests.kernels.test_convolutions import SAME, normal, with_gradients

for strides in (1, 1), (2, 2):
    function = jax.jit(tuned(with_gradients(strides, SAME)))
    for _ in range(3):
        results = function(*normal(0, (21, 18, 18, 20), (3, 3, 20, 40)))
        results += function(*normal(0, (3, 8, 8, 80), (3, 3, 80, 100)))
        results += function(*normal(0, (21, 18, 18, 20), (3, 3, 1, 20)))
        print(strides, hashlib.sha256(b"".join(a.tobytes() for a in results)).hexdigest())
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="sets a process's cores")
def test_no_bit_depends_on_the_number_of_cores_or_on_chance(pytestconfig):
    command = sys.executable, "-c", _ON_CORES
    one, many = (
        subprocess.check_output([*command, cores], cwd=pytestconfig.rootpath).splitlines()
        for cores in ("1", "8")
    )
    assert one == many and len(one) == 6 and len(set(one)) == 2


X, W, Y, PLAIN = (2, 5, 5, 16), (3, 3, 16, 16), (2, 5, 5, 16), [1, 1, 1] * 2


@pytest.mark.parametrize(
    ("handler", "arguments", "results", "given", "message"),
    [
        ("convolve", [X, (3, 3, 8, 16)], [Y], [*PLAIN, 0, 0, 0, 0, 0], "do not match"),
        ("convolve", [X, W], [(3, 5, 5, 16)], [*PLAIN, 0, 0, 0, 0, 0], "do not match"),
        ("convolve", [X, (3, 3, 16, 3)], [(2, 5, 5, 3)], [*PLAIN, 0, 0, 0, 0, 0], "more channels"),
        ("convolve", [X, W, (15,)], [Y], [*PLAIN, 1, 0, 0, 0, 0], "each channel"),
        ("convolve", [X, W, (2, 5, 4, 16)], [Y], [*PLAIN, 0, 0, 1, 0, 0], "same shape"),
        ("convolve", [X, W], [Y], [*PLAIN, 0, 0, 1, 0, 0], "too few arrays"),
        ("convolve", [X, W, Y], [Y], [*PLAIN, 0, 0, 0, 0, 0], "too many"),
        ("convolve", [X, W], [Y], [1, 1], "too few settings"),
        ("convolve", [X[1:], W], [Y], [*PLAIN, 0, 0, 0, 0, 0], "dtype or rank"),
        ("convolve", [(2, 0, 5, 16), W], [Y], [*PLAIN, 0, 0, 0, 0, 0], "empty"),
        ("convolve", [X, W], [Y], [0, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0], "stride"),
        ("window_gradient", [X, Y], [W], [1, 1, 2] * 2, "dilated"),
        ("sparse_product", [X, (1, 1, 16, 16)], [Y], [], "do not match"),
        ("moments", [X, (2,)], [(16,)] * 2, [], "dtype or rank"),
        ("normalise", [X, (16,)], [(2, 5, 5, 17)], [0, 0, 0, 0, 0], "same shape"),
    ],
)
def test_a_handler_refuses_what_it_was_not_built_for(handler, arguments, results, given, message):
    arrays = [jnp.ones(shape) for shape in arguments]
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=message):
        jax.block_until_ready(library.call(handler, library.widest(), arrays, results, given))
