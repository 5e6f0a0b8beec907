"""The tables: metrics over seeds, differences from a baseline, and the dips at switches."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from rich.filesize import decimal

from jaxcl.report import notes
from jaxcl.report.comparison import Comparison, Series, StoredRun
from jaxcl.report.formats import ABSENT, Cell, ReportTable, estimate, interval, paragraphs
from jaxcl.report.options import Options
from jaxcl.results import dips, metrics
from jaxcl.results.dips import RECOVERED
from jaxcl.results.results import Results
from jaxcl.results.settings import without_repeats
from jaxcl.storage.description import is_monitored
from jaxcl.storage.trace import Record
from jaxcl.utils.text import aligned

TITLES = {
    "acc": "ACC",
    "min_acc": "min-ACC",
    "wc_acc": "WC-ACC",
    "aaa": "AAA",
    "class_acc": "class ACC",
    "class_min_acc": "class min-ACC",
    "class_min_acc_inclusive": "inclusive class min-ACC",
    "memory_bytes": "memory",
    "at_chance": "at chance",
    "task": "into task",
    "recovery": "steps",
    "worst_step": "at step",
    "recovery_step": "back at",
    "safe_step": "last safe",
}


class _SeriesRow(NamedTuple):
    series: Series
    cells: dict[str, Any]
    of_tuning: bool


def closing_text(comparison: Comparison) -> str:
    """Write the metrics as a terminal shows them."""
    on_runs = notes.on_runs(comparison, tuning=True)
    if not comparison.done:
        return "\n".join(["No run has reached its end.", *on_runs])

    def block(stage: str) -> list[str]:
        table = summary(comparison, comparison.at_stage(stage))
        return aligned(table.lines()) if table.rows else []

    below = _on_metrics(comparison) + on_runs
    return paragraphs(block("sweep"), notes.on_selection(comparison), block("selected"), below)


def all_tables(comparison: Comparison) -> dict[str, ReportTable]:
    swept = summary(comparison, comparison.at_stage("sweep"), bold=not comparison.has_choices)
    if comparison.has_choices:  # People see the reruns in `selected`. Programs find them here too.
        remark = "These are the runs of the tuning, whose best is partly luck. Report `selected`."
        every = [
            _identity(comparison, series) | _measured(comparison, series)
            for series in comparison.series
        ]
        swept = swept._replace(notes=[remark, *swept.notes], all_rows=every)
    return {
        "selected": summary(comparison, comparison.reported if comparison.has_choices else []),
        "summary": swept,
        "differences": _differences(comparison),
        "dips": _dips(comparison, each=False),
        "switches": _dips(comparison, each=True),
        "domains": _domains(comparison),
    }


def summary(comparison: Comparison, chosen: Sequence[Series], bold: bool = True) -> ReportTable:
    """Tabulate each metric's mean over seeds. With `bold` false, no option sets any in bold."""
    options = comparison.options
    rows = [_identity(comparison, series) | _measured(comparison, series) for series in chosen]
    if bold and options.bold:
        _embolden_best(comparison, chosen, rows)
    memory = ["memory_bytes"] if any(_memory_matters(s.runs[0]) for s in chosen) else []
    keys = ["seeds", *_failures(rows), *_metrics(comparison), *memory]
    if options.columns:  # No choice of columns hides that runs have failed.
        keys = [*options.columns, *_failures(rows)]
    remarks = [] if "seeds" in keys else notes.on_seeds(chosen)
    remarks += _on_metrics(comparison) + notes.on_selection(comparison)
    remarks += notes.on_runs(comparison, tuning=any(series.is_tuning for series in chosen))
    return ReportTable(_columns(comparison, chosen, keys), rows, remarks)


