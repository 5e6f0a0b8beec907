"""Whether a model may be published, from its logits on the probe.

It is compared with the best published models, and not with the latest, which catches a slow slide
as well as a burst. The honest loss from having more classes is excused as trades: rows that a class
gives up to one that was served worse, or not at all. The taker pays with what it gains on its own
rows, so one that was taught wrong labels cannot, and trades never lower the sum of the bests.
"""

from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

PATIENCE = 100  # Updates for which a bias towards a new class is taken for the stability gap.
_FALSE_ALARMS = 0.05  # Of one check, for all the classes together, and again for the whole.
# The most that a class trades, as a share of its lead over the taker. Half makes twins equal.
_OVERLAP = 1 / 2
_BIAS = 1 / 4


class BestHits(NamedTuple):
    """The probe's rows that the best published models got right. Its field names are stored."""

    by_class: np.ndarray  # [rows] Each class's rows are from the model that served it best.
    # [rows] All from one model. The classes' bests never come together, so their sum is too high.
    overall: np.ndarray


def judge(
    best: BestHits,
    logits: np.ndarray,
    units: np.ndarray,
    names: Sequence[str],
    served: int,
    max_drop: float,
    settled: bool,
) -> tuple[BestHits | None, str]:
    """Return the new bests if a model may be published, or else None, and the reason.

    Args:
        best: The bests before this model.
        logits: [rows, names] The model's, on the probe.
        units: [rows] The true classes' places among `names`, or -1.
        names: The model's classes.
        served: How many of those, from the first, the served model has.
        max_drop: The fall in accuracy that is allowed besides the noise.
        settled: Whether the stability gap has had time to close.
    """
    hits = logits.argmax(1) == units
    by_class = np.where(units < served, units, -1)
    as_one = np.minimum(by_class, 0)
    subjects = [f"The class {name!r}" for name in names]

    def after_trades(with_bias: bool) -> BestHits:
        # In the whole, what a served class gains already makes up for what it takes.
        return BestHits(
            best.by_class & ~_traded(best.by_class, logits, units, 0, with_bias),
            best.overall & ~_traded(best.overall, logits, units, served, with_bias),
        )

    def objection(kept: BestHits) -> str:
        fall = _worst_fall(kept.by_class, hits, by_class, subjects, max_drop)
        whole = ["The served classes together"]
        return fall or _worst_fall(kept.overall, hits, as_one, whole, max_drop)

    kept = after_trades(with_bias=True)
    reason = objection(kept)
    if reason:
        return None, reason
    reason = "" if settled else objection(after_trades(with_bias=False))
    if reason:
        wait = f"That may be the stability gap, so it waits for up to {PATIENCE} updates."
        return None, f"{reason} The rows went to a class that gained. {wait}"

    reason = "No class fell by more than max_drop and the probe's noise"
    if not (by_class >= 0).any():
        reason = "The probe had no rows of a served class, so no fall could be measured"
    traded = best.by_class.sum() - kept.by_class.sum()
    if traded:
        reason += f", apart from {traded:,} of the probe's rows that were traded for as much gain"
    raised = BestHits(_raised(kept.by_class, hits, by_class), _raised(kept.overall, hits, as_one))
    return raised, f"{reason}."


def _worst_fall(
    best: np.ndarray, hits: np.ndarray, groups: np.ndarray, subjects: list[str], max_drop: float
) -> str:
    """Describe the fall of the group that is furthest beyond its limit, or return "".

    The arrays are [rows], and rows of the group -1 do not count. The test is paired, as McNemar's
    is: only rows that changed add noise. The groups share the false alarms (Bonferroni).
    """
    size = _count(np.ones_like(best), groups)
    if not size.any():
        return ""
    before = _count(best, groups)
    after = _count(hits, groups)
    z = NormalDist().inv_cdf(1 - _FALSE_ALARMS / np.count_nonzero(size))
    allowed = max_drop * size + z * np.sqrt(_count(best != hits, groups))
    excess = (before - after - allowed) / np.maximum(size, 1)
    if excess.max() <= 0:
        return ""
    i = excess.argmax()
    return (
        f"{subjects[i]} fell from {before[i] / size[i]:.1%} to {after[i] / size[i]:.1%} on "
        f"{size[i]:,} probe rows, where max_drop and the noise allow "
        f"{100 * allowed[i] / size[i]:.1f} points."
    )


def _raised(best: np.ndarray, hits: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Take the [rows] `hits` of each group that is at its best, and of rows not served before."""
    at_best = np.append(_count(hits, groups) >= _count(best, groups), True)  # The last is -1's.
    return np.where(at_best[groups], hits, best)


def _count(mask: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return np.bincount(groups[mask & (groups >= 0)], minlength=groups.max(initial=0) + 1)


def _traded(
    best: np.ndarray, logits: np.ndarray, units: np.ndarray, first_taker: int, with_bias: bool
) -> np.ndarray:
    """Mark the [rows] of `best` that the new model loses, and that are excused as trades.

    Classes before `first_taker` may take no rows. `with_bias` also excuses rows that are lost only
    because the model favours the taker.
    """
    classes = logits.shape[1]
    predicted = logits.argmax(1)
    size = np.maximum(np.bincount(units[units >= 0], minlength=classes), 1)
    before = np.bincount(units[best], minlength=classes) / size
    credit = np.bincount(units[predicted == units], minlength=classes) / size - before
    lost = best & (before[units] > before[predicted])
    lost &= (predicted >= first_taker) & (credit[predicted] > 0)
    pairs, counts = np.unique([units[lost], predicted[lost]], axis=1, return_counts=True)

    traded = np.zeros_like(best)
    level = before.copy()
    for giver, taker in pairs.T[np.argsort(-counts, kind="stable")]:
        taken = np.flatnonzero(lost & (units == giver) & (predicted == taker))
        earned = np.flatnonzero((units == taker) & (predicted == taker))
        margins = logits[taken, taker] - logits[taken, giver]
        own_margins = logits[earned, taker] - logits[earned, giver]
        overlap = _inseparable(margins, own_margins, size[giver] / size[taker]) / size[giver]
        lead = level[giver] - before[taker]
        share = min(overlap, _OVERLAP * lead)
        if with_bias:
            share = max(share, min(len(taken) / size[giver], _BIAS * lead))
        count = max(0, int(min(share, credit[taker]) * size[giver] + 1e-9))
        traded[taken[np.argsort(-margins)[:count]]] = True
        level[giver] -= count / size[giver]
        credit[taker] -= count / size[giver]
    return traded


def _inseparable(taken: np.ndarray, earned: np.ndarray, weight: float) -> int:
    """Count the rows that stay taken once the taker's logit is lowered by the best amount.

    Both arrays have the margins by which the taker wins: the other class's rows, and its own. One
    of its own counts for `weight` of the others.
    """
    cuts = np.sort(taken)
    returned = np.arange(1, len(cuts) + 1)
    forfeited = np.searchsorted(np.sort(earned), cuts, side="right")
    # Twice, or between twins every cut would be as good as none.
    benefit = np.append(0, returned - 2 * weight * forfeited)
    return len(cuts) - int(benefit.argmax())
