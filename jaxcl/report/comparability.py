"""Find the fields in which work directories differ, and refuse those that cannot be compared.

Runs that `jaxcl.Monitor` recorded have no config, so they are compared by their tasks.
"""

import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxcl.config.schema import is_exact
from jaxcl.errors import InputError
from jaxcl.results import dips
from jaxcl.results.results import Results
from jaxcl.storage import description, edits
from jaxcl.storage.description import differences, identity, is_monitored
from jaxcl.storage.trace import Record

DIRECTORY = "directory"  # A field, where nothing else tells two directories' methods apart.
OLD_DOMAINS = "old_domains"  # A field, where runs with scores have their dips over different ones.

# The fields that decide which examples are scored. The others are about training.
SCORED = (
    *("data.classes", "data.train_per_class", "evaluation.probe", "evaluation.task_incremental"),
    *("stream.scenario", "stream.tasks", "stream.first_task_classes", "stream.classes_per_task"),
    *("stream.task_classes", "stream.visits", "stream.rotation", "stream.run"),
    *("stream.class_order", "stream.domain_order", "stream.disjoint", OLD_DOMAINS),
)


class _RunTasks(NamedTuple):
    classes: tuple[frozenset[str], ...]  # Of each task.
    domains: tuple[frozenset[str], ...]  # Likewise. Empty, unless both sides have such names.
    complete: bool  # A monitored run that has not finished may have more to come.


def varying_fields(loaded: Sequence[Results]) -> list[str]:
    """List the fields that are swept or differ. Raises `InputError` if accuracies don't compare."""
    fields = [path for results in loaded for path in results._swept]
    _check_same_scores(loaded)
    for a, b in itertools.combinations(loaded, 2):
        if is_monitored(a.config) or is_monitored(b.config):
            _check_same_tasks(a, b)
            if set(a.config["methods"]) & set(b.config["methods"]):
                fields.append(DIRECTORY)  # Nothing shows that a name means one method in both.
        else:
            fields += _differing_fields(a, b)
    monitored = [r for each in loaded if is_monitored(each.config) for r in each._records]
    if len({len(record.task_end) for record in monitored if record.status == "done"}) > 1:
        fields.append("stream.tasks")  # Such runs have no one mean.
    scored = [r for each in loaded for r in each._records if r.metric and r.status == "done"]
    if len(set(map(dips.old_domains, scored))) > 1:
        fields.append(OLD_DOMAINS)
    return list(dict.fromkeys(fields))


def check_same_numbering(loaded: Sequence[Results]) -> None:
    """Refuse directories in which one column of the traces stands for different classes."""
    for a, b in itertools.combinations(loaded, 2):
        has_monitored = is_monitored(a.config) or is_monitored(b.config)
        if has_monitored and _class_names(a, b) != _class_names(b, a):
            raise InputError(
                f"{a.workdir} and {b.workdir} do not have the same classes in the same order. "
                "Follow a task in place of classes, or report on each alone."
            )


def seeds_disagree(loaded: Sequence[Results]) -> bool:
    """Tell whether a monitored run has other tasks than some run of the same seed."""
    for a, b in itertools.combinations_with_replacement(loaded, 2):
        if is_monitored(a.config) or is_monitored(b.config):
            ours = {record.seed: tasks for tasks, record in _tasks_in(a, b)}
            for tasks, record in _tasks_in(b, a):
                if _difference(ours.get(record.seed, tasks), tasks):
                    return True
    return False


def sizes_differ(results: Results) -> bool:
    """Tell whether monitored runs with as many tasks have other numbers of classes in them."""
    tasks = {own for own, _ in _tasks_in(results, results)}
    pairs = itertools.combinations(tasks, 2)
    return any(len(a.classes) == len(b.classes) and _difference(a, b, True) for a, b in pairs)


def _check_same_scores(loaded: Sequence[Results]) -> None:
    measures = {results._measure: results.workdir for results in loaded}
    runs = ((results, r) for results in loaded for r in results._records if len(r.baseline))
    domains = {tuple(sorted(r.domain_names)): f"{r.method} in {own.workdir}" for own, r in runs}
    if len(measures) > 1:
        (a, first), (b, second), *_ = measures.items()
        raise InputError(
            f"The runs of {first} and {second} cannot be compared: they have {a.title()} and "
            f"{b.title()}, or another direction. Report on each alone."
        )
    if len(domains) > 1:
        (ours, one), (theirs, other), *_ = domains.items()
        raise InputError(
            f"{one} and {other} cannot be compared: only one has the domain "
            f"{min(set(ours) ^ set(theirs))!r}. Report on each alone."
        )


