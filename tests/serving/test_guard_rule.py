"""The guard's rule on made-up logits. Nothing is trained."""

import numpy as np
import pytest

from jaxcl.serving.guard import BestHits, judge


class Guard:
    def __init__(self, classes, rows, max_drop=0.05):
        self.y, self.max_drop, self.served = np.arange(classes).repeat(rows), max_drop, 0
        self.rank = np.tile(np.arange(rows), classes)
        self.best = BestHits(*np.zeros((2, len(self.y)), bool))

    def passes(self, logits, settled=False):
        classes = logits.shape[1]
        units, names = np.where(self.y < classes, self.y, -1), [f"c{i}" for i in range(classes)]
        best, self.reason = judge(
            self.best, logits, units, names, self.served, self.max_drop, settled
        )
        if best is not None:
            self.best, self.served = best, classes
        return best is not None

    def logits(self, classes, wrong=False, to=0, margin=1):
        """Right by 10, but for the `wrong` rows, which the class `to` wins by `margin`."""
        logits = 10 * np.eye(self.y.max() + 1)[self.y, :classes]
        rows = np.flatnonzero(np.broadcast_to(wrong, self.y.shape))
        logits[rows, np.broadcast_to(to, self.y.shape)[rows]] = 10 + margin
        return logits

    def first(self, rows, label):
        return (self.y == label) & (self.rank < rows)


def started(classes, served, rows=100):
    guard = Guard(classes, rows)
    assert guard.passes(guard.logits(served))
    return guard


def test_a_slide_is_stopped_where_the_manual_says_that_a_burst_is():
    guard = started(10, 10)
    assert not guard.passes(guard.logits(10, guard.first(15, 3)))
    assert "'c3' fell from 100.0% to 85.0% on 100 probe rows" in guard.reason
    passed = [guard.passes(guard.logits(10, guard.first(rows, 3))) for rows in range(30)]
    assert passed == [True] * 15 + [False] * 15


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


def test_a_twin_may_take_half_of_a_class_and_no_more():
    for rows, expected in (50, True), (100, False):
        guard = started(3, 2)
        logits = guard.logits(3, guard.first(rows, 0), to=2)
        logits[guard.y == 2] = logits[guard.y == 0]
        assert guard.passes(logits) == expected


def test_a_bias_towards_a_new_class_waits_and_a_large_one_never_passes():
    guard = started(3, 2)
    assert not guard.passes(guard.logits(3, guard.first(60, 0), to=2), settled=True)
    biased = guard.logits(3, guard.first(25, 0), to=2)
    assert not guard.passes(biased) and "stability gap" in guard.reason
    assert guard.passes(biased, settled=True) and "25 of the probe's rows" in guard.reason
    # The gain has been spent, so it excuses nothing more.
    assert guard.passes(biased)
    assert not guard.passes(guard.logits(3, guard.first(50, 0), to=2), settled=True)


@pytest.mark.parametrize("has_rows", [True, False])
def test_a_new_class_that_gains_nothing_may_take_nothing(has_rows):
    guard = started(3 if has_rows else 2, 2)
    logits = np.pad(guard.logits(2), [(0, 0), (0, 1)], constant_values=-1)
    logits[guard.first(25, 0), 2] = 11
    assert not guard.passes(logits, settled=True)


def test_a_first_model_that_predicts_one_class_does_not_block_a_better_one():
    guard = Guard(2, 100)
    assert guard.passes(guard.logits(2, guard.y == 1, to=0))
    assert guard.passes(guard.logits(2, guard.rank < 20, 1 - guard.y), settled=True)
