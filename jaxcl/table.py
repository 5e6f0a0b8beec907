"""The closing table: each method's mean ± deviation over seeds."""

import collections
import itertools

import numpy as np

from jaxcl.results import Results

# Stability can be bought by not learning, so the minima never stand alone.
_COLUMNS = {
    "acc": "ACC",
    "min_acc": "min-ACC",
    "wc_acc": "WC-ACC",
    "aaa": "AAA",
    "plasticity": "plasticity",
}


def summary(results: Results) -> str:
    groups = collections.defaultdict(list)
    for row in results.rows:
        if row["status"] == "done":
            groups[row["method"] + " (ema)" * (row["model"] == "ema")].append(row)
    lines = [
        [name, str(len(rows)), *(_cell([row[key] for row in rows]) for key in _COLUMNS)]
        for name, rows in groups.items()
    ]
    if not lines:
        return "\n".join(["No run has reached its end.", *_left_out(results)])
    table = _aligned([["method", "seeds", *_COLUMNS.values()], *lines])
    return "\n".join([*table, "", *_notes(results), *_left_out(results)])


def _cell(values: list[float]) -> str:
    if np.isnan(values).any():
        return "-"
    deviation = f" ± {100 * np.std(values, ddof=1):.1f}" if len(values) > 1 else ""
    return f"{100 * np.mean(values):.1f}{deviation}"


def _aligned(lines: list[list[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in lines]


def _notes(results: Results) -> list[str]:
    record, every = results._records[0], results.config["evaluation"]["every"]
    sizes = record.task_classes @ record.probe_size
    size = f"{sizes.min()}" + f" to {sizes.max()}" * bool(sizes.max() > sizes.min())
    notes = [
        "In %, mean ± standard deviation over seeds. ACC is on the test set;",
        f"the others are on a held-out probe of {size} rows a task.",
    ]
    if every != 1:
        when = f"every {every} steps" if every else "at task ends only"
        notes.append(f"The probe was evaluated {when}, so min-ACC and WC-ACC are upper bounds.")
    return notes


def _left_out(results: Results) -> list[str]:
    """The runs that are in no mean."""
    records = [record for record in results._records if record.status != "done"]
    notes = []
    for (method, status, step, steps), alike in itertools.groupby(
        records, lambda r: (r.method, r.status, len(r.loss), r.task_end[-1])
    ):
        seeds = [str(record.seed) for record in alike]
        which = f"{method}, seed{'s' * (len(seeds) > 1)} {', '.join(seeds)}"
        notes.append(f"{status.capitalize()} at step {step} of {steps}: {which}.")
    started = {record.method for record in results._records}
    if waiting := [method for method in results.config["methods"] if method not in started]:
        notes.append(f"Nothing saved yet: {', '.join(waiting)}.")
    return notes
