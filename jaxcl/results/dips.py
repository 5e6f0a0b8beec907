"""How far a score falls below where it stood, and when it is back. Harm is positive."""

from typing import NamedTuple

import numpy as np

from jaxcl.storage.trace import Record

RECOVERED = 0.9  # The share of a dip's depth that is to be made up.
USUAL_TOLERANCE = 0.01  # Of a domain's reference.


class Dip(NamedTuple):
    """NaN means undefined."""

    depth: float
    lasting: float
    worst_step: float
    recovery: float  # The first step after that at which the dip is made up.


class DomainDip(NamedTuple):
    """What became of one domain's score. The last task's own count from before that task."""

    trained: bool  # By the last task.
    reference: float
    worst: float
    last: float
    dip: Dip
    is_safe: np.ndarray  # [evaluations] Whether it is within the tolerance.


def dip(harm: np.ndarray, steps: np.ndarray) -> Dip:
    """Measure the [evaluations] harm that followed a reference."""
    if not len(harm) or np.isnan(harm[0]):
        return Dip(*[np.nan] * 4)
    worst = harm.argmax()
    back = worst + np.flatnonzero(harm[worst:] <= (1 - RECOVERED) * harm[worst] + 1e-9)
    recovery = steps[back[0]] if harm[worst] > 0 and len(back) else np.nan
    return Dip(harm[worst], harm[-1], steps[worst], recovery)


def sees_within_tasks(evaluations: np.ndarray, task_end: np.ndarray) -> bool:
    """Tell whether at least half of the tasks of several steps were evaluated more than once."""
    seen = evaluations[np.diff(task_end, prepend=0) > 1] > 1
    return bool(2 * seen.sum() >= len(seen))


def by_domain(record: Record, model: str, tolerance: float | None = None) -> dict[str, DomainDip]:
    """Set each domain beside its score at the end of its last task, or else beside its baseline."""
    sign = record.measure.sign
    found = {}
    for i, (name, scores) in enumerate(
        zip(record.domain_names, record.scores(model).T, strict=True)
    ):
        tasks = np.flatnonzero(record.task_classes[:-1, i])
        first = np.searchsorted(record.step, record.task_end[tasks].max(initial=0), "right")
        reference = scores[first - 1] if first else float(record.baseline[i])
        harm = sign * (reference - scores[first:])
        allowed = USUAL_TOLERANCE * abs(reference) if tolerance is None else tolerance
        is_safe = np.append(np.ones(first, bool), ~(harm > allowed))
        worst = sign * min(sign * scores[first:], default=np.nan)
        measured = dip(harm, record.step[first:])
        if not sees_within_tasks(record.evaluations, record.task_end):
            worst, measured = np.nan, Dip(np.nan, measured.lasting, np.nan, np.nan)
        own = reference, worst, scores[-1], measured, is_safe
        found[name] = DomainDip(bool(record.task_classes[-1, i]), *own)
    return found


def old_domains(record: Record) -> str:
    """Name the domains that a run's mean dip is over."""
    has_reference = np.isfinite(record.baseline) | record.task_classes[:-1].any(0)
    return "+".join(sorted(np.array(record.domain_names)[has_reference & ~record.task_classes[-1]]))


def at_risk(domains: dict[str, DomainDip]) -> list[DomainDip]:
    """List those that the last task did not train on, and that have a reference."""
    return [own for own in domains.values() if not own.trained and np.isfinite(own.dip.lasting)]