def side_by_side(by_title: Mapping[str, Results], options: Options) -> ReportTable:
    """Join some directories' summaries: a row for each method, and columns for each directory."""
    has_scores = any(results._measure.name for results in by_title.values())
    keys = options.columns or (("dip_depth", "dip_lasting") if has_scores else ("acc", "wc_acc"))
    options = options._replace(columns=keys)
    compared = {title: Comparison([results], options) for title, results in by_title.items()}
    parts = {title: summary(each, each.reported) for title, each in compared.items()}
    failed = _failures([row for part in parts.values() for row in part.rows])
    measured = [name for each in compared.values() for name in each.columns]
    not_run = dict.fromkeys(measured, estimate([])) | {"seeds": 0, "memory_bytes": ABSENT}
    not_run |= dict.fromkeys(failed, 0)
    blank = {f"{title}/{key}": cell for title in parts for key, cell in not_run.items()}
    columns = {"method": "method"}
    rows: dict[str, dict[str, Any]] = {}
    remarks = []
    for title, comparison in compared.items():
        columns |= {f"{title}/{key}": TITLES.get(key, key) for key in [*keys, *failed]}
        for series, cells in zip(comparison.reported, parts[title].rows, strict=True):
            # A selected setting is not in the label, since each data set has its own.
            setting = comparison.in_words(series.setting, series.telling(comparison.reported))
            label = ", ".join([series.name, *setting])
            names = {"method": Cell(series.method, label), "model": series.model, "row": label}
            row = rows.setdefault(label, names | blank)
            row |= {f"{title}/{key}": cells.get(key, not_run[key]) for key in not_run}
        remarks += [f"{title}:", *parts[title].notes] if parts[title].notes else []
    order = options.methods or [row["method"].value for row in rows.values()]
    ordered = sorted(rows.values(), key=lambda row: order.index(row["method"].value))
    return ReportTable(columns, ordered, remarks, groups=list(parts))


def _measured(comparison: Comparison, series: Series) -> dict[str, Any]:
    def cell(name: str) -> Cell:
        return estimate(list(series.values(name).values()), comparison.in_percent(name))

    size = series.runs[0].record.memory_bytes
    return {
        "seeds": len(series.done),
        "diverged": len(series.with_status("diverged")),
        "unfinished": len(series.with_status("unfinished")),
        "at_chance": len(series.at_chance),
        **{name: cell(name) for name in comparison.metrics},
        "memory_bytes": Cell(size, decimal(size)) if size > 0 else ABSENT,
        **{name: cell(name) for name in comparison.columns[len(comparison.metrics) :]},
    }


def _failures(rows: Sequence[dict[str, Any]]) -> list[str]:
    """List the columns that count failed runs, where there are any."""
    return [key for key in ("diverged", "unfinished", "at_chance") if any(row[key] for row in rows)]


def _embolden_best(
    comparison: Comparison, chosen: Sequence[Series], rows: Sequence[dict[str, Any]]
) -> None:
    """Mark each metric's best means, as they print, among the rows that score the same examples."""
    rivals = collections.defaultdict(list)
    for series, row in zip(chosen, rows, strict=True):
        rivals[series.problem].append(row)
    measure = comparison.measure
    lower = *metrics.LOWER_IS_BETTER, "final_score" if measure.lower_is_better else ""
    for group, key in itertools.product(rivals.values(), comparison.metrics):
        means = [round(100 * row[key].value, 12 if measure.name else 1) for row in group]
        best = (np.fmin if key in lower else np.fmax).reduce(means)
        for row, mean in zip(group, means, strict=True):
            row[key] = row[key]._replace(bold=mean == best)


def _differences(comparison: Comparison) -> ReportTable:
    pairs = comparison.pairs()
    bases = list(dict.fromkeys(base for _, base in pairs))
    rows = []
    for series, base in pairs:
        rivals = [] if comparison.options.settings else [b for b in bases if b.stage == base.stage]
        settings = comparison.settings(base, [series, *rivals])
        own, named = (", ".join([name, *settings]) for name in (base.own_name, base.name))
        seeds = sorted(series.values("acc").keys() & base.values("acc").keys())
        failed = {r.seed for _, r in series.at_chance + base.at_chance if r.seed in seeds}
        cells = {"baseline": Cell(own, named), "pairs": len(seeds), "at_chance": len(failed)}
        for name in comparison.columns:
            ours = series.values(name)
            theirs = base.values(name)
            changes = [ours[seed] - theirs[seed] for seed in seeds]
            cells[name] = interval(changes, comparison.in_percent(name))
        rows.append(_SeriesRow(series, cells, series.is_tuning or base.is_tuning))
    unit = "" if comparison.measure.name else "in points, "
    remarks = [
        f"Each method less the baseline, {unit}paired by the seeds that both finished,",
        "with Student's 95% confidence interval.",
    ]
    if any(row.cells["pairs"] == 1 for row in rows if not row.of_tuning):
        remarks.append("One pair gives no interval: run more seeds.")
    paired = {row.series for row in rows if not row.of_tuning}
    alone = [s for s in comparison.reported if s not in paired and s.method != comparison.baseline]
    if alone:
        names = ", ".join(dict.fromkeys(series.own_name for series in alone))
        remarks.append(f"Left out where no baseline has the same setting and stage: {names}.")
    keys = ["baseline", "pairs", "at_chance", *_metrics(comparison)]
    table = _without_tuning(comparison, rows, keys, remarks)
    return table._replace(caveats=[*notes.on_caveats(comparison), *table.caveats])


