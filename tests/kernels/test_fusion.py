"""What follows a convolution must come out the same, whether or not its kernel takes it on."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.nn import relu

from jaxcl.kernels import tuned
from tests.kernels.support import NHWC, assert_close, kernels_in, needs_kernels, normal
from tests.support import SMALL_RESNET

pytestmark = needs_kernels

# y and z are the results of two convolutions, x is an image, and a and b are by channel.
FUSED = {
    "a block's end": lambda y, z, x, a, b: relu((y - a) * b + a + x),
    "a projected shortcut": lambda y, z, x, a, b: relu(z * a + (y * b - a)),
    "operands first, and numbers": lambda y, z, x, a, b: jnp.maximum(x + (a + 2 * (b * y)), 0),
    "only a ReLU": lambda y, z, x, a, b: relu(y),
    "capped": lambda y, z, x, a, b: jnp.minimum(relu(y * a + b), 6),
    "capped by channel": lambda y, z, x, a, b: jnp.minimum(a, y + x),
}
OTHERS = {
    "subtracted": lambda y, z, x, a, b: relu(a - y) + (x - z),
    "scaled after the shortcut": lambda y, z, x, a, b: relu((y + x) * a),
    "shifted after the ReLU": lambda y, z, x, a, b: relu(y) + a,
    "a ReLU after the cap": lambda y, z, x, a, b: relu(jnp.minimum(y, a)),
    "capped twice": lambda y, z, x, a, b: jnp.minimum(jnp.minimum(y, a), b),
    "capped by position": lambda y, z, x, a, b: jnp.minimum(y, x),
    "two shortcuts": lambda y, z, x, a, b: y + x + z,
    "needed twice": lambda y, z, x, a, b: (relu(h := y * a), h, z + z),
    "returned": lambda y, z, x, a, b: (y, relu(y)),
    "by position": lambda y, z, x, a, b: (y * x, z + x[..., :1]),
    "by image": lambda y, z, x, a, b: (y * x[:, :1, :1], z + x[:1]),
    "another floor": lambda y, z, x, a, b: (jnp.maximum(y, 1), jnp.maximum(z, a)),
    "other activations": lambda y, z, x, a, b: (jax.nn.relu6(y), jax.nn.leaky_relu(z)),
    "a ReLU that a call drops": lambda y, z, x, a, b: jax.jit(lambda v: (relu(v), v)[1])(y),
    "rounded on purpose": lambda y, z, x, a, b: (y * 0 + 1.001).astype("f2").astype("f4") - 1,
    "to integers": lambda y, z, x, a, b: (y * 0 + 2.5).astype(int) * a,
    "broadcast": lambda y, z, x, a, b: y + jnp.stack([x, z]),
}


def lowered_and_compared(after):
    def network(x, w, v, a, b):
        y, z = (lax.conv_general_dilated(x, k, (1, 1), "SAME", None, None, NHWC) for k in (w, v))
        return after(y, z, x, a, b)

    operands = normal(0, (2, 7, 6, 20), (3, 3, 20, 20), (1, 1, 20, 20), (20,), (20,))
    lowered = jax.jit(tuned(network)).lower(*operands)
    assert_close(lowered.compile()(*operands), network(*operands))
    return lowered


def passes_over_images(lowered):
    return re.findall(
        r"stablehlo\.(add|multiply|subtract|maximum|minimum) .*<\d\d?x\d+x[2-9]x\d+xf32>\n",
        lowered.as_text(),
    )


@pytest.mark.parametrize("case", FUSED)
def test_a_scale_a_shift_a_shortcut_a_relu_and_a_cap_are_taken_on(case):
    assert not passes_over_images(lowered_and_compared(FUSED[case]))


@pytest.mark.parametrize("case", OTHERS)
def test_anything_else_is_left_as_it_was(case):
    assert kernels_in(lowered_and_compared(OTHERS[case]))


def test_a_resnet_infers_in_its_convolutions_alone():
    arguments = SMALL_RESNET.weight_shapes, jnp.zeros((5, 8, 8, 3))
    assert len(passes_over_images(jax.jit(SMALL_RESNET.predict).lower(*arguments))) > 12
    ours = jax.jit(tuned(SMALL_RESNET.predict)).lower(*arguments)
    assert passes_over_images(ours) == ["subtract"]  # The input's normalisation.


def test_bfloat16_comes_out_as_bfloat16_and_its_products_are_summed_in_float32():
    def network(x, w, a, dense):
        y = lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=NHWC)
        return relu((y.astype(jnp.float32) * a).astype(y.dtype) + x).reshape(2, -1) @ dense

    x, w, a, dense = normal(0, (2, 4, 4, 16), (3, 3, 16, 16), (16,), (256, 5))
    operands = x.astype(jnp.bfloat16), w.astype(jnp.bfloat16), a, dense.astype(jnp.bfloat16)
    lowered = jax.jit(tuned(network)).lower(*operands)
    assert re.search(r"dot_general.*bf16>\) -> tensor<2x5xf32>", lowered.as_text())
    assert_close(lowered.compile()(*operands), network(*operands), tolerance=0.02)
