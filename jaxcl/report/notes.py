"""The notes below the tables: how they were measured, what was selected, and what is left out."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from jaxcl.evaluation import schedule
from jaxcl.report.comparability import seeds_disagree, sizes_differ
from jaxcl.report.comparison import Comparison, Series, StoredRun
from jaxcl.results import dips, settings
from jaxcl.results.results import Choice, Results
from jaxcl.storage.description import is_monitored, overrides_in, stand_in
from jaxcl.storage.trace import Record
from jaxcl.utils.text import in_words


def classes_return(runs: Iterable[StoredRun]) -> bool:
    return any(record.task_classes.sum(0).max() > 1 for _, record in runs)


def see_within_tasks(runs: Iterable[StoredRun]) -> bool:
    return all(dips.sees_within_tasks(r.evaluations, r.task_end) for _, r in runs)


def on_seeds(chosen: Sequence[Series]) -> list[str]:
    return [f"Seeds: {_span((len(series.done) for series in chosen), ' to ')}."] if chosen else []


def on_metrics(comparison: Comparison, tested: Sequence[str]) -> list[str]:
    """Say how the metrics were measured. `tested` has the titles of those on the test set."""
    done = comparison.done
    if not done:
        return []
    measure = comparison.measure
    if measure.name:
        return [
            f"The {measure.title()}, mean ± standard deviation over seeds, where "
            f"{'lower' if measure.lower_is_better else 'higher'} is better.",
            "final_score is the mean over all domains. A dip is the mean harm to those that the",
            "last task did not train on.",
            *on_caveats(comparison),
        ]
    sizes = np.concatenate([record.task_classes @ record.probe_size for _, record in done])
    monitored = any(is_monitored(results.config) for results, _ in done)
    probe = "a probe" if monitored or _probes_test_set(done) else "a held-out probe"
    verb = "is" if len(tested) == 1 else "are"
    on_test = f" {' and '.join(tested)} {verb} on the test set;" if tested else ""
    rest = "the others" if tested else "They"
    return [
        f"In %, mean ± standard deviation over seeds.{on_test}",
        f"{rest} are on {probe} of {_span(sizes, ' to ')} rows a task.",
        *on_caveats(comparison),
    ]


def on_caveats(comparison: Comparison) -> Iterator[str]:
    """Say what keeps the metrics from comparing as they seem to."""
    done = comparison.done
    if comparison.measure.name:
        yield "jaxcl.Monitor cannot know whether the runs had the same data, probes or settings."
        yield from on_schedule(comparison, "dips may be deeper")
        return
    if _probes_test_set(done):
        yield "With evaluation.probe=test, that probe is a part of the test set."
    for method, run in sorted({run.record.method: run for run in done}.items()):
        if run.value(f"recipes.{method}.all_data.at_once") is True:
            yield f"{method} trained on all tasks at once, so only its final accuracy compares."
    yield from _by_directory(comparison, _on_overrides)
    accepted = (edit for results in comparison.loaded for edit in results.config["accepted_edits"])
    edited = sorted({path for edit in accepted for path in edit["code"]})
    if edited:
        yield f"With --accept-edits, runs went on after edits to {', '.join(edited)}."
    yield from _on_monitored(comparison.loaded)
    yield from on_schedule(comparison, "the minima and WC-ACC are upper bounds")
    if not see_within_tasks(done):
        yield "Plasticity and AAA are undefined without evaluations within tasks."


def on_schedule(comparison: Comparison, consequence: str) -> list[str]:
    whens = dict.fromkeys(_when_evaluated(run) for s in comparison.series for run in s.runs)
    return [f"The probe was evaluated {when}, so {consequence}." for when in whens if when]


def on_selection(comparison: Comparison) -> list[str]:
    if not comparison.has_choices:
        return []
    title = "Selected on the probe, and rerun on fresh seeds:"
    lines = _listed(title, _by_directory(comparison, _on_choices))
    lines += _by_directory(comparison, grid_warnings)
    return lines + _by_directory(comparison, _on_unselected)


def on_runs(comparison: Comparison, tuning: bool = False) -> list[str]:
    """Name the runs that ended at chance or are in no mean, and say what was warned of.

    The runs of a selection's tuning are named only below a table that has them: with `tuning`.
    """
    stages = ("selected", "sweep") if tuning else ("selected",)

    def named(each: Results) -> list[Record]:
        selected = each._choices
        return [r for r in each._records if r.method not in selected or each._stage(r) in stages]

    notes = _by_directory(comparison, lambda results: _on_left_out(results, named(results)))
    twins = sum(len(s.copies) - len(s.runs) for s in comparison.series if s.is_served)
    if twins:
        notes.append(f"Runs that were made twice count once: {twins:,} of them.")
    title = "Ended at chance, as when a network's units die, and still counted in the means:"
    notes += _listed(title, _by_directory(comparison, lambda each: _on_chance(each, named(each))))
    return notes + _listed("On the data and its stream:", _by_directory(comparison, _on_data))


def grid_warnings(results: Results) -> list[str]:
    """Warn of each selection whose grid was too narrow."""
    warnings = []
    for method, choice in results._choices.items():
        records = [record for record in results._records if record.method == method]
        faults = *_at_edge(results, records, choice), *_beaten(results, records, choice)
        warnings += [f"Warning: {method}'s {fault}" for fault in faults]
    return warnings


def _at_edge(results: Results, records: Sequence[Record], choice: Choice) -> Iterator[str]:
    """Name each chosen number beyond which a better one may lie. No field goes below 0."""
    tried = [settings.plain(results._setting(record)) for record in records]
    for path, value in choice.setting.items():
        grid = {each[path] for each in tried if settings.is_number(each.get(path))}
        ends = {min(grid): "lowest", max(grid): "highest"} if len(grid) > 1 else {}
        if settings.is_number(value) and value and value in ends:
            edge = f"the {ends[value]} value tried"
            yield f"{path}={value} is at the edge of its grid, {edge}. Widen the grid."


def _beaten(results: Results, records: Sequence[Record], choice: Choice) -> Iterator[str]:
    """Name a setting that another command ran, if it beats the choice on all the same seeds."""
    runs: dict[str, dict[int, Record]] = collections.defaultdict(dict)  # By setting and seed.
    chosen: dict[int, Record] = {}
    for record in records:
        if record.status == "done" and results._stage(record) == "sweep":
            runs[_setting_in_words(results, record)][record.seed] = record
            if record.setting == choice.reruns[0].setting:
                chosen[record.seed] = record
    if not chosen:
        return
    ranks = {
        setting: results._rank([by_seed[seed] for seed in chosen], choice.metric)
        for setting, by_seed in runs.items()
        if by_seed.keys() >= chosen.keys()
    }
    to_beat = results._rank(list(chosen.values()), choice.metric)
    better = [setting for setting, rank in ranks.items() if rank > to_beat]
    if better:
        yield (
            f"{max(better, key=ranks.__getitem__)} has a better {choice.metric} than its choice. "
            "Select again, with all the values and seeds in one command."
        )


def _on_choices(results: Results) -> Iterator[str]:
    for method, (metric, score, setting, _) in results._choices.items():
        yield f"{method}: {in_words(setting) or 'its only setting'} ({metric} {100 * score:.1f})"


def _on_unselected(results: Results) -> list[str]:
    methods = _methods(r for r in results._records if r.method not in results._choices)
    return [f"Not selected, and so not on fresh seeds: {methods}."] if methods else []


def _on_monitored(loaded: Sequence[Results]) -> Iterator[str]:
    records = [record for each in loaded if is_monitored(each.config) for record in each._records]
    if not records:
        return
    yield f"Recorded by jaxcl.Monitor: {_methods(records)}."
    yield "It sees only labels and predictions, so jaxcl cannot know whether the runs had the same"
    yield "data, probe, network or settings, whether the probe was held out, or whether equal seeds"
    yield "make a pair."
    if seeds_disagree(loaded):
        yield "Runs of one seed differ in their tasks' classes or domains."
    if any(sizes_differ(each) for each in loaded if is_monitored(each.config)):
        yield "The runs' tasks differ in their numbers of classes or domains."
    untested = _methods(r for r in records if r.status == "done" and r.test_correct[-1, 0, 0] < 0)
    if untested:
        yield f"No ACC without test predictions at the end: {untested}."


def _on_overrides(results: Results) -> Iterator[str]:
    """Give what each method set for itself in all its runs. What was swept is in its rows."""
    config = results.config
    methods: dict[str, list[str]] = {}  # By what they set.
    for name, recipe in config["recipes"].items():
        head = stand_in(recipe, config.get("model", {}))
        if head:
            yield f"On these frozen features, {name} is {head}."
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
    yield from (f"For {', '.join(names)} alone: {kept}." for kept, names in methods.items())


def _on_data(results: Results) -> Iterator[str]:
    """Repeat what was said of the data, and of the streams that the directory's methods met."""
    stored = results._provenance
    for data in stored.get("data", {}), *stored.get("other_data", ()):
        yield from data.get("notes", ())
    for command, method in itertools.product(stored.get("commands", ()), results.config["methods"]):
        yield from command.get("notes", {}).get(method, ())


