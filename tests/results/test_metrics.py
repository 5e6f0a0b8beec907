import itertools

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

from jaxcl.results import metrics
from jaxcl.storage.trace import Record, joined

NAN = float("nan")


def recorded(task_end, step, probe, test, task_classes=None, size=10):
    """Hit counts per class, out of `size` rows."""
    classes = len(probe[0])
    return Record(
        method="m",
        seed=0,
        models=("student",),
        task_end=np.array(task_end),
        task_classes=np.array(task_classes or np.eye(classes), bool),
        probe_size=np.broadcast_to(size, classes),
        test_size=np.broadcast_to(size, classes),
        loss=np.zeros(task_end[-1]),
        step=np.array(step),
        probe_correct=np.array(probe)[:, None],
        test_correct=np.array(test)[:, None],
    )


def measure(*counts, **options):
    return metrics.compute([recorded(*counts, **options).trace("student")])


def expect(**values):
    return pytest.approx(dict.fromkeys(metrics.NAMES, NAN) | values, nan_ok=True)


def windows(drop, rise):
    return {"wf10": drop, "wf100": drop, "wp10": rise, "wp100": rise}


def test_one_task():
    assert measure([3], [1, 2, 3], [[2], [9], [7]], [[8]]) == expect(
        acc=0.8,
        class_acc=0.8,
        val_acc=0.7,
        plasticity=0.6,
        wc_acc=0.7,
        class_min_acc_inclusive=0.2,
        aaa=0.6,
        **windows(0.2, 0.7),
    )


def test_two_tasks_of_uneven_classes():
    # Task 0 has classes of 10 and 30 rows. Its accuracy goes .1 .9 | .3 .6, and task 1's .5 .8.
    probe = [[1, 3, 7], [9, 27, 7], [0, 12, 5], [9, 15, 8]]
    test = [[10, 30, 7], [2, 30, 9]]
    result = measure([2, 4], [1, 2, 3, 4], probe, test, [[1, 1, 0], [0, 0, 1]], [10, 30, 10])
    assert result == expect(
        acc=(0.8 + 0.9) / 2,
        class_acc=(0.2 + 1 + 0.9) / 3,
        val_acc=(0.6 + 0.8) / 2,
        plasticity=(0.5 + 0.65) / 2,
        min_acc=0.3,  # Not the .1 of the task's own training.
        wc_acc=0.8 / 2 + 0.3 / 2,
        class_min_acc=(0 + 0.4) / 2,
        class_min_acc_inclusive=(0 + 0.1 + 0.5) / 3,  # Not the .7 from before the third's task.
        aaa=(0.1 + 0.9 + 0.4 + 0.7) / 4,
        dip_depth=0.9 - 0.3,
        dip_lasting=0.9 - 0.6,
        forgetting=1 - 0.8,
        forgetting_from_best=1 - 0.8,
        **windows(drop=(0.6 + 0) / 2, rise=(0.8 + 0.3) / 2),
    )


THREE = [[5, 0, 0], [9, 0, 0], [4, 1, 0], [7, 2, 0], [3, 6, 5], [8, 7, 10]]
THREE_TEST = [[9, 0, 0], [10, 4, 0], [6, 7, 8]]
FINAL = {"acc": 0.7, "class_acc": 0.7, "val_acc": 2.5 / 3, "forgetting": (0.3 - 0.3) / 2}
FINAL |= {"forgetting_from_best": (0.4 - 0.3) / 2, "class_min_acc_inclusive": (0.3 + 0.1 + 0.5) / 3}
FINAL |= {"dip_depth": (0.6 - 0.4) / 2, "dip_lasting": (0.1 - 0.5) / 2}


def test_three_tasks():
    # Task 1's minimum leaves out the .2 at its own end, and it is "forgotten" by -.3.
    assert measure([2, 4, 6], range(1, 7), THREE, THREE_TEST) == expect(
        **FINAL,
        plasticity=(0.7 + 0.15 + 0.75) / 3,
        min_acc=(0.3 + 0.6) / 2,
        wc_acc=1 / 3 + 2 / 3 * 0.45,
        class_min_acc=0.45,
        aaa=(0.5 + 0.9 + 0.25 + 0.45 + 1.4 / 3 + 2.5 / 3) / 6,
        **windows(drop=0.6 / 3, rise=(0.5 + 0.6 + 0.5) / 3),
    )


def test_sparse_evaluations_are_weighted_by_their_steps_and_have_no_windows():
    assert measure([4, 8, 12], [3, 4, 6, 8, 9, 12], THREE, THREE_TEST) == expect(
        **FINAL,
        plasticity=((3 * 0.5 + 0.9) / 4 + 0.15 + (0.5 + 3) / 4) / 3,
        min_acc=0.45,
        wc_acc=1 / 3 + 2 / 3 * 0.45,
        class_min_acc=0.45,
        aaa=(3 * 0.5 + 0.9 + 2 * 0.25 + 2 * 0.45 + 1.4 / 3 + 3 * 2.5 / 3) / 12,
    )


def test_a_window_of_ten_spans_nine_steps():
    slide = [[hits] for hits in range(150, 0, -1)]
    result = measure([150], range(1, 151), slide, [[0]], size=1000)
    assert (result["wf10"], result["wf100"], result["wp100"]) == pytest.approx((0.009, 0.099, 0))


@hypothesis.given(st.lists(st.integers(0, 10), min_size=1, max_size=30))
def test_windows_against_every_pair(hits):
    result = measure([len(hits)], range(1, len(hits) + 1), [[h] for h in hits], [[0]])
    pairs = itertools.combinations_with_replacement(range(len(hits)), 2)
    changes = [(hits[q] - hits[p]) / 10 for p, q in pairs if q - p < 10]
    assert (result["wf10"], result["wp10"]) == pytest.approx((-min(changes), max(changes)))


def test_a_long_table_is_seldom_copied_and_one_from_elsewhere_is_never_written_to():
    stored = np.zeros((4, 2), int)
    table, copies = stored[:0], 0
    for line in range(1, 1001):
        before, table = table, joined(table, np.full((1, 2), line))
        copies += not np.shares_memory(before, table)
    assert table[:, 1].tolist() == list(range(1, 1001)) and copies < 40 and not stored.any()


def test_the_latest_accuracy_is_that_of_the_tasks_so_far():
    tasks = [[1, 1, 0], [0, 1, 1], [1, 0, 0]]
    record = recorded([1, 2, 3], [1, 2], [[9, 9, 0], [1, 2, 6]], [[0] * 3], tasks, [10, 20, 30])
    np.testing.assert_allclose(record.latest_accuracy(), [3 / 30, 8 / 50])
