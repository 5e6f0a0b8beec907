"""Dense layers: on inputs that are mostly background, on tokens, and in bfloat16."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxcl.kernels import Program, products, tuned
from tests.kernels.support import (
    assert_close,
    kernels_in,
    needs_kernels,
    normal,
    widths,
    with_lanes,
)

pytestmark = needs_kernels


def on_a_background(x, share):
    """Each row gets its own, which that share of its numbers stands out from."""
    return np.maximum(x, np.quantile(x, 1 - share, -1, keepdims=True)).astype(np.float32)


@settings(max_examples=10)
@given(st.integers(1, 300), st.integers(16, 300), st.integers(16, 200), st.floats(0, 1))
@example(129, 784, 400, 0.2)
def test_the_sparse_product_is_numpys_at_any_density(rows, inputs, outputs, share):
    x, w = normal(0, (2, rows, inputs), (2, inputs, outputs))
    x = on_a_background(x, share)
    for lanes in widths():
        with with_lanes(lanes):
            ours = jax.vmap(lambda x, w: products.by_kernel("sparse_product", x, w))(x, w)
        assert_close(ours, (x.astype(float) @ w).astype(np.float32))


@pytest.mark.parametrize(("share", "by_kernel"), [(0.2, True), (0.5, False)])
def test_a_large_layer_takes_the_kernel_only_for_sparse_inputs(share, by_kernel):
    x, w = normal(0, (40, 600), (600, 130))
    x, product = on_a_background(x, share), jax.jit(tuned(jnp.matmul))
    kernel = products.by_kernel("sparse_product", x, w)
    assert np.array_equal(product(x, w), kernel) == by_kernel
    assert_close(product(x, w), x @ w)
    assert not kernels_in(product.lower(x[:, :64], w[:64]))


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_is_not_skipped(bad):
    x, w = normal(0, (3, 50), (50, 20))
    x = on_a_background(x, 0.1)
    for column in 0, 49:
        spoilt = x.copy()
        spoilt[1, column] = bad
        finite = np.isfinite(products.by_kernel("sparse_product", spoilt, w))
        assert finite[::2].all() and not finite[1].any()
    w[x[0].argmin(), 7] = bad
    assert not np.isfinite(products.by_kernel("sparse_product", x, w)[0, 7])


@pytest.mark.parametrize(
    ("formula", "a", "b"),
    [
        ("btd,df->btf", (3, 49, 32), (32, 70)),
        ("bthd,hdf->fbt", (3, 9, 4, 32), (4, 32, 70)),
        ("bd,df->bf", (1, 300), (300, 1)),
        ("bd,df->bf", (200, 1), (1, 200)),
        ("bhqk,bkhd->bqhd", (20, 4, 49, 49), (20, 49, 4, 32)),  # XLA has no wide form of this.
    ],
)
def test_bfloat16_products_and_their_gradients(formula, a, b):
    def function(a, b):
        y, pull_back = jax.vjp(lambda a, b: jnp.einsum(formula, a, b), a, b)
        return y, pull_back(y)

    operands = [each.astype(jnp.bfloat16) for each in normal(0, a, b)]
    assert_close(Program(tuned(function))(*operands), function(*operands), tolerance=0.02)


@settings(max_examples=4)
@given(st.integers(32, 200), st.integers(128, 300), st.integers(128, 300))
@example(50, 3072, 400)  # In slices.
def test_a_layer_on_tokens_is_numpys(tokens, inputs, outputs):
    x, w = normal(0, (4, tokens, inputs), (inputs, outputs))
    for lanes in widths():
        with with_lanes(lanes):
            y = Program(tuned(lambda x, w: x @ w))(x, w)
        assert_close(y, (x.astype(float) @ w).astype(np.float32))


def test_a_layer_on_tokens_and_its_inputs_gradient_take_the_kernel():
    def function(x, w):
        y, pull_back = jax.vjp(jnp.matmul, x, w)
        return y, pull_back(y)

    operands, ours = normal(0, (4, 37, 144), (144, 192)), Program(tuned(function))
    assert_close(ours(*operands), function(*operands))
    assert ours.lower(*operands).as_text().count("jaxcl_convolve") == 2
