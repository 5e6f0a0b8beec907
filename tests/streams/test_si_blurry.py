"""Si-Blurry's properties, counted from the rows that each seed's batches hold."""

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

from jaxcl import InputError
from jaxcl.parallel.feeding import BatchIndices
from tests.streams.test_stream import experiment, labels
from tests.support import (
    REPLAY_ALL,
    assert_matches_numpy,
    finish,
    on_one_device,
    run,
    start,
    tiny,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(repeat a training|Were both)")

PROTOCOL = {"scenario": "si_blurry", "blur": 0.1}
TWENTY = labels([120] * 20)  # 100 each, besides the probe.


def trained(stream):
    """For each task, the rows of its batches."""
    batches = map(stream.batches, range(stream.tasks))
    return [each.index[each.valid] for each in batches]


def counts(stream):
    """[tasks, classes]"""
    y = stream.dataset.train.y
    return np.array([np.bincount(y[rows], minlength=y.max() + 1) for rows in trained(stream)])


def seeds(y, settings, number):
    stream = experiment(y, PROTOCOL | settings).stream
    return [stream.for_seed(seed) for seed in range(number)]


@hypothesis.given(
    st.lists(st.integers(5, 40), min_size=5, max_size=9),
    st.fixed_dictionaries(
        {
            "tasks": st.integers(2, 5),
            "blur": st.sampled_from([0.25, 0.5, 0.99]),
            "disjoint": st.sampled_from([0, 0.3, 0.5, 0.9, 1]),
            "online": st.booleans(),
        }
    ),
)
def test_each_row_arrives_once_and_each_task_trains_on_all_that_it_is_scored_on(sizes, settings):
    streams = seeds(y := labels(sizes), settings, 20)
    for stream in streams:
        rows, table, scored = trained(stream), counts(stream), stream.task_cells
        assert sorted(np.concatenate([*rows, stream.probe])) == [*range(len(y))]
        assert stream.task_size.tolist() == list(map(len, rows))
        assert max(map(len, rows)) <= stream.largest_task == streams[0].largest_task
        assert len(scored) == settings["tasks"] and scored.any(1).all()
        assert (scored.sum(0) == 1).all()
        at_home = (table * scored).sum(0)
        assert (at_home >= 1).all() and (at_home > (1 - settings["blur"]) * table.sum(0) - 1).all()
        assert ((table > 0).sum(0) == 1).sum() >= int(settings["disjoint"] * len(sizes))
        for listed in stream.probe, stream.test():  # Tasks that have started come first.
            assert (np.diff(scored.argmax(0)[y[listed]]) >= 0).all()


@pytest.mark.parametrize(("disjoint", "expected"), [(0, 0), (0.29, 29), (0.555, 55), (1, 100)])
def test_the_disjoint_classes_are_in_one_task_each(disjoint, expected):
    # With 50 tasks and nearly all rows pooled, no blurry class stays in one task by chance.
    settings = {"tasks": 50, "blur": 0.9, "disjoint": disjoint}
    for stream in seeds(labels([30] * 100), settings, 10):
        assert ((counts(stream) > 0).sum(0) == 1).sum() == expected


def test_the_pool_is_a_tenth_of_the_blurry_rows_and_is_dealt_in_random_shares():
    streams = seeds(TWENTY, {}, 300)
    away = np.array([counts(stream) * ~stream.task_cells for stream in streams])
    # Ten classes give ten rows each, of which a fifth on average are dealt back to their own task.
    assert away.sum(1).max() == 10 and (away.sum(1) > 0).sum(1).max() == 10
    assert away.sum((1, 2)).mean() == pytest.approx(80, abs=2)
    shares = away.sum(2)
    np.testing.assert_allclose(shares.mean(0), 16, atol=3)
    assert (shares.std(0) > 10).all()  # Equal shares would vary by about 3.
    np.testing.assert_allclose(away.any(1).mean(0), 0.5, atol=0.12)  # Any class may be blurry.


def test_tasks_vary_in_size_as_two_sets_of_four_random_cuts_make_them():
    streams = seeds(labels([10] * 100), {}, 300)
    classes = np.array([stream.task_cells.sum(1) for stream in streams])
    # A part of 50 between uniform cuts is about 50 × Beta(1, 4), and a task has two such parts.
    np.testing.assert_allclose(classes.mean(0), 20, atol=2.5)
    np.testing.assert_allclose(classes.std(0), 50 * np.sqrt(2 * 4 / 150), atol=2)
    assert len({tuple(stream.task_size) for stream in streams}) == 300


def test_a_seed_keeps_its_tasks_and_their_classes_do_not_depend_on_the_blur():
    first, again, blurrier = (seeds(TWENTY, {"blur": blur}, 4)[3] for blur in (0.1, 0.1, 0.5))
    assert np.array_equal(first.task_of_rows, again.task_of_rows)
    assert np.array_equal(first.task_cells, blurrier.task_cells)


def test_there_may_be_as_many_tasks_as_classes():
    for stream in seeds(labels([10] * 60), {"tasks": 60}, 10):
        assert (stream.task_cells.sum(1) == 1).all() and stream.task_size.all()


def test_a_stream_of_disjoint_classes_needs_no_blur():
    for stream in seeds(TWENTY, {"disjoint": 1, "blur": 0}, 5):
        assert np.array_equal(counts(stream), 100 * stream.task_cells)


def test_tables_have_one_shape_for_all_seeds_and_tasks():
    built, shapes = experiment(labels([20, 9, 30, 12, 6, 25, 11]), PROTOCOL), set()
    for seed in range(20):
        indices = BatchIndices(built, seed, has_teacher_table=True)
        for task in range(5):
            own = indices.task_rows(task)
            assert np.array_equal(own.index[own.valid], indices.stream.rows(task))
            tables = own, indices.tabulated(task), indices.probe(), indices.test()
            shapes.add(tuple(map(np.shape, jax.tree.leaves(tables))))
    assert len(shapes) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"blur": 0}, "Set stream.blur=0.1"),
        ({"blur": 0.01}, "moves none .* at most 24"),
        ({"tasks": 1}, "two tasks or more"),
        ({"tasks": 7}, "tasks is 7, but .* only 6 classes"),
        ({"disjoint": 1.5}, "stream.disjoint"),
        ({"disjoint": -0.1}, "stream.disjoint"),
        ({"disjoint": float("nan")}, "stream.disjoint"),
        ({"scenario": "classes", "disjoint": 0.2}, "is for stream.scenario=si_blurry"),
        ({"class_order": "shuffled"}, "class_order is for stream.scenario=classes"),
        ({"first_task_classes": 2}, "first_task_classes is for"),
        ({"classes_per_task": 2}, "classes_per_task is for"),
        ({"task_classes": "0/1"}, "task_classes is for"),
        ({"visits": 2}, "visits is for"),
    ],
    ids=str,
)
def test_impossible_streams(settings, message):
    with pytest.raises(InputError, match=message):
        experiment(labels([10] * 6), PROTOCOL | settings)


@pytest.mark.parametrize("online", [False, True])
@pytest.mark.slow
def test_whole_runs_match_numpy_alone_and_vectorised(online):
    changes = {"stream.scenario": "si_blurry", "stream.blur": 0.3, "stream.online": online}
    config = tiny(REPLAY_ALL | changes | {"methods": "er_ed", "seeds": "0-4"})
    results = run(config)
    assert_matches_numpy(results, config)
    records = finish(start(config, on_one_device(1, 5))).records
    assert len({record.task_end[-1] for record in records}) > 1  # One finishes before another.
    for record in records:
        alone, vectorised = results.trace("er_ed", record.seed), record.trace("student")
        np.testing.assert_allclose(vectorised.loss, alone.loss, 1e-4)
        np.testing.assert_allclose(vectorised.accuracy, alone.accuracy)
        np.testing.assert_allclose(vectorised.test_accuracy, alone.test_accuracy)
    assert np.isfinite([row["min_acc"] for row in results.rows]).all()
