"""The tables: metrics over seeds, differences from a baseline, and the dips at switches."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from rich.filesize import decimal

from jaxcl.report import notes
from jaxcl.report.cells import ABSENT, Estimate, Interval, Shown, Table
from jaxcl.report.comparison import Comparison, Run, Series
from jaxcl.report.switches import RECOVERED, Switches
from jaxcl.results import metrics
from jaxcl.utils.text import aligned

# Stability can be bought by not learning, so the minima never stand alone.
_COLUMNS = {
    "acc": "ACC",
    "min_acc": "min-ACC",
    "wc_acc": "WC-ACC",
    "aaa": "AAA",
    "plasticity": "plasticity",
}
# Where classes return, most tasks bring nothing new, and the papers count by class.
_BY_CLASS = {"class_acc": "class ACC", "class_min_acc": "class min-ACC"}
TITLES = {name: name for name in metrics.NAMES} | _COLUMNS | _BY_CLASS

_DIPS = {"depth": "depth", "lasting": "lasting", "recovered": "recovered", "recovery": "steps"}


def closing_text(comparison: Comparison) -> str:
    """The metrics as a terminal shows them."""
    if not notes.finished_runs(comparison):
        return "\n".join(["No run has reached its end.", *notes.on_left_out(comparison)])

    def block(stage: str) -> list[str]:
        table = summary(comparison, [s for s in comparison.series if s.stage == stage])
        return aligned(table.lines) if table.rows else []

    blocks = [block("sweep"), notes.on_selection(comparison), block("selected")]
    blocks.append([*notes.on_metrics(comparison), *notes.on_left_out(comparison)])
    return "\n\n".join("\n".join(lines) for lines in blocks if lines)


def summary(comparison: Comparison, chosen: Sequence[Series]) -> Table:
    rows = []
    for series in chosen:
        size = series.runs[0].record.memory_bytes
        rows.append(
            _identity(comparison, series)
            | {"seeds": len(series.done)}
            | {status: len(series.with_status(status)) for status in ("diverged", "unfinished")}
            | {name: series.estimate(name) for name in metrics.NAMES}
            | {"memory_bytes": Shown(size, decimal(size)) if size > 0 else ABSENT}
        )
    counts = [key for key in ("diverged", "unfinished") if any(row[key] for row in rows)]
    columns = _name_columns(comparison, chosen) | {key: key for key in ("seeds", *counts)}
    columns |= _metric_columns(comparison)
    if any(_memory_matters(series.runs[0]) for series in chosen):
        columns["memory_bytes"] = "memory"
    remarks = notes.on_metrics, notes.on_selection, notes.on_left_out
    return Table(columns, rows, [note for remark in remarks for note in remark(comparison)])


def differences(comparison: Comparison, baseline: str | None) -> Table:
    rows, pairs = [], comparison.pairs(baseline)
    for series, base in pairs:
        named = ", ".join([base.name, *comparison.settings(base, [series])])
        row = _identity(comparison, series) | {"baseline": named}
        for name in metrics.NAMES:
            ours, theirs = series.values(name), base.values(name)
            paired = [ours[seed] - theirs[seed] for seed in ours if seed in theirs]
            row |= {"pairs": len(paired), name: Interval.from_values(paired)}
        rows.append(row)
    columns = _name_columns(comparison, [series for series, _ in pairs])
    columns |= {"baseline": "baseline", "pairs": "pairs"} | _metric_columns(comparison)
    remarks = [
        "Each method less the baseline, in points, paired by the seeds that both finished,",
        "with Student's 95% confidence interval.",
    ]
    paired_with = {series for pair in pairs for series in pair}
    if alone := {s.name: None for s in comparison.series if s not in paired_with}:
        remarks.append(f"Left out where no baseline has the same setting: {', '.join(alone)}.")
    shared = [*notes.on_caveats(comparison), *notes.on_left_out(comparison)]
    return Table(columns, rows, remarks, shared)


def dips(comparison: Comparison, measure: Callable[[Series], list[Switches]], each: bool) -> Table:
    """A row for each switch, or for each series as a mean over its switches."""
    rows = []
    for series in (series for series in comparison.series if series.done):
        # [depth, lasting and recovery; seeds; switches]
        values = np.stack([run[:3] for run in measure(series)], 1)
        head, count = _identity(comparison, series), values.shape[2]
        if each:
            rows += [head | {"task": k + 1} | _dip(*values[..., k, None]) for k in range(count)]
        elif count:
            rows.append(head | _dip(*values))
    columns = _name_columns(comparison, comparison.series) | ({"task": "into task"} if each else {})
    remarks = [
        "The old tasks' mean accuracy, in points below where it stood before a switch: at its",
        "lowest (depth), and at the new task's end (lasting). Of the switches with a dip, so",
        f"many recovered {RECOVERED:.0%} of it by then, in a median of so many steps.",
        *notes.on_schedule(comparison, "depths are lower bounds"),
    ]
    return Table(columns | {"seeds": "seeds"} | _DIPS, rows, remarks, notes.on_left_out(comparison))


def _dip(depth: np.ndarray, lasting: np.ndarray, recovery: np.ndarray) -> dict[str, Any]:
    steps, dips = recovery[recovery == recovery], np.count_nonzero(depth)
    median = float(np.median(steps)) if len(steps) else None
    return {
        "seeds": len(depth),
        "depth": Estimate.from_values(depth.mean(1)),
        "lasting": Estimate.from_values(lasting.mean(1)),
        "recovered": Shown(len(steps) / dips, f"{len(steps)} of {dips}") if dips else ABSENT,
        "recovery": ABSENT if median is None else Shown(median, f"{median:g}"),
    }


def _identity(comparison: Comparison, series: Series) -> dict[str, Any]:
    row = {"method": Shown(series.method, series.name), "model": series.model}
    row |= {path: series.setting.get(path, ABSENT) for path in comparison.fields}
    selected = any(results.config["selected"] for results in comparison.loaded)
    return row | ({"stage": series.stage} if selected else {})


def _name_columns(comparison: Comparison, chosen: Sequence[Series]) -> dict[str, str]:
    columns = {"method": "method"} | {p: p.removeprefix("recipes.") for p in comparison.fields}
    return columns | ({"stage": "stage"} if len({series.stage for series in chosen}) > 1 else {})


def _metric_columns(comparison: Comparison) -> dict[str, str]:
    returning = any(notes.classes_return(series.runs[0].record) for series in comparison.series)
    return _COLUMNS | (_BY_CLASS if returning else {})


def _memory_matters(run: Run) -> bool:
    if run.is_monitored:
        return False
    return run.value("memory.dtype") != "float32" or run.value("model.latent_layer") is not None
