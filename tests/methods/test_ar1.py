import dataclasses
import functools
import itertools

import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

from jaxcl import methods
from jaxcl.core import replay_buffer
from jaxcl.methods.parts import ar1
from jaxcl.methods.parts.ar1 import RandomReplacement
from jaxcl.models.layers import BatchNorm
from jaxcl.prepare.sweep import Sweep
from jaxcl.streams.purposes import StreamPurpose, generator
from tests import reference_ar1
from tests.support import assert_same, finish, on_one_device, prepare, start, tiny

# 3 classes, and then 9 tasks of half a class. The memory is too small to keep every class.
NIC = {
    "data.train_per_class": 45,
    "stream.visits": 2,
    "stream.first_task_classes": 3,
    "stream.tasks": 10,
    "stream.first_task_epochs": 3,
    "stream.batch_size": 8,
    "model.mask_unseen": False,
    "memory.size": 11,
    "optimizer.learning_rate": 0.02,
    "optimizer.weight_decay": 0.01,
    "optimizer.reset": "once",
}


class Normalised(nnx.Module):
    def __init__(self, shape, classes, rngs, width):
        self.dense = nnx.Linear(64, width, use_bias=False, rngs=rngs)
        self.norm = BatchNorm(width)
        self.head = nnx.Linear(width, classes, use_bias=False, rngs=rngs)

    def __call__(self, x, valid):
        return self.head(nnx.relu(self.norm(self.dense(x.reshape(len(x), -1)), valid)))


def nic(method, settings=None, changes=None):
    # The limits reach their caps within the first task, and the later statistics move visibly.
    settings = {"renorm.growth": 0.004, "renorm.rate": 0.002} | (settings or {})
    own = {f"recipes.{method}.{path}": value for path, value in settings.items()}
    experiment = prepare(tiny(NIC | {"methods": method} | own | (changes or {})))
    network = dataclasses.replace(experiment.network, architecture=Normalised)
    return dataclasses.replace(experiment, spec=experiment.spec.replace(network=network))


@pytest.mark.parametrize(
    ("method", "settings", "changes"),
    [
        ("ar1", {"si.weight": 200}, {"optimizer.later_learning_rate": 0.01}),
        ("ar1_class_weight", {"cwr.rule": "once", "cwr.serve_consolidated": True}, {}),
        ("ar1_undersample", {}, {}),
    ],
    ids=str,
)
@pytest.mark.usefixtures("unoptimised")
def test_whole_runs_match_numpy(method, settings, changes):
    experiment = nic(method, settings, changes)
    wave, data, config = start(experiment), experiment.stream.dataset, experiment.config
    dense, memories = wave.states().student.params["dense"]["kernel"], {0: None}
    while wave.live:
        wave.advance(1000)
        memories[wave.step] = wave.states().memory
    (mean,), (std,) = data.normalisation

    def scaled(x):
        return (x.reshape(len(x), 64) - mean) / std

    x, y, x_test = scaled(data.train.x[:]), data.train.y, scaled(data.test.x[:])
    for row, record in enumerate(wave.records):
        plan, recipe = experiment.batch_plan(row), experiment.spec.method
        learner = reference_ar1.Learner(dense[row], data.classes, config.optimizer, recipe)
        stream, loss, probed, tested = plan.stream, [], [], []
        for task in range(stream.tasks):
            old_x, old_y = x[:0], y[:0]
            if (stored := memories[len(loss)]) is not None:
                old_x, old_y = scaled(stored.rows["x"][row]), stored.rows["y"][row]
            rows, steps = _steps(plan, task, old_y, pooled=method == "ar1_undersample")
            learner.start_task(y[rows], old_y)
            probe = x[stream.probe], y[stream.probe], stream.started[task]
            for new, slots in steps:
                batch = np.vstack([x[new], old_x[slots]]), np.append(y[new], old_y[slots])
                loss.append(learner.step(*batch))
                probed.append(learner.hits(*probe, within_task=True))
            learner.end_task()
            probed[-1] = learner.hits(*probe, within_task=False)
            tested.append(learner.hits(x_test, data.test.y, stream.started[task], False))
        np.testing.assert_allclose(record.loss, loss, rtol=2e-3, atol=1e-5)
        np.testing.assert_array_equal(record.probe_correct[:, 0], probed)
        np.testing.assert_array_equal(record.test_correct[:, 0], tested)


