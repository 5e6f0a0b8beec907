"""Whether a model may be published, from its logits on the probe.

A mark is the probe rows that were right when a class, or the model as a whole, was served at its
best. Comparing with that, and not with the latest model, catches a slow slide as well as a burst.
"""

from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from jaxcl.serving import trades

PATIENCE = 100  # Updates for which a bias towards a new class is taken for the stability gap.
_FALSE_ALARMS = 0.05  # Of one check, for all the classes together, and again for the whole.


class Marks(NamedTuple):
    """Its field names are a stored format."""

    by_class: np.ndarray  # [rows] Each class's rows are from the model that served it best.
    # [rows] All from one model. The classes' bests never come together, so their sum is too high.
    overall: np.ndarray


class Verdict(NamedTuple):
    published: bool
    reason: str
    marks: Marks  # To keep, if it is published.


class _Fall(NamedTuple):
    group: int
    rows: int
    before: float
    after: float
    allowed: float


def judge(
    marks: Marks,
    logits: np.ndarray,
    units: np.ndarray,
    names: Sequence[str],
    served: int,
    max_drop: float,
    settled: bool,
) -> Verdict:
    """The verdict on the model that gave `logits[rows, names]`.

    Args:
        marks: As the latest published verdict left them.
        logits: For the probe's rows.
        units: [rows] Their places among `names`, or -1.
        names: The model's classes.
        served: How many of those, from the first, the served model has.
        max_drop: The fall in accuracy that is allowed besides the noise.
        settled: Whether the stability gap has had time to close.
    """
    hits = logits.argmax(1) == units
    by_class = np.where(units < served, units, -1)
    as_one = np.minimum(by_class, 0)

    def after_trades(with_bias: bool) -> Marks:
        # In the whole, what a served class gains already makes up for what it takes.
        return Marks(
            marks.by_class & ~trades.ceded(marks.by_class, logits, units, 0, with_bias),
            marks.overall & ~trades.ceded(marks.overall, logits, units, served, with_bias),
        )

    def objection(traded: Marks) -> str | None:
        if fall := _worst_fall(traded.by_class, hits, by_class, max_drop):
            return _in_words(f"The class {names[fall.group]!r}", fall)
        fall = _worst_fall(traded.overall, hits, as_one, max_drop)
        return _in_words("The served classes together", fall) if fall else None

    traded = after_trades(with_bias=True)
    if reason := objection(traded):
        return Verdict(False, reason, marks)
    if not settled and (reason := objection(after_trades(with_bias=False))):
        wait = f"That may be the stability gap, so it waits for up to {PATIENCE} updates."
        return Verdict(False, f"{reason} The rows went to a class that gained. {wait}", marks)

    reason = "No class fell by more than max_drop and the probe's noise"
    if not (by_class >= 0).any():
        reason = "The probe had no rows of a served class, so no fall could be measured"
    if given := int(marks.by_class.sum() - traded.by_class.sum()):
        reason += f", apart from {given:,} of the probe's rows that were traded for as much gain"
    raised = Marks(_raised(traded.by_class, hits, by_class), _raised(traded.overall, hits, as_one))
    return Verdict(True, f"{reason}.", raised)


def _worst_fall(
    mark: np.ndarray, hits: np.ndarray, groups: np.ndarray, max_drop: float
) -> _Fall | None:
    """The group furthest beyond its limit, if any is. Rows of the group -1 do not count.

    The test is paired, as McNemar's is: only rows that changed add noise. The groups share the
    false alarms (Bonferroni).
    """
    rows, before, after, changed = (
        _counts(each, groups) for each in (np.ones_like(mark), mark, hits, mark != hits)
    )
    if not rows.any():
        return None
    z = NormalDist().inv_cdf(1 - _FALSE_ALARMS / np.count_nonzero(rows))
    allowed = max_drop * rows + z * np.sqrt(changed)
    excess = (before - after - allowed) / np.maximum(rows, 1)
    if excess[worst := int(excess.argmax())] <= 0:
        return None
    shares = (float(each[worst] / rows[worst]) for each in (before, after, allowed))
    return _Fall(worst, int(rows[worst]), *shares)


def _raised(mark: np.ndarray, hits: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """`hits` for each group that is at its best, and for rows that are served the first time."""
    at_best = np.append(_counts(hits, groups) >= _counts(mark, groups), True)  # The last is -1's.
    return np.where(at_best[groups], hits, mark)


def _counts(rows: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return np.bincount(groups[rows & (groups >= 0)], minlength=groups.max(initial=0) + 1)


def _in_words(who: str, fall: _Fall) -> str:
    return (
        f"{who} fell from {fall.before:.1%} to {fall.after:.1%} on {fall.rows:,} probe rows, where "
        f"max_drop and the noise allow {100 * fall.allowed:.1f} points."
    )
