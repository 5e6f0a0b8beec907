import dataclasses
import functools
import re

import jax
import numpy as np
import pytest

from jaxcl import methods
from jaxcl.parallel import compiled
from tests.support import SMALL_RESNET, chunk_arguments, finish, start, tiny


def products(network, recipe=methods.er_mt_ed):
    """Each matrix product and convolution of a chunk, as a GPU gets it."""
    layout, arguments = chunk_arguments(recipe(), network)
    chunk = jax.jit(functools.partial(compiled.chunk.__wrapped__, layout))
    text = chunk.trace(**arguments).lower(lowering_platforms=("cuda",)).as_text()
    assert "@jaxcl_" not in text
    found = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    assert len(found) > 10
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "recipe"),
    [
        ("highest", methods.er_mt_ed),
        ("high", methods.er_mt_ed),
        ("highest", methods.scr),
        ("highest", methods.icarl),
    ],
)
def test_every_product_has_the_configured_precision_whatever_jaxs_default(precision, recipe):
    with jax.default_matmul_precision("bfloat16"):
        found = products(dataclasses.replace(SMALL_RESNET, precision=precision), recipe)
    assert all(re.search(rf"\b{precision.upper()}\b", line) for line in found)


@pytest.mark.slow
def test_muon_and_a_fitted_head_stay_exact_at_the_devices_own_precision():
    found = products(dataclasses.replace(SMALL_RESNET, precision="default"), methods.steady)
    assert not any("HIGHEST" in line for line in found if "convolution" in line)
    inexact = [line for line in found if "dot_general" in line and "HIGHEST" not in line]
    assert len(inexact) <= 6 < len(found) - len(inexact), inexact  # The network's own head.


@pytest.mark.slow
def test_bfloat16_computes_close_to_float32_and_stores_float32():
    coarse = dataclasses.replace(SMALL_RESNET, dtype="bfloat16")
    assert all(re.search(r": \(tensor<\S*bf16>, tensor<\S*bf16>\)", p) for p in products(coarse))
    losses = []
    for network in SMALL_RESNET, coarse:
        layout, arguments = chunk_arguments(methods.er_mt_ed(), network)
        states, log = compiled.chunk(layout, **arguments)
        stored = jax.tree.leaves((states.student, states.ema, states.optimizer))
        assert {leaf.dtype.name for leaf in stored} == {"float32"}
        losses.append(log.loss)
    np.testing.assert_allclose(*losses, rtol=0.02)
    assert not np.allclose(*losses, rtol=1e-5)


@pytest.mark.slow
def test_updates_too_small_for_bfloat16_still_reach_the_weights_and_their_average():
    changes = {"methods": "er_mt_ed", "compute.dtype": "bfloat16", "optimizer.learning_rate": 1e-5}
    wave = start(tiny(changes))
    initial = wave.states().student.params["head"]["bias"]
    final = finish(wave).states()
    for weights in final.student, final.ema:
        change = np.abs(weights.params["head"]["bias"] - initial)
        assert 0 < np.median(change) < 2**-9 * np.median(np.abs(initial))
