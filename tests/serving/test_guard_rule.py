"""The guard's rule on made-up logits. Nothing is trained."""

import numpy as np
import pytest

from jaxcl.serving.guard import BestHits, detectable, judge


class Guard:
    def __init__(self, classes, rows, max_drop=0.05):
        self.y, self.max_drop, self.served = np.arange(classes).repeat(rows), max_drop, 0
        self.rank = np.tile(np.arange(rows), classes)
        self.hits = np.zeros(len(self.y), bool)
        self.best = BestHits(self.hits, self.hits)

    def passes(self, logits):
        classes = logits.shape[1]
        units, names = np.where(self.y < classes, self.y, -1), [f"c{i}" for i in range(classes)]
        best, self.reason = judge(
            self.best, self.hits, logits, units, names, self.served, self.max_drop
        )
        if best is not None:
            self.best, self.served, self.hits = best, classes, logits.argmax(1) == units
        return best is not None

    def logits(self, classes, wrong=False, to=0):
        """Right, but for the `wrong` rows, which the class `to` wins."""
        logits = np.eye(self.y.max() + 1)[self.y, :classes]
        rows = np.flatnonzero(np.broadcast_to(wrong, self.y.shape))
        logits[rows, np.broadcast_to(to, self.y.shape)[rows]] = 2
        return logits

    def first(self, rows, label):
        return (self.y == label) & (self.rank < rows)


def started(classes, served, rows=100):
    guard = Guard(classes, rows)
    assert guard.passes(guard.logits(served))
    return guard


@pytest.mark.parametrize(("classes", "rows", "least"), [(10, 100, 15), (77, 10, 6), (5, 4, 4)])
def test_a_burst_and_a_slide_are_stopped_where_the_learner_says(classes, rows, least):
    guard = started(classes, classes, rows)
    assert detectable(guard.hits, guard.y, classes, 0.05)[3] == least / rows
    assert not guard.passes(guard.logits(classes, guard.first(least, 3)))
    assert "'c3' fell from 100.0%" in guard.reason and "to 'c0'" in guard.reason
    passed = [guard.passes(guard.logits(classes, guard.first(n, 3))) for n in range(least + 1)]
    assert passed == [True] * least + [False]


def test_small_falls_of_all_classes_count_together():
    guard = started(10, 10)
    others = (guard.y + 1) % 10
    assert guard.passes(guard.logits(10, guard.rank < 6, others))
    assert not guard.passes(guard.logits(10, guard.rank < 7, others))
    assert "classes together" in guard.reason


def test_noise_seldom_holds_a_model_back_with_many_classes_and_checks():
    guard, random = Guard(50, 30), np.random.default_rng(0)
    difficulty, passed = random.normal(size=1500), []
    for _ in range(150):
        wrong = difficulty + 0.3 * random.normal(size=1500) > 1
        passed.append(guard.passes(guard.logits(50, wrong, (guard.y + 1) % 50)))
    assert np.mean(passed) > 0.9


def test_a_new_class_may_take_no_more_than_any_other():
    guard = started(3, 2)
    assert not guard.passes(guard.logits(3, guard.first(25, 0), to=2)) and "'c2'" in guard.reason


def test_each_new_class_may_take_a_little_and_a_later_slide_to_one_is_stopped():
    guard = started(8, 2)
    taker = np.minimum(2 + guard.rank // 8, 7)
    for classes in range(3, 9):
        assert guard.passes(guard.logits(classes, guard.first(8 * (classes - 2), 0), taker))
    passed = [guard.passes(guard.logits(8, guard.first(48 + n, 0), taker)) for n in range(20)]
    assert passed == [True] * 15 + [False] * 5


def test_a_model_of_one_class_sets_no_standard():
    guard = started(2, 1)
    assert guard.passes(guard.logits(2, guard.rank < 30, 1 - guard.y))
