"""The tables: metrics over seeds, differences from a baseline, and the dips at switches."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from rich.filesize import decimal

from jaxcl.report import notes
from jaxcl.report.cells import ABSENT, Estimate, Interval, Shown, Table
from jaxcl.report.comparison import Comparison, Run, Series, differing
from jaxcl.report.options import MEMORY, SEEDS
from jaxcl.report.switches import RECOVERED, Switches
from jaxcl.results import metrics
from jaxcl.results.settings import without_repeats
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
_AT_CHANCE = "at_chance"
_OTHERS = {"class_min_acc_inclusive": "inclusive class min-ACC", SEEDS: "seeds", MEMORY: "memory"}
_OTHERS |= {_AT_CHANCE: "at chance"}
TITLES = {name: name for name in metrics.NAMES} | _COLUMNS | _BY_CLASS | _OTHERS

_FAILED = "diverged", "unfinished", _AT_CHANCE
_DIPS = {"depth": "depth", "lasting": "lasting", "recovered": "recovered", "recovery": "steps"}


def closing_text(comparison: Comparison) -> str:
    """The metrics as a terminal shows them."""
    if not notes.finished_runs(comparison):
        return "\n".join(["No run has reached its end.", *notes.on_runs(comparison, tuning=True)])

    def block(stage: str) -> list[str]:
        table = summary(comparison, comparison.at_stage(stage))
        return aligned(table.lines) if table.rows else []

    blocks = [block("sweep"), notes.on_selection(comparison), block("selected")]
    blocks.append([*notes.on_metrics(comparison), *notes.on_runs(comparison, tuning=True)])
    return "\n\n".join("\n".join(lines) for lines in blocks if lines)


def summary(comparison: Comparison, chosen: Sequence[Series]) -> Table:
    options, rows = comparison.options, [_identity(comparison, s) | measured(s) for s in chosen]
    failed = failures(chosen)
    memory = [MEMORY] if any(_memory_matters(series.runs[0]) for series in chosen) else []
    keys = [SEEDS, *failed, *_metrics(comparison), *memory]
    if options.columns:  # No choice of columns hides that runs have failed.
        keys = [*options.columns, *failed]
    columns = _name_columns(comparison, chosen) | {key: TITLES.get(key, key) for key in keys}
    remarks = [
        *(notes.on_seeds(chosen) if SEEDS not in keys else ()),
        *notes.on_summary(comparison, tuning=any(series.is_tuning for series in chosen)),
    ]
    place = {series: i for i, series in enumerate(chosen)}
    bold = {(place[series], key) for series, key in best(chosen, keys)} if options.bold else ()
    return Table(columns, rows, remarks, best=bold)


def selected(comparison: Comparison) -> Table:
    """The reruns of a selection, with the methods that had none."""
    return summary(comparison, comparison.reported if comparison.has_choices else [])


def whole_summary(comparison: Comparison) -> Table:
    """People see a selection's reruns in a table of their own. Programs find them here too."""
    table = summary(comparison, comparison.at_stage("sweep"))
    if not comparison.has_choices:
        return table
    every = [_identity(comparison, series) | measured(series) for series in comparison.series]
    remark = "These are the runs of the tuning, whose best is partly luck. Report `selected`."
    return table._replace(notes=[remark, *table.notes], best=(), all_rows=every)


def failures(chosen: Sequence[Series]) -> list[str]:
    """List the columns that count failed runs, where there are any."""
    counts = [_failed(series) for series in chosen]
    return [key for key in _FAILED if any(each[key] for each in counts)]


def _failed(series: Series) -> dict[str, int]:
    runs = series.with_status("diverged"), series.with_status("unfinished"), series.at_chance
    return dict(zip(_FAILED, map(len, runs), strict=True))


def measured(series: Series) -> dict[str, Any]:
    size = series.runs[0].record.memory_bytes
    return (
        {SEEDS: len(series.done)}
        | _failed(series)
        | {name: series.estimate(name) for name in metrics.NAMES}
        | {MEMORY: Shown(size, decimal(size)) if size > 0 else ABSENT}
    )


def best(chosen: Sequence[Series], keys: Sequence[str]) -> Iterator[tuple[Series, str]]:
    """Each metric's best means, as they are printed, among series that score the same examples."""
    problems = {series.problem for series in chosen}
    for problem, key in itertools.product(problems, set(keys).intersection(metrics.NAMES)):
        means = {s: round(100 * s.estimate(key).mean, 1) for s in chosen if s.problem == problem}
        choose = min if key in metrics.LOWER_IS_BETTER else max
        top = choose((mean for mean in means.values() if mean == mean), default=None)
        yield from ((series, key) for series, mean in means.items() if mean == top)


