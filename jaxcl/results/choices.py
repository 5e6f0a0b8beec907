"""What `--select` chose for each method. Every table, figure and note reads it from here."""

import collections
from collections.abc import Collection
from typing import Any, NamedTuple

from jaxcl.results import settings
from jaxcl.storage.description import Description
from jaxcl.storage.trace import RunId


class Choice(NamedTuple):
    """A method's latest selection."""

    metric: str
    score: float  # Its mean over the seeds of the tuning.
    setting: dict[str, Any]  # The swept fields' values, as `settings.plain` names them.
    reruns: list[RunId]  # On fresh seeds. They need not have started.


def read(config: Description, started: Collection[RunId]) -> dict[str, Choice]:
    """Return each method's choice, with the runs that its stored setting stands for."""
    seeds = collections.defaultdict(set)
    for run in started:
        seeds[run._replace(seed=0)].add(run.seed)
    choices = {}
    for method, stored in config["selected"].items():
        wanted = settings.departures(config, method, stored["setting"])
        alike = [
            run
            for run in seeds
            if run.method == method and settings.departures(config, method, run.changes) == wanted
        ]
        # Two commands may have swept one field under its shared and under the method's own path.
        counts = {run: len(seeds[run].intersection(stored["seeds"])) for run in alike}
        chosen = max(counts, key=counts.__getitem__, default=RunId.from_changes(method, wanted, 0))
        choices[method] = Choice(
            metric=stored["metric"],
            score=stored["score"],
            setting=settings.plain(stored["setting"]),
            reruns=[chosen._replace(seed=seed) for seed in stored["seeds"]],
        )
    return choices