def _differing_fields(a: Results, b: Results) -> list[str]:
    found = list(differences(identity(a.config), identity(b.config)))
    reasons = [
        f"{path} is {json.dumps(one)} in the first and {json.dumps(other)} in the second"
        for path, one, other in found
        if path in SCORED and not (path in a._swept and path in b._swept)
    ]
    ours, theirs = (description.data_fingerprints(results.config) for results in (a, b))
    if not reasons and ours.isdisjoint(theirs):
        sources = " and ".join(str(results.config["data"]["source"]) for results in (a, b))
        reasons = [f"their data differ ({sources}, by fingerprint)"]
    if reasons:
        raise InputError(
            f"The runs of {a.workdir} and {b.workdir} cannot be compared: {'; '.join(reasons)}. "
            "Report on each alone, or put them in one table with --side-by-side."
        )
    edited = False
    for name in a.config["recipes"]:
        if name in b.config["recipes"]:
            found += differences(_recipe(a, name), _recipe(b, name), f"recipes.{name}")
            edited |= bool(description.order_differences(_recipe(a, name), _recipe(b, name)))
    # Under the same name, a method may have other code, other weights or other parts.
    code = [{*r.config["source_fingerprints"], *r.config["code_fingerprints"]} for r in (a, b)]
    edited |= any(edits.verdict(a.config, b.config, path) == "edited" for path in code[0] & code[1])
    fields = [DIRECTORY] if edited else []
    both_exact = _is_exact(a) and _is_exact(b)
    for path, one, other in found:
        if path != "data.source" and not (both_exact and path.startswith("compute.")):
            fields.append(DIRECTORY if dict in (type(one), type(other)) else path)
    weights = a.config["weight_fingerprints"]
    if any(weights.get(name, own) != own for name, own in b.config["weight_fingerprints"].items()):
        fields.append(DIRECTORY)
    return fields


def _is_exact(results: Results) -> bool:
    commands = results._provenance.get("commands", [])
    devices = [kind for command in commands for kind in command.get("devices", ["unknown"])]
    return is_exact(results.config["compute"]["dtype"], devices)


def _recipe(results: Results, name: str) -> dict[str, Any]:
    """Return a stored method, with each of its overrides as a field that is not None."""
    recipe = results.config["recipes"][name]
    overrides = {path: [value] for path, value in description.overrides_in(recipe).items()}
    return recipe | {"overrides": None} | overrides if overrides else recipe


def _check_same_tasks(a: Results, b: Results) -> None:
    lone = set(_domain_names(a, b)) ^ set(_domain_names(b, a))
    if lone:
        raise InputError(
            f"The runs of {a.workdir} and {b.workdir} cannot be compared: only one has the domain "
            f"{min(lone)!r}. Report on each alone."
        )
    ours = dict(_tasks_in(a, b))
    theirs = dict(_tasks_in(b, a))
    # Another loop cannot be expected to shuffle the classes as a seed of jaxcl does.
    shuffled = _is_shuffled(a, ours) or _is_shuffled(b, theirs)
    for one, other in itertools.product(ours, theirs):
        reason = _difference(one, other, sizes_only=shuffled)
        if reason:
            runs = "; ".join(f"{r.method}, seed {r.seed}" for r in (ours[one], theirs[other]))
            raise InputError(
                f"The runs of {a.workdir} and {b.workdir} cannot be compared: {reason} ({runs}). "
                "Report on each alone."
            )


def _class_names(results: Results, other: Results) -> list[str]:
    """Name the classes in the order of the traces' columns, as `other` would if it is monitored."""
    if is_monitored(results.config):
        return list(map(str, results.config["monitor"]["classes"]))
    count = max((len(r.probe_size) // r.domains for r in results._records), default=0)
    names = results._provenance.get("data", {}).get("class_names", [])
    labels = other.config["monitor"]["classes"]
    # A loop may say 3 where jaxcl's data says "cat".
    numbered = isinstance(labels[0], int) and not set(map(str, labels)) <= set(names)
    return list(map(str, range(count))) if numbered or len(names) < count else names


def _domain_names(results: Results, other: Results) -> list[str]:
    """Name the domains if both are monitored. Those of jaxcl's own runs may be mere angles."""
    if not (is_monitored(results.config) and is_monitored(other.config)):
        return []
    return list(map(str, results.config["monitor"]["domains"]))


def _tasks_in(results: Results, other: Results) -> list[tuple[_RunTasks, Record]]:
    if results._measure.name:  # It has no classes.
        return []
    class_names = _class_names(results, other)
    domain_names = _domain_names(results, other)
    found = []
    for record in results._records:
        cells = record.task_classes.reshape(len(record.task_end), record.domains, -1)
        classes = tuple(frozenset(itertools.compress(class_names, task)) for task in cells.max(1))
        domains = tuple(frozenset(itertools.compress(domain_names, task)) for task in cells.max(2))
        complete = record.status == "done" or not is_monitored(results.config)
        found.append((_RunTasks(classes, domains, complete), record))
    return found


def _is_shuffled(results: Results, tasks: dict[_RunTasks, Record]) -> bool:
    by_config = results.config.get("stream", {}).get("class_order") == "shuffled"
    return by_config or any(_difference(*pair) for pair in itertools.combinations(tasks, 2))


def _difference(one: _RunTasks, other: _RunTasks, sizes_only: bool = False) -> str | None:
    """Say how two runs' tasks differ, if they do: in classes or domains, or only in how many."""
    counts = len(one.classes), len(other.classes)
    shorter = one if counts[0] < counts[1] else other
    if counts[0] != counts[1] and shorter.complete:
        return f"the number of tasks is {counts[0]} in the first and {counts[1]} in the second"
    for kind in "classes", "domains":
        pairs = zip(getattr(one, kind), getattr(other, kind), strict=False)
        for task, (ours, theirs) in enumerate(pairs):
            if len(ours) != len(theirs) or (ours != theirs and not sizes_only):
                first, second = (", ".join(sorted(names)) for names in (ours, theirs))
                return f"task {task} has the {kind} {first} in the first and {second} in the second"
    return None