def _on_chance(results: Results, records: Sequence[Record]) -> list[str]:
    failed = [r for r in records if any(results._at_chance(r, model) for model in r.models)]
    groups = itertools.groupby(failed, lambda record: record.id[:2])
    return [_which(results, list(alike)) for _, alike in groups]


def _on_left_out(results: Results, records: Sequence[Record]) -> Iterator[str]:
    left_out = [record for record in records if record.status != "done"]
    for (*_, status), group in itertools.groupby(left_out, lambda r: (*r.id[:2], r.status)):
        alike = list(group)
        reached = _span(len(record.loss) for record in alike)
        if not is_monitored(results.config):  # A monitor is not told how long a run will be.
            reached += f" of {_span(record.task_end[-1] for record in alike)}"
        yield f"{status.capitalize()} at step {reached}: {_which(results, alike)}."
    waiting = collections.Counter(run.method for run in results._not_started())
    counts = [f"{n:,} {'runs' if n > 1 else 'run'} of {method}" for method, n in waiting.items()]
    if counts:
        yield f"Nothing saved yet: {', '.join(counts)}."
    earlier = sum(results._stage(record) == "superseded" for record in results._records)
    if earlier:
        yield f"Not shown: {earlier:,} of an earlier selection's reruns."


def _probes_test_set(runs: Sequence[StoredRun]) -> bool:
    return any(run.value("evaluation.probe") == "test" for run in runs)


