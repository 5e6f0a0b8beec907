"""`Learner` as an estimator of scikit-learn."""

import copy
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from jaxcl.serving.learner import Learner
from jaxcl.serving.predictor import probabilities

_SETTLED = 1000  # Rows, from which on the scale of the features is fixed.
_ROOM = 16  # Classes, at first.


class ContinualClassifier(ClassifierMixin, BaseEstimator):
    """Classifies vectors of numbers by `random_lda`, and takes new classes at any time.

    It needs no sample. Until it has 1,000 rows it keeps them, and standardises by all of them.

    Args:
        half_life: As `Learner`'s.
        random_state: Decides the random features.

    Attributes:
        classes_: The labels so far, sorted.
        learner_: The `Learner`. Its classes are numbered in the order in which they came.
    """

    classes_: np.ndarray
    learner_: Learner

    def __init__(self, half_life: float | None = None, random_state: Any = 0):
        self.half_life = half_life
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Forget all, and learn these rows."""
        return self._learn(X, y, None, sample_weight, is_first=True)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Learn these rows too. Any `classes` get their columns in `predict_proba` at once."""
        return self._learn(X, y, classes, sample_weight, not hasattr(self, "classes_"))

    def predict(self, X: Any) -> np.ndarray:
        """Return the `[rows]` labels."""
        best = self._logits(X).argmax(1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return `[rows, classes]` probabilities, which are not calibrated."""
        return probabilities(self._logits(X), 1.0)

    def _learn(self, X: Any, y: Any, classes: Any, sample_weight: Any, is_first: bool) -> Self:
        """Change a copy first, so that a refused batch leaves no trace."""
        changed = copy.copy(self)
        changed._add(X, y, classes, sample_weight, is_first)
        self.__dict__ = changed.__dict__
        return self

    def _add(self, X: Any, y: Any, classes: Any, sample_weight: Any, is_first: bool) -> None:
        x, y = validate_data(self, X, y, reset=is_first, dtype=np.float64, copy=True)
        check_classification_targets(y)
        weights = _checked_weights(sample_weight, len(y))
        named = [y] if classes is None else [y, np.asarray(classes)]
        labels = unique_labels(*named, *([] if is_first else [self.classes_]))
        if is_first:
            self._seed = int(check_random_state(self.random_state).randint(2**31))
            self._numbers: dict[Any, int] = {}
            self._early: list[tuple[np.ndarray, ...]] = []
            self._rows = self._scaled_by = 0
        self._numbers = dict(self._numbers)
        numbers = np.array([self._numbers.setdefault(n, len(self._numbers)) for n in y.tolist()])
        self._rows += len(y)
        if self._scaled_by < _SETTLED:
            self._early = [*self._early, (x, numbers, weights)]
        if self._early and self._rows >= min(2 * self._scaled_by, _SETTLED):
            x, numbers, weights = map(np.concatenate, zip(*self._early, strict=True))
            self._start_anew(x, weights)
        self.learner_.make_room(max(_ROOM, 1 << (len(self._numbers) - 1).bit_length()))
        self.learner_.observe(self._standardised(x), numbers, weights)
        self.classes_ = labels

    def _start_anew(self, x: np.ndarray, weights: np.ndarray) -> None:
        self._mean = np.average(x, 0, weights)
        deviation = np.sqrt(np.average(np.square(x - self._mean), 0, weights))
        self._std = np.where(deviation > 1e-9 * np.abs(self._mean), deviation, 1)
        self._scaled_by = len(x)
        if len(x) >= _SETTLED:
            self._early = []
        standard = np.outer([-1, 1], np.ones(x.shape[1]))
        self.learner_ = Learner(standard, _ROOM, seed=self._seed, half_life=self.half_life)

    def _standardised(self, x: np.ndarray) -> np.ndarray:
        return (x - self._mean) / self._std

    def _logits(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "classes_")
        x = validate_data(self, X, reset=False, dtype=np.float64)
        by_number = list(self._numbers)
        labels = [by_number[int(name)] for name in self.learner_.class_names]
        logits = np.full((len(x), len(self.classes_)), -1e30)
        logits[:, np.searchsorted(self.classes_, labels)] = self.learner_.logits(
            self._standardised(x)
        )
        return logits


def _checked_weights(sample_weight: Any, rows: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(rows)
    weights = check_array(sample_weight, ensure_2d=False, dtype=np.float64, copy=True)
    if weights.shape != (rows,) or weights.min() < 0:
        raise ValueError(f"sample_weight must have {rows} numbers, and none that is negative.")
    if not weights.any():
        raise ValueError("All weights in sample_weight are zero.")
    return weights
