"""What a report can check of runs that `jaxcl.Monitor` recorded, and what it cannot know.

They have no config, so their tasks are compared by the classes that their traces name.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from jaxcl.errors import InputError
from jaxcl.report.provenance import provenance
from jaxcl.results.results import Results
from jaxcl.storage.description import is_monitored
from jaxcl.storage.trace import Record


class _Tasks(NamedTuple):
    """One run's tasks."""

    classes: tuple[frozenset[str], ...]
    complete: bool  # A monitored run that has not finished may have more to come.


def check_same_tasks(a: Results, b: Results) -> None:
    """Refuse two directories, one or both monitored, whose traces show different tasks."""
    ours, theirs = _tasks_in(a, b), _tasks_in(b, a)
    # Another loop cannot be expected to shuffle the classes as a seed of jaxcl does.
    ordered = not (_is_shuffled(a, ours) or _is_shuffled(b, theirs))
    for one, other in itertools.product(ours, theirs):
        if reason := _difference(one, other, ordered):
            first, second = (f"{r.method}, seed {r.seed}" for r in (ours[one], theirs[other]))
            raise InputError(
                f"The runs of {a.workdir} and {b.workdir} cannot be compared: {reason} "
                f"({first}; {second}). Report on each alone."
            )


def check_same_numbering(loaded: Sequence[Results]) -> None:
    """A class is followed by its column of the traces, which must mean the same in all."""
    for a, b in _pairs(loaded):
        if _class_names(a, b) != _class_names(b, a):
            raise InputError(
                f"{a.workdir} and {b.workdir} do not have the same classes in the same order. "
                "Follow a task in place of classes, or report on each alone."
            )


def task_counts_differ(results: Results) -> bool:
    """Whether finished monitored runs differ in their number of tasks, and so have no one mean."""
    counts = {len(record.task_end) for record in results._records if record.status == "done"}
    return is_monitored(results.config) and len(counts) > 1


def caveats(loaded: Sequence[Results]) -> list[str]:
    directories = [results for results in loaded if is_monitored(results.config)]
    records = [record for results in directories for record in results._records]
    if not records:
        return []
    notes = [
        f"Recorded by jaxcl.Monitor: {_methods(records)}.",
        "It sees only labels and predictions, so jaxcl cannot know whether the runs had the same",
        "data, probe, network or settings, whether the probe was held out, or whether equal seeds",
        "make a pair.",
    ]
    pairs = [*_pairs(loaded), *((results, results) for results in directories)]
    if any(_seeds_disagree(a, b) for a, b in pairs):
        notes.append("Runs of one seed differ in their tasks' classes.")
    done = [record for record in records if record.status == "done"]
    if untested := [record for record in done if record.test_correct[-1, 0, 0] < 0]:
        notes.append(f"No ACC without test predictions at the end: {_methods(untested)}.")
    return notes


def _methods(records: Sequence[Record]) -> str:
    return ", ".join(dict.fromkeys(record.method for record in records))


def _pairs(loaded: Sequence[Results]) -> list[tuple[Results, Results]]:
    pairs = itertools.combinations(loaded, 2)
    return [(a, b) for a, b in pairs if is_monitored(a.config) or is_monitored(b.config)]


def _class_names(results: Results, other: Results) -> list[str]:
    """In the order of the traces' columns, and in the terms of `other` if that is monitored."""
    if is_monitored(results.config):
        return list(map(str, results.config["monitor"]["classes"]))
    count = max((len(r.probe_size) // r.domains for r in results._records), default=0)
    names = provenance(results).get("data", {}).get("class_names", [])
    labels = other.config["monitor"]["classes"]
    # A loop may say 3 where jaxcl's data says "cat".
    numbered = isinstance(labels[0], int) and not set(map(str, labels)) <= set(names)
    return list(map(str, range(count))) if numbered or len(names) < count else names


def _tasks_of(record: Record, results: Results, names: Sequence[str]) -> _Tasks:
    by_class = record.task_classes.reshape(len(record.task_end), record.domains, -1).max(1)
    classes = tuple(frozenset(itertools.compress(names, task)) for task in by_class)
    return _Tasks(classes, record.status == "done" or not is_monitored(results.config))


def _tasks_in(results: Results, other: Results) -> dict[_Tasks, Record]:
    """Each different list of tasks, with a run that has it."""
    names = _class_names(results, other)
    return {_tasks_of(record, results, names): record for record in results._records}


def _is_shuffled(results: Results, tasks: dict[_Tasks, Record]) -> bool:
    if results.config.get("stream", {}).get("class_order") == "shuffled":
        return True
    return any(_difference(*pair, ordered=True) for pair in itertools.combinations(tasks, 2))


def _seeds_disagree(a: Results, b: Results) -> bool:
    names = _class_names(a, b)
    ours = {record.seed: _tasks_of(record, a, names) for record in a._records}
    names = _class_names(b, a)
    shared = (record for record in b._records if record.seed in ours)
    return any(_difference(ours[r.seed], _tasks_of(r, b, names), ordered=True) for r in shared)


def _difference(one: _Tasks, other: _Tasks, ordered: bool) -> str | None:
    """Unless `ordered`, tasks need only have as many classes."""
    counts = len(one.classes), len(other.classes)
    shorter = one if counts[0] < counts[1] else other
    if counts[0] != counts[1] and shorter.complete:
        return f"the number of tasks is {counts[0]} in the first and {counts[1]} in the second"
    for task, (ours, theirs) in enumerate(zip(one.classes, other.classes, strict=False)):
        if len(ours) != len(theirs) or (ordered and ours != theirs):
            first, second = (", ".join(sorted(classes)) for classes in (ours, theirs))
            return f"task {task} has the classes {first} in the first and {second} in the second"
    return None
