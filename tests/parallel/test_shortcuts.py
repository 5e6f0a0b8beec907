"""Leaving out padding and the teacher's repeated passes must change nothing but rounding."""

import jax
import numpy as np
import pytest
from flax import nnx

from jaxcl.parallel import shortcuts
from jaxcl.parallel.shortcuts import Shortcuts
from jaxcl.parallel.workload import Workload
from tests.support import (
    SMALL_RESNET,
    assert_same,
    finish,
    on_one_device,
    prepare,
    run,
    small_resnet,
    start,
    tiny,
    traces,
)

ER_ED = {"methods": "er_ed"}
UNEVEN = {"stream.class_order": "shuffled", "data.classes": 7, "data.train_per_class": None}


@pytest.fixture
def always(monkeypatch):
    return lambda: monkeypatch.setattr(shortcuts, "_WORTHWHILE", {"other": 0})


def of(changes, layout=None):
    return shortcuts.choose(prepare(tiny(changes)), (layout or on_one_device(2)).vectorised)


@pytest.mark.parametrize(
    ("changes", "piece_bytes"),
    [
        ({}, 9000),
        pytest.param(UNEVEN, None, marks=pytest.mark.slow),
        pytest.param({"methods": "er_lwf", "memory.size": 0}, None, marks=pytest.mark.slow),
        pytest.param(
            {"model.network": small_resnet, "model.width": None}, None, marks=pytest.mark.slow
        ),
    ],
)
def test_a_run_with_savings_is_the_run_without(always, changes, piece_bytes):
    experiment = prepare(tiny(ER_ED | changes))
    plain = finish(start(experiment))
    always()
    saving = finish(start(experiment, piece_bytes=piece_bytes))
    assert saving._shortcuts == ("methods" not in changes, True) and not any(plain._shortcuts)
    for ours, theirs in zip(saving.records, plain.records, strict=True):
        np.testing.assert_allclose(ours.loss, theirs.loss, 2e-3)


@pytest.mark.slow
def test_it_resumes_exactly_within_a_task_and_the_plan_compiles_what_runs(always, compilations):
    always()
    config = tiny(ER_ED)
    expected = traces(run(config, "whole"))
    names = [event["fun_name"] for event in compilations]
    assert names.count("jit(teach)") == names.count("jit(chunk)") == 1
    run(config, stop_after=8)
    assert_same(traces(run(config)), expected)


@pytest.mark.slow
def test_the_network_sees_no_padding_and_the_teacher_is_not_passed_in_a_step(always):
    rows = []

    class Counting(nnx.Module):
        def __init__(self, classes, rngs):
            self.head = nnx.Linear(64, classes, rngs=rngs)

        def __call__(self, x, train):
            jax.debug.callback(lambda: rows.append((train, len(x))))
            return self.head(x.reshape(len(x), -1))

    always()
    changes = {"model.network": Counting, "model.width": None, "seeds": "0", "evaluation.every": 0}
    wave = start(tiny(ER_ED | changes))
    for expected in 16, 32:
        wave.advance(1)
        jax.effects_barrier()
        rows.clear()
        wave.advance(4)
        jax.effects_barrier()
        assert rows == [(True, expected)] * 4
        wave.advance(1)


def test_they_apply_only_where_they_are_exact(always):
    assert of(ER_ED) == Shortcuts(False, False)  # Too small to repay compiling.
    always()
    assert of(ER_ED) == Shortcuts(skip_padding=True, tabulate_teacher=True)
    assert (
        of({})
        == of({"methods": "er_mt_ed"})
        == Shortcuts(skip_padding=True, tabulate_teacher=False)
    )
    assert not of(ER_ED | {"augmentation.flip": True}).tabulate_teacher
    assert not of(
        ER_ED | {"stream.epochs": 1, "memory.size": 120}
    ).tabulate_teacher  # It would cost more.
    assert of(ER_ED | {"stream.online": True}) == of(ER_ED, on_one_device(1, 2)) == (False, False)


def test_the_work_left_leaves_out_the_passes_that_are_not_made(always):
    # Three tasks of 40 rows, with six steps of 16 + 16 rows each, and a memory of 20.
    experiment = prepare(tiny(ER_ED))
    assert Workload(experiment).left()[0] == 18 * 32 * 3 + 12 * 32
    assert Workload(prepare(tiny(ER_ED | {"stream.online": True}))).left()[0] == 18 * 32 * 4
    always()
    workload = Workload(experiment)
    assert workload.left(stop=6)[0] == 6 * 16 * 3
    assert workload.left(starts=[6, 12])[0] == (12 + 6) * 32 * 3 + (2 + 1) * (20 + 40)


def test_multiplications_are_counted():
    assert prepare(tiny()).network.multiplications == 64 * 16 + 16 * 16 + 16 * 6
    stem, first, second = 64 * 27 * 4, 64 * 2 * 36 * 4, 16 * (36 + 72 + 4) * 8
    assert SMALL_RESNET.multiplications == stem + first + second + 8 * 4
