"""Whether a model may be published, from its logits on the probe.

No class may fall by more than `max_drop` and the noise, or by over half: neither against the served
model, nor against its best. The second catches a slow slide. In it, new classes may not be chosen,
and what they take once published is struck from the bests, so classes can go on being added.
"""

from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

_FALSE_ALARMS = 0.05  # Of one check, for all the classes together, and again for the whole.
_FEWEST_LOST = 4  # Rows. Half of fewer is often lost by chance.


class BestHits(NamedTuple):
    """The probe's rows that the best published models got right. Its field names are stored."""

    by_class: np.ndarray  # [rows] Each class's rows are from the model that served it best.
    # [rows] All from one model. The classes' bests never come together, so their sum is too high.
    overall: np.ndarray


def judge(
    best: BestHits,
    served_hits: np.ndarray,
    logits: np.ndarray,
    units: np.ndarray,
    names: Sequence[str],
    served: int,
    max_drop: float,
) -> tuple[BestHits | None, str]:
    """Return the new bests if a model may be published, or else None, and the reason.

    Args:
        best: The bests before this model.
        served_hits: [rows] Those that the served model gets right.
        logits: [rows, names] The new model's, on the probe.
        units: [rows] The true classes' places among `names`, or -1.
        names: The new model's classes.
        served: How many of those, from the first, the served model has.
        max_drop: The fall in accuracy that is allowed besides the noise.
    """
    predicted = logits.argmax(1)
    hits = predicted == units
    by_class = np.where(units < served, units, -1)
    if served == 1:  # That model makes no choice, and so is right however much classes overlap.
        max_drop = max(max_drop, 0.5)
    if not (by_class >= 0).any():
        return BestHits(hits, hits), "No served class could be compared, so no fall was measured."
    among_served = logits[:, :served].argmax(1)
    as_one = np.minimum(by_class, 0)
    for before, chosen, groups in [
        (served_hits, predicted, by_class),
        (best.by_class, among_served, by_class),
        (best.overall, among_served, as_one),
    ]:
        after = chosen == units
        group = _worst_fall(before, after, groups, max_drop)
        if group is not None:
            own = groups == group
            who = "The served classes together" if groups is as_one else f"{names[group]!r}"
            taker = names[int(np.bincount(chosen[own & before & ~after]).argmax())]
            return None, (
                f"{who} fell from {before[own].mean():.1%} to {after[own].mean():.1%} on "
                f"{own.sum():,} probe rows, most to {taker!r}. If that is right, call publish()."
            )
    untaken = hits | (among_served != units)
    raised = BestHits(
        _raised(best.by_class & untaken, hits, by_class),
        _raised(best.overall & untaken, hits, as_one),
    )
    unseen = np.nanmax(detectable(served_hits, by_class, served, max_drop), initial=0)
    return (
        raised,
        f"No class fell as far as the probe can tell: by up to {100 * unseen:.0f} points.",
    )


def detectable(hits: np.ndarray, units: np.ndarray, classes: int, max_drop: float) -> np.ndarray:
    """Return the [classes] least falls from `hits` that are stopped, or all of what a class has."""
    size, right = (
        np.bincount(units[own & (units >= 0)], minlength=classes) for own in (True, hits)
    )
    z = _quantile(size)
    # The least l with l > max_drop · size + z √l.
    beyond_noise = np.floor((z / 2 + np.sqrt(z * z / 4 + max_drop * size)) ** 2) + 1
    over_half = np.maximum(right // 2 + 1, _FEWEST_LOST)
    over_half = np.maximum(over_half, np.floor(max_drop * size) + 1)
    lost = np.minimum(np.minimum(beyond_noise, over_half), right)
    return np.divide(lost, size, out=np.ones(classes), where=size > 0)


def _worst_fall(
    before: np.ndarray, after: np.ndarray, groups: np.ndarray, max_drop: float
) -> int | None:
    """Find the group that falls most, of those that fall too far.

    The arrays are [rows], and rows of the group -1 do not count. The test is paired, as McNemar's
    is: only rows that changed add noise.
    """
    size = _count(np.ones_like(before), groups)
    had = _count(before, groups)
    lost = had - _count(after, groups)
    noise = _quantile(size) * np.sqrt(_count(before != after, groups))
    is_halved = (2 * lost > had) & (lost >= _FEWEST_LOST)
    too_far = (lost > max_drop * size) & ((lost > max_drop * size + noise) | is_halved)
    return int((too_far * lost / np.maximum(size, 1)).argmax()) if too_far.any() else None


def _quantile(size: np.ndarray) -> float:
    """Share the false alarms among the groups that have rows (Bonferroni)."""
    return NormalDist().inv_cdf(1 - _FALSE_ALARMS / max(1, int(np.count_nonzero(size))))


def _raised(best: np.ndarray, hits: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Take the [rows] `hits` of each group that is at its best, and of rows not served before."""
    at_best = np.append(_count(hits, groups) >= _count(best, groups), True)  # The last is -1's.
    return np.where(at_best[groups], hits, best)


def _count(mask: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return np.bincount(groups[mask & (groups >= 0)], minlength=groups.max(initial=0) + 1)