def _when_evaluated(run: StoredRun) -> str | None:
    results, record = run
    if not is_monitored(results.config):
        fields = "every", "dense_steps", "last_pass_only"
        return schedule.in_words(*(run.value(f"evaluation.{field}") for field in fields))
    whose = "" if record.metric else f" of {record.method}"  # Scores are seldom taken at each step.
    return f"at only some steps{whose}" if len(record.step) < len(record.loss) else None


def _by_directory(
    comparison: Comparison, notes_on: Callable[[Results], Iterable[str]]
) -> list[str]:
    """Gather the directories' notes. One that does not hold for all of them names its own."""
    found = {results.workdir: list(notes_on(results)) for results in comparison.loaded}
    shared = set.intersection(*map(set, found.values()))
    notes = [n if n in shared else f"{path}: {n}" for path, own in found.items() for n in own]
    return list(dict.fromkeys(notes))


def _listed(title: str, lines: Sequence[str]) -> list[str]:
    return [title, *(f"  {line}" for line in lines)] if lines else []


def _methods(records: Iterable[Record]) -> str:
    return ", ".join(dict.fromkeys(record.method for record in records))


def _setting_in_words(results: Results, record: Record) -> str:
    return in_words(settings.plain(results._setting(record)))


def _which(results: Results, records: Sequence[Record]) -> str:
    """Name some runs of one method and setting."""
    noun = "seeds" if len(records) > 1 else "seed"
    seeds = ", ".join(str(record.seed) for record in records)
    words = records[0].method, _setting_in_words(results, records[0]), f"{noun} {seeds}"
    return ", ".join(filter(None, words))


def _span(numbers: Iterable[int], to: str = "-") -> str:
    ordered = sorted(numbers)
    return f"{ordered[0]}{to}{ordered[-1]}" if ordered[-1] > ordered[0] else f"{ordered[0]}"
