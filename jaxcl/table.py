"""The closing table: the mean ± deviation over seeds of each method and setting."""

import collections
import itertools
from collections.abc import Iterable, Sequence

import numpy as np
from rich.filesize import decimal

from jaxcl.columns import aligned
from jaxcl.config.axes import in_words
from jaxcl.results import Results
from jaxcl.trace import Record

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


def summary(results: Results) -> str:
    done = [record for record in results._records if record.status == "done"]
    if not done:
        return "\n".join(["No run has reached its end.", *_left_out(results)])
    swept, reruns = ([r for r in done if results._stage(r) == s] for s in ("sweep", "selected"))
    blocks = [_table(results, swept), _choices(results), _table(results, reruns)]
    blocks.append([*_notes(results, done), *_left_out(results)])
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _table(results: Results, records: Sequence[Record]) -> list[str]:
    groups = collections.defaultdict(list)
    columns = _COLUMNS | (_BY_CLASS if any(map(_classes_return, records)) else {})
    sized = any(_memory_matters(results, record) for record in records)
    for record in records:
        setting = results._setting(record)
        values = tuple(str(setting.get(path, "-")) for path in results._swept)
        for model in record.models:
            name = record.method + " (ema)" * (model == "ema")
            groups[name, *values].append((results._metrics(record, model), record.memory_bytes))
    lines = [
        [*names, str(len(rows)), *(_cell([row[key] for row, _ in rows]) for key in columns)]
        + [decimal(rows[0][1]) if rows[0][1] > 0 else "-"] * sized
        for names, rows in groups.items()
    ]
    header = ["method", *_short(results._swept), "seeds", *columns.values(), *["memory"] * sized]
    return aligned([header, *lines]) if lines else []


def _classes_return(record: Record) -> bool:
    return bool(record.task_classes.sum(0).max() > 1)


def _memory_matters(results: Results, record: Record) -> bool:
    packed = results._value(record, "memory.dtype") != "float32"
    return packed or results._value(record, "model.latent_layer") is not None


def _short(paths: Sequence[str]) -> list[str]:
    return [path.removeprefix("recipes.") for path in paths]


def _cell(values: list[float]) -> str:
    if np.isnan(values).any():
        return "-"
    deviation = f" ± {100 * np.std(values, ddof=1):.1f}" if len(values) > 1 else ""
    return f"{100 * np.mean(values):.1f}{deviation}"


def _choices(results: Results) -> list[str]:
    lines = [
        f"  {method}: {in_words(choice['setting']) or 'its only setting'} "
        f"({choice['metric']} {100 * choice['score']:.1f})"
        for method, choice in results.config["selected"].items()
    ]
    return ["Selected on the probe, and rerun on fresh seeds:", *lines] if lines else []


def _notes(results: Results, done: Sequence[Record]) -> list[str]:
    sizes = np.concatenate([record.task_classes @ record.probe_size for record in done])
    size = f"{sizes.min()}" + f" to {sizes.max()}" * bool(sizes.max() > sizes.min())
    tested = "ACC and class ACC are" if any(map(_classes_return, done)) else "ACC is"
    sources = {results._value(record, "evaluation.probe") for record in done}
    probe = "a held-out probe" if "test" not in sources else "a probe"
    notes = [
        f"In %, mean ± standard deviation over seeds. {tested} on the test set;",
        f"the others are on {probe} of {size} rows a task.",
    ]
    if "test" in sources:
        notes.append("With evaluation.probe=test, that probe is a part of the test set.")
    for method in sorted({r.method for r in done if results._value(r, _at_once(r)) is True}):
        notes.append(f"{method} trained on all tasks at once, so only its final accuracy compares.")
    for every in sorted({results._value(record, "evaluation.every") for record in done} - {1}):
        when = f"every {every} steps" if every else "at task ends only"
        notes.append(f"The probe was evaluated {when}, so the minima and WC-ACC are upper bounds.")
    return notes


def _at_once(record: Record) -> str:
    return f"recipes.{record.method}.all_data.at_once"


def _left_out(results: Results) -> list[str]:
    """The runs that are in no mean."""
    records = [record for record in results._records if record.status != "done"]
    notes = []
    for _, group in itertools.groupby(records, lambda r: (r.method, r.setting, r.status)):
        alike = list(group)
        first, seeds = alike[0], ", ".join(str(record.seed) for record in alike)
        setting = in_words(results._setting(first))
        which = filter(None, [first.method, setting, f"seed{'s' * (len(alike) > 1)} {seeds}"])
        step, steps = _span(len(r.loss) for r in alike), _span(r.task_end[-1] for r in alike)
        notes.append(f"{first.status.capitalize()} at step {step} of {steps}: {', '.join(which)}.")
    waiting = collections.Counter(run.method for run in results._not_started())
    if counts := [f"{n:,} run{'s' * (n > 1)} of {method}" for method, n in waiting.items()]:
        notes.append(f"Nothing saved yet: {', '.join(counts)}.")
    if earlier := sum(results._stage(record) == "superseded" for record in results._records):
        notes.append(f"Not shown: {earlier:,} of an earlier selection's reruns.")
    return notes


def _span(numbers: Iterable[int]) -> str:
    ordered = sorted(numbers)
    return f"{ordered[0]}" + f"-{ordered[-1]}" * bool(ordered[-1] > ordered[0])
