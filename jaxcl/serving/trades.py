"""The honest loss from having more classes: probe rows that one class gives up to another.

A trade goes from a class that was served better to one that was served worse, or not at all. The
taker pays with what it gains on its own probe rows, so one that was taught wrong labels cannot.
Trades therefore never lower the sum of the classes' marks, however many there are.
"""

import numpy as np

# The most that a class gives up, as a share of its lead over the taker. Half makes twins equal.
_OVERLAP = 1 / 2
_BIAS = 1 / 4


def ceded(
    mark: np.ndarray, logits: np.ndarray, units: np.ndarray, first_taker: int, with_bias: bool
) -> np.ndarray:
    """[rows] Those of `mark` whose loss is a trade.

    Args:
        mark: [rows] Those that were right.
        logits: [rows, classes] Of the new model.
        units: [rows] The true classes, or -1.
        first_taker: Classes before this one may not take rows.
        with_bias: Also count rows that are lost only because the model favours the taker.
    """
    classes, predicted = logits.shape[1], logits.argmax(1)
    size = np.maximum(np.bincount(units[units >= 0], minlength=classes), 1)
    before = np.bincount(units[mark], minlength=classes) / size
    credit = np.bincount(units[predicted == units], minlength=classes) / size - before
    lost = mark & (before[units] > before[predicted])
    lost &= (predicted >= first_taker) & (credit[predicted] > 0)
    pairs, counts = np.unique([units[lost], predicted[lost]], axis=1, return_counts=True)

    given, level = np.zeros_like(mark), before.copy()
    for giver, taker in pairs.T[np.argsort(-counts, kind="stable")]:
        taken = np.flatnonzero(lost & (units == giver) & (predicted == taker))
        earned = np.flatnonzero((units == taker) & (predicted == taker))
        margin, its_own = (logits[rows, taker] - logits[rows, giver] for rows in (taken, earned))
        overlap = _inseparable(margin, its_own, size[giver] / size[taker]) / size[giver]
        lead = level[giver] - before[taker]
        share = min(overlap, _OVERLAP * lead)
        if with_bias:
            share = max(share, min(len(taken) / size[giver], _BIAS * lead))
        count = max(0, int(min(share, credit[taker]) * size[giver] + 1e-9))
        given[taken[np.argsort(-margin)[:count]]] = True
        level[giver] -= count / size[giver]
        credit[taker] -= count / size[giver]
    return given


def _inseparable(taken: np.ndarray, earned: np.ndarray, weight: float) -> int:
    """How many taken rows stay so after the best cut in the taker's logit.

    Both arrays have the margins by which the taker wins: the other class's rows, and its own. One
    of its own counts for `weight` of the others.
    """
    cuts = np.sort(taken)
    returned = np.arange(1, len(cuts) + 1)
    forfeited = np.searchsorted(np.sort(earned), cuts, side="right")
    # Twice, or between twins every cut would be as good as none.
    benefit = np.append(0, returned - 2 * weight * forfeited)
    return len(cuts) - int(benefit.argmax())