def _steps(plan, task, stored, pooled):
    """The rows that a task trains on, and each step's new rows and slots."""
    stream = plan.stream
    if not (pooled and task):
        rows = generator(stream.seed, StreamPurpose.ORDER, task).permutation(stream.rows(task))
        return rows, reference_ar1.proportional(rows, len(stored), 8) * (2 if task else 3)
    own = plan.batches(task)
    steps = [
        (index[valid & (slot < 0)], slot[valid & (slot >= 0)])
        for index, valid, slot in zip(own.index, own.valid, own.slot, strict=True)
    ]
    rows, slots = (np.concatenate(each) for each in zip(*steps[: len(steps) // 2], strict=True))
    assert len(set(rows) & set(stream.rows(task))) == len(rows) == min(np.unique_counts(stored)[1])
    assert sorted(slots) == list(range(len(stored)))
    return rows, steps


@pytest.mark.slow
def test_runs_with_steps_of_their_own_may_be_vectorised_and_streamed():
    experiment = nic("ar1_undersample", changes={"memory.size": 29, "stream.batch_size": 5})
    alone = finish(start(experiment))
    assert len({tuple(record.task_end) for record in alone.records}) == 2
    together = finish(start(experiment, on_one_device(1, 2), piece_bytes=2000))
    for a, b in zip(alone.records, together.records, strict=True):
        np.testing.assert_allclose(a.loss, b.loss, rtol=2e-3, atol=1e-5)
        assert_same(a.probe_correct, b.probe_correct)
        assert_same(a.test_correct, b.test_correct)


def test_the_three_methods_store_the_same_rows_and_only_the_steps_differ():
    plain, cut = (nic(name).batch_plan(0) for name in ("ar1", "ar1_undersample"))
    assert_same(plain._stored, cut._stored)
    assert cut.task_end[0] == plain.task_end[0] and cut.task_end[-1] < plain.task_end[-1]


@pytest.mark.parametrize(
    ("stored", "total", "n", "new", "steps", "replayed"),
    [
        (1500, 128, 300, 21, 14, 1498),
        (1000, 64, 300, 15, 20, 980),
        (1000, 64, 299, 14, 21, 1000),
        (500, 32, 300, 12, 25, 500),
        (500, 128, 300, 50, 6, 468),
    ],
)
def test_the_proportions_of_the_papers_settings(stored, total, n, new, steps, replayed):
    table = ar1._proportional(n, stored, total)
    assert table.shape == (steps, total)
    assert table[:, :new].ravel().tolist() == list(range(steps * new))
    assert table[table >= n].tolist() == list(range(n, n + replayed))


@given(st.integers(1, 60), st.integers(0, 60), st.integers(1, 40))
def test_no_size_leaves_a_step_without_rows_or_uses_a_row_twice(n, stored, total):
    pooled = ar1._pooled(n + stored, total, np.random.default_rng(0))
    assert sorted(pooled[pooled >= 0]) == list(range(n + stored))
    assert np.ptp((pooled >= 0).sum(1)) <= 1
    table = ar1._proportional(n, stored, total)
    assert table.shape[1] == total and len(table) and (table[:, 0] >= 0).all()
    assert table.max() < n + stored and (table[:, 0] < n).all()
    assert not stored or len(set(table[table >= 0])) == (table >= 0).sum()


def test_the_memory_rule_matches_numpy():
    """Both play 3,000 streams, and keep each row of each task equally often."""
    capacity, sizes, repeats = 12, [8, 9, 2, 9, 7, 9], 3000
    tasks = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])

    def in_numpy(random):
        stored = []
        for i, rows in enumerate(tasks):
            new = list(random.choice(rows, min(capacity // (i + 1), len(rows)), replace=False))
            free = capacity - len(stored)
            slots = random.choice(len(stored), len(new[free:]), replace=False)
            for slot, row in zip(slots, new[free:], strict=True):
                stored[slot] = row
            stored += new[:free]
            yield list(stored)

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(0, 0, None, None, None))
    def admit(memory, key, rows, valid, task):
        context = methods.Context(None, None, None, memory, None, None, key, None, None, task)
        slots = RandomReplacement().admit(context, methods.Batch(None, rows, valid), None).slots
        return replay_buffer.overwrite(memory, slots, rows, valid)

    ours = jax.vmap(lambda _: replay_buffer.init(np.int32(0), capacity))(np.arange(repeats))
    random = np.random.default_rng(0)
    expected = zip(*(in_numpy(random) for _ in range(repeats)), strict=True)
    for i, (rows, theirs) in enumerate(zip(tasks, map(np.array, expected), strict=True)):
        keys = jax.random.split(jax.random.key(i), repeats)
        padded = np.pad(rows, (0, 9 - len(rows)), constant_values=99)
        ours = admit(ours, keys, padded, padded < 99, i)
        assert (ours.size == theirs.shape[1]).all()
        kept = np.asarray(ours.rows)[:, : theirs.shape[1]]
        assert_same(*(np.isin(own, rows).sum(1) for own in (kept, theirs)))
        assert (np.diff(np.sort(kept)) > 0).all()
        shares = (np.bincount(own.ravel(), minlength=100) / repeats for own in (kept, theirs))
        np.testing.assert_allclose(*shares, atol=0.05)


@pytest.mark.slow
def test_undersampling_on_plain_replay_cuts_each_class_to_the_rarest_that_is_stored():
    experiment = prepare(tiny({"methods": "er_undersample", "memory.size": 23}))
    wave, plan = start(experiment), experiment.batch_plan(1)
    y = experiment.stream.dataset.train.y
    for task, rarest in (1, 11), (2, 5):
        wave.advance(1000)
        assert_same(wave.states().memory.rows["y"][1], plan._stored[task])
        batches = plan.batches(task)
        rows = np.unique(batches.index[batches.valid])
        assert y[rows].tolist().count(2 * task) == y[rows].tolist().count(2 * task + 1) == rarest


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"memory.policy": "reservoir"}, "does not use memory.policy"),
        ({"stream.batch_size": 32}, "ar1 replays only 0% of its memory"),
        (
            {"memory.size": 3, "stream.tasks": 6, "stream.batch_size": 4},
            "nothing after task 3 of 6",
        ),
    ],
)
def test_settings_that_round_replay_away_or_do_nothing_get_a_warning(changes, message, recwarn):
    prepare(tiny({"methods": "ar1", "stream.batch_size": 6}))
    assert not recwarn
    prepare(tiny({"methods": "ar1"} | changes))
    assert any(message in str(warning.message) for warning in recwarn)


