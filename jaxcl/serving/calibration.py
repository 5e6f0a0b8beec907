"""Temperature scaling (Guo et al., 2017): probabilities from logits of any scale."""

import numpy as np

_MASKED = -1e19  # Classes that a model rules out have logits below this.
_REACH = 20.0  # The search covers e to the ± this, times the logits' usual spread.
_HALVINGS = 32


def probabilities(logits: np.ndarray, temperature: float) -> np.ndarray:
    """[rows, classes] softmax(logits / temperature)"""
    scaled = logits.astype(np.float64) / temperature
    odds = np.exp(scaled - scaled.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)


def fit_temperature(logits: np.ndarray, units: np.ndarray) -> float | None:
    """The one of least cross-entropy, or None if no row tells. A unit of -1 leaves its row out.

    Of n rows, each gives 1 / (n + 2) of its label to its best wrong class, after Platt (1999).
    A probe with no mistake would otherwise make every prediction certain.
    """
    usable = (units >= 0) & np.isfinite(logits).all(1)
    usable &= logits[np.arange(len(units)), units] > _MASKED
    z, rows = logits[usable].astype(np.float64), np.arange(usable.sum())
    live = (z > _MASKED).all(0)
    if not len(z) or live.sum() < 2:
        return None
    z -= z.max(1, keepdims=True)
    right, wrong = z[rows, units[usable]], z.copy()
    wrong[rows, units[usable]] = -np.inf
    target = (right + (wrong.max(1) - right) / (len(z) + 2)).mean()
    z = z[:, live]

    # At the minimum, the expected logit equals the labels'. It falls as the temperature rises.
    centre = np.log(-z.mean() or 1.0)
    low, high = centre - _REACH, centre + _REACH
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        expected = (probabilities(z, np.exp(middle)) * z).sum(1).mean()
        low, high = (middle, high) if expected > target else (low, middle)
    return float(np.exp((low + high) / 2))
