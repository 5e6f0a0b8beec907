"""Warn of a selection whose grid was too narrow."""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxcl.results import metrics
from jaxcl.results.choices import Choice
from jaxcl.results.results import Results
from jaxcl.results.settings import plain
from jaxcl.utils.text import in_words


def warnings(results: Results) -> list[str]:
    return [
        f"Warning: {method}'s {fault}"
        for method, choice in results._choices.items()
        for fault in (*_at_edge(results, method, choice), *_beaten(results, method, choice))
    ]


def _at_edge(results: Results, method: str, choice: Choice) -> Iterator[str]:
    """Name each chosen number beyond which a better one may lie."""
    tried = [plain(results._setting(r)) for r in results._records if r.method == method]
    for path, value in choice.setting.items():
        grid = {each[path] for each in tried if _is_number(each.get(path))}
        # No field goes below 0.
        if len(grid) > 1 and _is_number(value) and value and value in (min(grid), max(grid)):
            end = "lowest" if value == min(grid) else "highest"
            yield (
                f"{path}={value} is at the edge of its grid, the {end} value tried. Widen the grid."
            )


def _beaten(results: Results, method: str, choice: Choice) -> Iterator[str]:
    """Name a setting that another command ran, if it beats the choice on all the same seeds."""
    sign = -1 if choice.metric in metrics.LOWER_IS_BETTER else 1
    scores: dict[str, dict[int, float]] = collections.defaultdict(dict)
    chosen: dict[int, float] = {}
    for record in results._records:
        if (record.method, record.status, results._stage(record)) == (method, "done", "sweep"):
            score = sign * results._metrics(record, record.models[0])[choice.metric]
            scores[in_words(plain(results._setting(record)))][record.seed] = score
            if record.id.setting == choice.reruns[0].setting:
                chosen[record.seed] = score
    gains = {
        setting: np.mean([by_seed[seed] - score for seed, score in chosen.items()])
        for setting, by_seed in scores.items()
        if chosen and by_seed.keys() >= chosen.keys()
    }
    if better := [setting for setting, gain in gains.items() if gain > 1e-9]:
        yield (
            f"{max(better, key=gains.__getitem__)} has a better {choice.metric} than its choice. "
            "Select again, with all the values and seeds in one command."
        )


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
