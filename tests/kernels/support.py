import re
from unittest import mock

import chex
import jax
import numpy as np
import pytest

from jaxcl.kernels import library

NHWC = "NHWC", "HWIO", "NHWC"

needs_kernels = pytest.mark.skipif(
    jax.default_backend() != "cpu" or not library.wanted(), reason="XLA's path is chosen"
)


def widths():
    """Each that this machine can run. One that fails to build fails the test."""
    return [lanes for lanes in (4, 8, 16) if lanes <= library.widest()]


def with_lanes(lanes):
    """As on a machine whose widest vectors have so many."""
    assert library.lanes_for(lanes) == lanes
    return mock.patch.object(library, "widest", lambda: lanes)


def normal(seed, *shapes):
    random = np.random.default_rng(seed)
    return [random.normal(size=shape).astype(np.float32) for shape in shapes]


def assert_close(ours, native, tolerance=1e-4):
    """Relative to the largest number of each array."""
    chex.assert_trees_all_equal_shapes_and_dtypes(ours, native)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(native), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max())


def kernels_in(lowered):
    return re.findall(r"@(jaxcl_\w+)", lowered.as_text())