def differences(comparison: Comparison, baseline: str | None) -> Table:
    rows, pairs = [], comparison.pairs(baseline)
    bases = list({base: None for _, base in pairs})
    for series, base in pairs:
        rivals = [] if comparison.options.settings else [b for b in bases if b.stage == base.stage]
        settings = comparison.settings(base, [series, *rivals])
        own, named = (", ".join([name, *settings]) for name in (base.own_name, base.name))
        row = _identity(comparison, series) | {"baseline": Shown(own, named)}
        seeds = sorted(series.values("acc").keys() & base.values("acc").keys())
        failed = {run.record.seed for run in (*series.at_chance, *base.at_chance)}
        row |= {"pairs": len(seeds), _AT_CHANCE: len(failed.intersection(seeds))}
        for name in metrics.NAMES:
            ours = series.values(name)
            theirs = base.values(name)
            row[name] = Interval.from_values([ours[seed] - theirs[seed] for seed in seeds])
        # A row that people see compares two series that they see.
        rows.append((None if base.is_tuning else series, row))
    columns = {"baseline": "baseline", "pairs": "pairs", _AT_CHANCE: TITLES[_AT_CHANCE]}
    columns |= {key: TITLES[key] for key in _metrics(comparison)}
    remarks = [
        "Each method less the baseline, in points, paired by the seeds that both finished,",
        "with Student's 95% confidence interval.",
    ]
    paired = {series for series, _ in rows}
    alone = [s for s in comparison.reported if s not in paired and s.method != baseline]
    if names := ", ".join(dict.fromkeys(series.own_name for series in alone)):
        remarks.append(f"Left out where no baseline has the same setting and stage: {names}.")
    shared = [*notes.on_caveats(comparison), *notes.on_runs(comparison)]
    return _reported(comparison, columns, rows, remarks, shared)


def dips(comparison: Comparison, measure: Callable[[Series], list[Switches]], each: bool) -> Table:
    """A row for each switch, or for each series as a mean over its switches."""
    rows = []
    for series in (series for series in comparison.series if series.done):
        # [depth, lasting and recovery; seeds; switches]
        values = np.stack([run[:3] for run in measure(series)], 1)
        head = _identity(comparison, series) | {_AT_CHANCE: len(series.at_chance)}
        count = values.shape[2]
        if not _sees_dips(series):
            values[[0, 2]] = np.nan  # The depth would only repeat what lasts.
        if each:
            by_task = [{"task": k + 1} | _dip(*values[..., k, None]) for k in range(count)]
            rows += [(series, head | cells) for cells in by_task]
        elif count:
            rows.append((series, head | _dip(*values)))
    columns = ({"task": "into task"} if each else {}) | {SEEDS: "seeds"}
    columns |= {_AT_CHANCE: TITLES[_AT_CHANCE]} | _DIPS
    depths = "lower bounds" if any(map(_sees_dips, comparison.series)) else "undefined"
    remarks = [
        "The old tasks' mean accuracy, in points below where it stood before a switch: at its",
        "lowest (depth), and at the new task's end (lasting). Of the switches with a dip, so",
        f"many recovered {RECOVERED:.0%} of it by then, in a median of so many steps.",
        *notes.on_schedule(comparison, f"depths are {depths}"),
    ]
    return _reported(comparison, columns, rows, remarks, notes.on_runs(comparison))


def _sees_dips(series: Series) -> bool:
    seen = [metrics.sees_within_tasks(r.evaluations, r.task_end) for _, r in series.done]
    return bool(seen) and all(seen)


def _reported(
    comparison: Comparison,
    columns: dict[str, str],
    rows: Sequence[tuple[Series | None, dict[str, Any]]],
    remarks: list[str],
    caveats: Sequence[str],
) -> Table:
    """After a selection, the rows of the tuning go only to the CSV file."""
    kept = [(series, row) for series, row in rows if series and not series.is_tuning]
    columns = _name_columns(comparison, list({series: None for series, _ in kept})) | columns
    if any(row[_AT_CHANCE] for _, row in kept):
        remarks = [*remarks, "Runs that ended at chance are counted, and are in the means."]
    else:
        del columns[_AT_CHANCE]
    return Table(columns, [r for _, r in kept], remarks, caveats, all_rows=[r for _, r in rows])


def _dip(depth: np.ndarray, lasting: np.ndarray, recovery: np.ndarray) -> dict[str, Any]:
    steps, dips = recovery[recovery == recovery], np.count_nonzero(depth > 0)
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
    return row | ({"stage": series.stage} if comparison.has_choices else {})


def _name_columns(comparison: Comparison, chosen: Sequence[Series]) -> dict[str, str]:
    fields = without_repeats(comparison.fields)
    if not comparison.options.settings:
        twins = [(s, [other for other in chosen if other.name == s.name]) for s in chosen]
        needed = {path for series, others in twins for path in differing(series, others)}
        fields = [path for path in fields if path in needed]
    columns = {"method": "method"} | {path: path.removeprefix("recipes.") for path in fields}
    return columns | ({"stage": "stage"} if len({series.stage for series in chosen}) > 1 else {})


def _metrics(comparison: Comparison) -> list[str]:
    if chosen := [key for key in comparison.options.columns or () if key in metrics.NAMES]:
        return chosen
    returning = any(notes.classes_return(series.runs[0].record) for series in comparison.series)
    return [*_COLUMNS, *(_BY_CLASS if returning else ())]


def _memory_matters(run: Run) -> bool:
    if run.is_monitored:
        return False
    return run.value("memory.dtype") != "float32" or run.value("model.latent_layer") is not None
