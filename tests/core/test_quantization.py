import numpy as np
import pytest

from jaxcl.core.replay_buffer import Quantization
from jaxcl.utils.pytree import size_in_bytes
from tests.support import assert_same, finish, prepare, run, start, tiny

Y = np.arange(240) % 6
X = np.random.default_rng(0).normal(size=(240, 30)) + np.eye(30)[Y] * 3
FEATURES = {"data.source": {"x": X * np.logspace(-3, 3, 30) + 500, "y": Y}}

pytestmark = pytest.mark.filterwarnings("ignore:.*no test set")


def test_bytes_are_within_half_a_level_and_keep_zeros_and_constant_rows():
    x = np.maximum(X[:4].reshape(4, 2, 3, 5) * [[[[1]]], [[[1e4]]], [[[0]]], [[[1]]]], 0).astype(
        "f4"
    )
    x[3] = 7
    packing = Quantization("uint8")
    error = abs(packing.unpack(packing.pack(x)) - x)
    assert error[0].any() and (error.max((1, 2, 3)) <= np.ptp(x, (1, 2, 3)) / 509).all()
    assert not error[x == 0].any()


@pytest.mark.parametrize(("dtype", "row_bytes"), [("bfloat16", 60 + 4), ("uint8", 30 + 8 + 4)])
@pytest.mark.slow
def test_a_packed_memory_has_its_stated_size_and_replays_nearly_the_same(dtype, row_bytes):
    config, exact = tiny(FEATURES | {"memory.dtype": dtype}), run(tiny(FEATURES), "exact")
    run(config, stop_after=8)
    results, wave = run(config), finish(start(config))
    assert [own.rows[0]["memory_bytes"] for own in (results, exact)] == [20 * row_bytes, 20 * 124]
    assert size_in_bytes(wave.states().memory.rows) == 2 * 20 * row_bytes
    loss, expected = results.trace(seed=1).loss, exact.trace(seed=1).loss
    assert (loss != expected).any()
    np.testing.assert_allclose(loss, expected, rtol=0.01)
    assert_same(loss, wave.records[1].loss)


@pytest.mark.slow
def test_a_packed_memory_is_the_same_when_the_data_is_streamed():
    experiment = prepare(tiny(FEATURES | {"memory.dtype": "uint8"}))
    assert_same(*(finish(start(experiment, piece_bytes=n)).states() for n in (None, 9000)))
