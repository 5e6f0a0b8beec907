"""A GPU's way through a chunk, run on the CPU beside the CPU's own."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxcl.core import replay_buffer
from jaxcl.parallel.compiled import Trips
from jaxcl.parallel.static_calls import StaticCalls
from jaxcl.utils import branching
from tests.support import run, tiny

CONVOLUTIONAL = {"model.name": "slim_resnet18", "model.width": 4, "stream.epochs": 1}


@pytest.mark.parametrize(
    "changes",
    [
        {"methods": "er_ed", "stream.epochs": 7, "evaluation.gradients": True},
        pytest.param({"methods": "stable", "stream.online": True}, marks=pytest.mark.slow),
        pytest.param({"methods": "icarl", "evaluation.every": 3}, marks=pytest.mark.slow),
        pytest.param({"stream.epochs": 7, "evaluation.every": 0}, marks=pytest.mark.slow),
        pytest.param(CONVOLUTIONAL | {"stream.class_order": "shuffled"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_static_calls_give_the_same_runs(changes, monkeypatch):
    config = tiny(changes | {"seeds": "0,1"})
    looped = run(config, "looped")
    monkeypatch.setattr(branching, "stalls", lambda: True)
    cut = run(config, "cut")  # Its calls have `trips`, and so are traced anew.
    for ours, theirs in zip(cut._records, looped._records, strict=True):
        np.testing.assert_allclose(ours.loss, theirs.loss, rtol=1e-4)
        np.testing.assert_allclose(ours.scalars, theirs.scalars, rtol=1e-3, atol=1e-5)
        np.testing.assert_array_equal(ours.step, theirs.step)
        np.testing.assert_array_equal(ours.probe_correct, theirs.probe_correct)
        np.testing.assert_array_equal(ours.test_correct, theirs.test_correct)


@given(st.lists(st.integers(0, 90), min_size=1), st.sampled_from([(9, 10), (3, 30)]), st.booleans())
def test_each_step_is_made_once_and_then_has_all_its_rows_evaluated(rows, shape, spatial):
    evaluated = []
    for line, trips in StaticCalls(shape, spatial).cut(np.array(rows)):
        assert line == len(evaluated) - (not trips.trains) and trips.probe_blocks <= shape[0]
        evaluated[line:] = [trips.probe_blocks * shape[1]] * trips.lines
    assert all(bool(a) == bool(b) and a >= b for a, b in zip(evaluated, rows, strict=True))


def test_few_programs_serve_a_growing_probe():
    calls = StaticCalls((44, 1000), spatial=True).cut(np.arange(1, 44_000, 100))
    probes = {Trips(1, False, blocks) for blocks in (11, 22, 33, 44)}
    assert {trips for _, trips in calls} == {Trips(1, True, 0), *probes}


@given(st.integers(0, 2**32), st.sampled_from([3, 2**32]))
def test_sorting_keeps_the_rows_that_the_radix_selection_keeps(seed, priorities):
    rng = np.random.default_rng(seed)
    rows = rng.integers(priorities, size=40, dtype="u4"), rng.integers(4, size=40, dtype="i4")
    present = rng.random(40) < 0.8
    quota = rng.integers(np.bincount(rows[1][present], minlength=4) + 1, dtype="i4")
    np.testing.assert_array_equal(
        jax.jit(replay_buffer._lowest_by_sorting)(*rows, present, quota),
        jax.jit(replay_buffer._lowest)(*rows, present, quota),
    )
