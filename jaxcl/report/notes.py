"""The notes below the tables: how they were measured, and which runs are left out."""

import collections
import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from jaxcl.evaluation import schedule
from jaxcl.report import monitored
from jaxcl.report.comparison import Comparison, Run, Series
from jaxcl.results import edges, metrics, settings
from jaxcl.results.results import Results
from jaxcl.storage.description import is_monitored, overrides_in, stand_in
from jaxcl.storage.trace import Record
from jaxcl.utils.text import in_words


def classes_return(record: Record) -> bool:
    return bool(record.task_classes.sum(0).max() > 1)


def finished_runs(comparison: Comparison) -> list[Run]:
    return [run for series in comparison.series for run in series.done]


def on_summary(comparison: Comparison, tuning: bool = False) -> list[str]:
    return [*on_metrics(comparison), *on_selection(comparison), *on_runs(comparison, tuning)]


def on_seeds(chosen: Sequence[Series]) -> list[str]:
    """For a table that has no column of them."""
    return [f"Seeds: {_span((len(series.done) for series in chosen), ' to ')}."] if chosen else []


def on_metrics(comparison: Comparison) -> list[str]:
    if not (done := finished_runs(comparison)):
        return []
    sizes = np.concatenate([record.task_classes @ record.probe_size for _, record in done])
    size = _span(sizes, " to ")
    tested = "ACC and class ACC are" if any(classes_return(r) for _, r in done) else "ACC is"
    sources = {run.value("evaluation.probe") for run in done}
    held_out = "test" not in sources and not any(run.is_monitored for run in done)
    probe = "a held-out probe" if held_out else "a probe"
    notes = [
        f"In %, mean ± standard deviation over seeds. {tested} on the test set;",
        f"the others are on {probe} of {size} rows a task.",
    ]
    return notes + on_caveats(comparison)


def on_caveats(comparison: Comparison) -> list[str]:
    done, notes = finished_runs(comparison), []
    if any(run.value("evaluation.probe") == "test" for run in done):
        notes.append("With evaluation.probe=test, that probe is a part of the test set.")
    for method in sorted({run.record.method for run in done if _at_once(run)}):
        notes.append(f"{method} trained on all tasks at once, so only its final accuracy compares.")
    notes += _by_directory(comparison, _on_overrides)
    accepted = (edit for results in comparison.loaded for edit in results.config["accepted_edits"])
    if edited := sorted({path for edit in accepted for path in edit["code"]}):
        notes.append(f"With --accept-edits, runs went on after edits to {', '.join(edited)}.")
    notes += monitored.caveats(comparison.loaded)
    notes += on_schedule(comparison, "the minima and WC-ACC are upper bounds")
    if not all(metrics.sees_within_tasks(r.evaluations, r.task_end) for _, r in done):
        notes.append("Plasticity and AAA are undefined without evaluations within tasks.")
    return notes


def on_schedule(comparison: Comparison, consequence: str) -> list[str]:
    runs = [run for series in comparison.series for run in series.runs]
    whens = dict.fromkeys(map(_when_evaluated, runs))
    return [f"The probe was evaluated {when}, so {consequence}." for when in whens if when]


def on_selection(comparison: Comparison) -> list[str]:
    if not comparison.has_choices:
        return []
    title = "Selected on the probe, and rerun on fresh seeds:"
    lines = _listed(title, _by_directory(comparison, _on_choices))
    lines += _by_directory(comparison, edges.warnings)
    return lines + _by_directory(comparison, _on_unselected)


def on_runs(comparison: Comparison, tuning: bool = False) -> list[str]:
    """Name the runs that ended at chance or are in no mean, and say what was warned of.

    The runs of a selection's tuning are named only below a table that has them.
    """
    stages = ("selected", "sweep") if tuning else ("selected",)

    def named(results: Results) -> list[Record]:
        chosen = results._choices
        return [
            r for r in results._records if r.method not in chosen or results._stage(r) in stages
        ]

    notes = _by_directory(comparison, lambda results: _on_left_out(results, named(results)))
    at_chance = _by_directory(comparison, lambda results: _on_chance(results, named(results)))
    if comparison.twins:
        notes.append(f"Runs that were made twice count once: {comparison.twins:,} of them.")
    title = "Ended at chance, as when a network's units die, and still counted in the means:"
    remarks = _by_directory(comparison, comparison.remarks.__getitem__)
    return notes + _listed(title, at_chance) + _listed("On the data and its stream:", remarks)