def _dips(comparison: Comparison, each: bool) -> ReportTable:
    """Tabulate the dip at `each` switch, or else each series' mean over its switches."""
    finished = [
        series for series in comparison.series if series.done and not comparison.measure.name
    ]
    rows = []
    for series in finished:
        # [depth, lasting and recovery; seeds; switches]
        values = np.stack([run[:3] for run in series.switches], 1)
        if not notes.see_within_tasks(series.done):
            values[[0, 2]] = np.nan  # The depth would only repeat what lasts.
        switches = range(values.shape[2])
        if each:
            found = [{"task": k + 1} | _dip(*values[..., k, None]) for k in switches]
        else:
            found = [_dip(*values)] if switches else []
        head = {"at_chance": len(series.at_chance)}
        rows += [_SeriesRow(series, head | cells, series.is_tuning) for cells in found]
    bounded = any(notes.see_within_tasks(series.done) for series in finished)
    remarks = [
        "The old tasks' mean accuracy, in points below where it stood before a switch: at its",
        "lowest (depth), and at the new task's end (lasting). Of the switches with a dip, so",
        f"many recovered {RECOVERED:.0%} of it by then, in a median of so many steps.",
        *notes.on_schedule(comparison, f"depths are {'lower bounds' if bounded else 'undefined'}"),
    ]
    keys = ["seeds", "at_chance", "depth", "lasting", "recovered", "recovery"]
    return _without_tuning(comparison, rows, ["task", *keys] if each else keys, remarks)


def _dip(depth: np.ndarray, lasting: np.ndarray, recovery: np.ndarray) -> dict[str, Any]:
    """Summarise three `[seeds, switches]` arrays, as `Switches` describes them."""
    steps = recovery[recovery == recovery]
    dips = np.count_nonzero(depth > 0)
    median = float(np.median(steps)) if len(steps) else None
    return {
        "seeds": len(depth),
        "depth": estimate(depth.mean(1)),
        "lasting": estimate(lasting.mean(1)),
        "recovered": Cell(len(steps) / dips, f"{len(steps)} of {dips}") if dips else ABSENT,
        "recovery": ABSENT if median is None else Cell(median, f"{median:g}"),
    }


def _domains(comparison: Comparison) -> ReportTable:
    """Tabulate what became of each domain's score. A run counts as far as it has come."""
    tolerance = comparison.options.tolerance
    rows = []
    for series in comparison.series if comparison.measure.name else ():
        records = [record for record in series.drawn if len(record.step)]
        by_seed = [dips.by_domain(record, series.model, tolerance) for record in records]
        for name in by_seed[0] if by_seed else ():
            cells = _domain(name, [own[name] for own in by_seed], records)
            rows.append(_SeriesRow(series, cells, False))
        at_risk = list(map(dips.at_risk, by_seed))
        if at_risk and all(at_risk):
            safe = [_last_safe(own, r) for own, r in zip(at_risk, records, strict=True)]
            cells = dict.fromkeys(rows[-1].cells, ABSENT) | {"domain": "all old", "at_chance": 0}
            rows.append(_SeriesRow(series, cells | {"safe_step": _median(safe)}, False))
    allowed = f"{dips.USUAL_TOLERANCE:.0%} of it" if tolerance is None else f"{tolerance:g}"
    remarks = [
        f"The {comparison.measure.title()}. A domain's reference is its score at the end of its",
        "last earlier task, or else its baseline. Depth and lasting are the harm at its worst and",
        f"at the end. It is back once {RECOVERED:.0%} of the depth is made up, and safe where its",
        f"harm is at most {allowed}. Steps are medians over seeds. * was trained on last.",
        *notes.on_schedule(comparison, "depths are lower bounds"),
    ]
    keys = ["domain", "reference", "worst", "worst_step", "last", "depth", "lasting"]
    return _without_tuning(comparison, rows, [*keys, "recovery_step", "safe_step"], remarks)


