"""Check a caller's score for each domain. A run's first scores decide which domains it has."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxcl.errors import InputError, some
from jaxcl.monitor import inputs
from jaxcl.storage.trace import Measure, Record


def checked_measure(metric: Any, lower_is_better: Any, unit: Any) -> Measure:
    if not (isinstance(metric, str) and metric.strip() and isinstance(unit, str)):
        raise InputError(
            'Give probe_labels for accuracy, or name another score, as in metric="loss".'
        )
    if not isinstance(lower_is_better, bool | np.bool_):
        raise InputError(f"Say which way {metric} improves: lower_is_better=True or False.")
    return Measure(metric, bool(lower_is_better), unit)


def announced(table: Record, domains: Any) -> tuple[Record, list[str]]:
    """Return the names of a task's domains, and the table with a column for each."""
    is_one = isinstance(domains, str) or not np.iterable(domains)
    names = [] if domains is None else list(map(str, [domains] if is_one else domains))
    new = [name for name in dict.fromkeys(names) if name not in table.domain_names]
    if new and _is_settled(table):
        raise InputError(
            f"The task has the domain {new[0]!r}, which has no score. The run has "
            f"{some(table.domain_names)}. List only those, or none as domains=[]."
        )
    return _with_domains(table, [*table.domain_names, *new]) if new else table, names


def read(table: Record, by_model: Mapping[str, Any], expected: Sequence[str]) -> tuple[Record, Any]:
    """Return the table and [models, domains] scores. `expected` are the directory's domains."""
    given = {model: _numbers(own, table.metric) for model, own in by_model.items()}
    if not _is_settled(table):
        _check_names(table.domain_names, given["student"], "a task", allows_more=True)
        if expected:
            _check_names(expected, given["student"], "another run of this directory")
        table = _with_domains(table, list(given["student"]))
        table = table.replace(baseline=np.full(len(table.domain_names), np.nan))
    for own in given.values():
        _check_names(table.domain_names, own, "this run so far")
    return table, np.array([[own[name] for name in table.domain_names] for own in given.values()])


def with_models(table: Record, models: Sequence[str], evaluated: bool) -> Record:
    if tuple(models) == table.models:
        return table
    if evaluated:
        raise InputError("Give ema_scores with all of a run's scores, or with none.")
    return _with_domains(table.replace(models=tuple(models)), table.domain_names)


def _is_settled(table: Record) -> bool:
    return bool(len(table.baseline))


def _numbers(scores: Any, metric: str) -> dict[str, float]:
    if not (isinstance(scores, Mapping) and scores):
        raise InputError(f'Scores are a dict by domain, as in {{"old": 0.5}}, not {scores!r:.60}.')
    found = {}
    for name, score in scores.items():
        what = f"The {metric} of the domain {name!r}"
        found[str(name)] = number = inputs.as_number(score, what)
        if not math.isfinite(number):
            raise InputError(f"{what} is {number}. What was recorded before stays.")
    if len(found) < len(scores):
        raise InputError(f"Two of the domains {some(list(scores))} have the same name.")
    return found


def _check_names(
    known: Sequence[str], given: Mapping[str, float], whose: str, allows_more: bool = False
) -> None:
    lacking = [name for name in known if name not in given]
    extra = [name for name in given if name not in known and not allows_more]
    if lacking or extra:
        fault = f"lack the domain {lacking[0]!r}" if lacking else f"have a new domain {extra[0]!r}"
        raise InputError(
            f"The scores {fault}, and {whose} has {some(known)}. Give each domain a score every "
            "time, also before it is trained on."
        )


def _with_domains(table: Record, names: Sequence[str]) -> Record:
    """Lay a table that has no evaluation out for these domains, which include its own."""
    trained = np.zeros((len(table.task_end), len(names)), bool)
    trained[:, [names.index(name) for name in table.domain_names]] = table.task_classes
    shape = len(table.models), len(names)
    return table.replace(
        domain_names=tuple(names),
        domains=len(names),
        task_classes=trained,
        probe_size=np.ones(len(names), int),
        test_size=np.zeros(len(names), int),
        probe_correct=np.zeros((0, *shape)),
        test_correct=np.full((len(table.test_correct), *shape), -1, np.int32),
    )