def _listed(title: str, lines: Sequence[str]) -> list[str]:
    return [title, *(f"  {line}" for line in lines)] if lines else []


def _by_directory(comparison: Comparison, notes_on: Callable[[Results], list[str]]) -> list[str]:
    """Gather the directories' notes. One that does not hold for all of them names its own."""
    found = {results: notes_on(results) for results in comparison.loaded}
    shared = set.intersection(*map(set, found.values()))
    notes = (
        note if note in shared else f"{results.workdir}: {note}"
        for results, own in found.items()
        for note in own
    )
    return list(dict.fromkeys(notes))


def _on_choices(results: Results) -> list[str]:
    return [
        f"{method}: {in_words(choice.setting) or 'its only setting'} "
        f"({choice.metric} {100 * choice.score:.1f})"
        for method, choice in results._choices.items()
    ]


def _on_unselected(results: Results) -> list[str]:
    methods = dict.fromkeys(r.method for r in results._records if r.method not in results._choices)
    return [f"Not selected, and so not on fresh seeds: {', '.join(methods)}."] if methods else []


def _when_evaluated(run: Run) -> str | None:
    if not run.is_monitored:
        fields = "every", "dense_steps", "last_pass_only"
        return schedule.in_words(*(run.value(f"evaluation.{field}") for field in fields))
    record = run.record
    return f"at only some steps of {record.method}" if len(record.step) < len(record.loss) else None


def _on_overrides(results: Results) -> list[str]:
    """Give what each method set for itself in all its runs. What was swept is in its rows."""
    config = results.config
    methods: dict[str, list[str]] = {}  # By what they set.
    stand_ins = []
    for name, recipe in config["recipes"].items():
        if head := stand_in(recipe, config.get("model", {})):
            stand_ins.append(f"On these frozen features, {name} is {head}.")
            continue
        runs = {record.setting: record for record in results._records if record.method == name}
        kept = {
            path: value
            for path, value in overrides_in(recipe).items()
            if value != settings.at(config, path)
            and all(results._value(record, path) == value for record in runs.values())
        }
        if kept:
            methods.setdefault(in_words(kept), []).append(name)
    alone = [f"For {', '.join(names)} alone: {kept}." for kept, names in methods.items()]
    return [*stand_ins, *alone]


def _at_once(run: Run) -> bool:
    return run.value(f"recipes.{run.record.method}.all_data.at_once") is True


def _on_chance(results: Results, records: Sequence[Record]) -> list[str]:
    failed = [r for r in records if any(results._at_chance(r, model) for model in r.models)]
    groups = itertools.groupby(failed, lambda record: record.id[:2])
    return [_which(results, list(alike)) for _, alike in groups]


def _which(results: Results, records: Sequence[Record]) -> str:
    """Name some runs of one method and setting."""
    setting = in_words(settings.plain(results._setting(records[0])))
    noun = "seeds" if len(records) > 1 else "seed"
    seeds = ", ".join(str(record.seed) for record in records)
    return ", ".join(filter(None, [records[0].method, setting, f"{noun} {seeds}"]))


def _on_left_out(results: Results, records: Sequence[Record]) -> list[str]:
    records = [record for record in records if record.status != "done"]
    notes = []
    for (*_, status), group in itertools.groupby(records, lambda r: (*r.id[:2], r.status)):
        alike = list(group)
        step, steps = _span(len(r.loss) for r in alike), _span(r.task_end[-1] for r in alike)
        # A monitor is not told how long a run will be.
        reached = step if is_monitored(results.config) else f"{step} of {steps}"
        notes.append(f"{status.capitalize()} at step {reached}: {_which(results, alike)}.")
    waiting = collections.Counter(run.method for run in results._not_started())
    counts = [f"{n:,} {'runs' if n > 1 else 'run'} of {method}" for method, n in waiting.items()]
    if counts:
        notes.append(f"Nothing saved yet: {', '.join(counts)}.")
    if earlier := sum(results._stage(record) == "superseded" for record in results._records):
        notes.append(f"Not shown: {earlier:,} of an earlier selection's reruns.")
    return notes


def _span(numbers: Iterable[int], to: str = "-") -> str:
    ordered = sorted(numbers)
    return f"{ordered[0]}{to}{ordered[-1]}" if ordered[-1] > ordered[0] else f"{ordered[0]}"