def _domain(
    name: str, by_seed: Sequence[dips.DomainDip], records: Sequence[Record]
) -> dict[str, Any]:
    reference, worst, last, depth, lasting, worst_step, recovery = zip(
        *((own.reference, own.worst, own.last, *own.dip) for own in by_seed), strict=True
    )
    scores = {"reference": reference, "worst": worst, "last": last}
    scores |= {"depth": depth, "lasting": lasting}
    safe = [_last_safe([own], record) for own, record in zip(by_seed, records, strict=True)]
    return {
        "domain": Cell(name, f"{name}*" if by_seed[0].trained else name),
        "at_chance": 0,
        **{key: estimate(values, in_percent=False) for key, values in scores.items()},
        "worst_step": _median(worst_step),
        "recovery_step": _median(recovery),
        "safe_step": _median(safe) if np.isfinite(lasting).all() else ABSENT,
    }


def _last_safe(domains: Sequence[dips.DomainDip], record: Record) -> int:
    return record.step[np.all([own.is_safe for own in domains], 0)].max(initial=0)


def _median(steps: Sequence[float]) -> Cell:
    """Take the median of some steps, of which NaN is one that never came."""
    median = float(np.median(np.nan_to_num(steps, nan=np.inf)))
    return Cell(median, f"{median:,.0f}") if median < np.inf else ABSENT


def _without_tuning(
    comparison: Comparison, rows: Sequence[_SeriesRow], keys: list[str], remarks: list[str]
) -> ReportTable:
    """Make a table whose rows go only to the CSV file if they are of a selection's tuning."""
    every = [_identity(comparison, row.series) | row.cells for row in rows]
    shown = [cells for cells, row in zip(every, rows, strict=True) if not row.of_tuning]
    if any(cells["at_chance"] for cells in shown):
        remarks = [*remarks, "Runs that ended at chance are counted, and are in the means."]
    else:
        keys = [key for key in keys if key != "at_chance"]
    columns = _columns(comparison, list({row.series for row in rows if not row.of_tuning}), keys)
    return ReportTable(columns, shown, remarks, notes.on_runs(comparison), all_rows=every)


def _identity(comparison: Comparison, series: Series) -> dict[str, Any]:
    row = {"method": Cell(series.method, series.name), "model": series.model}
    row |= {path: series.setting.get(path, ABSENT) for path in comparison.fields}
    return row | ({"stage": series.stage} if comparison.has_choices else {})


def _columns(comparison: Comparison, chosen: Sequence[Series], keys: list[str]) -> dict[str, str]:
    """Title the columns that tell the chosen series apart, and then those of `keys`."""
    fields = without_repeats(comparison.fields)
    if not comparison.options.settings:
        needed = {path for series in chosen for path in series.telling(chosen)}
        fields = [path for path in fields if path in needed]
    stage = ["stage"] if len({series.stage for series in chosen}) > 1 else []
    every = "method", *fields, *stage, *keys
    return {key: TITLES.get(key, key.removeprefix("recipes.")) for key in every}


def _metrics(comparison: Comparison) -> list[str]:
    chosen = [key for key in comparison.options.columns or () if key in comparison.columns]
    if comparison.measure.name:
        return chosen or list(comparison.metrics)
    # Stability can be bought by not learning, so the minima never stand alone.
    usual = ["acc", "min_acc", "wc_acc", "aaa", "plasticity"]
    # Where classes return, most tasks bring nothing new, and the papers count by class.
    if notes.classes_return(series.runs[0] for series in comparison.series):
        usual += ["class_acc", "class_min_acc"]
    return chosen or usual


def _on_metrics(comparison: Comparison) -> list[str]:
    tested = [key for key in _metrics(comparison) if key in metrics.ON_THE_TEST_SET]
    return notes.on_metrics(comparison, [TITLES.get(key, key) for key in tested])


def _memory_matters(run: StoredRun) -> bool:
    usual = run.value("memory.dtype") == "float32" and run.value("model.latent_layer") is None
    return not usual and not is_monitored(run.results.config)