def test_a_memory_larger_than_the_data_keeps_all_of_it():
    experiment = prepare(
        tiny({"methods": "ar1", "memory.size": 999, "stream.classes_per_task": "1,4,1"})
    )
    assert [len(own) for own in experiment.batch_plan(0)._stored] == [0, 20, 100]


def test_joint_mixes_the_tasks_even_of_a_stream_that_keeps_its_order():
    y = np.repeat(range(6), 30)
    arrays = {"x_train": np.eye(180), "y_train": y, "x_test": np.eye(180) / 2, "y_test": y}
    config = tiny({"data.source": arrays, "stream.scenario": "arrival", "methods": "joint"})
    plan = prepare(config).batch_plan(0)
    assert len(set(plan.stream.dataset.train.y[plan.batches(2).index[0]])) > 3


def test_joint_trains_on_all_so_far_or_passes_over_everything():
    config = tiny({"recipes.at_once": methods.joint(at_once=True), "methods": "joint,at_once"})
    so_far, at_once = (each.batch_plan(1) for each in Sweep(config).experiments)
    own = [so_far.stream.rows(task).tolist() for task in range(3)]

    def trained(plan, task):
        batches = plan.batches(task)
        return batches.index[batches.valid].tolist()

    for task, rows in enumerate(itertools.accumulate(own)):
        assert sorted(trained(so_far, task)) == sorted(rows * 2)
    first, second = np.split(np.concatenate([trained(at_once, task) for task in range(3)]), 2)
    assert sorted(first) == sorted(second) == sorted(rows) and (first != second).any()
    assert set(first[:16]) & set(own[2])
