"""Plan which cells (classes, or classes in a domain) each task visits, as the config says."""

import collections
from collections.abc import Iterable, Sequence

import numpy as np

from jaxcl.data.labels import normalise_accents
from jaxcl.errors import InputError, unknown
from jaxcl.streams import settings
from jaxcl.streams.cells import Cells
from jaxcl.streams.purposes import Purpose, generator
from jaxcl.utils import limits

Plan = list[np.ndarray]  # A cell that is visited several times arrives in as many parts.


def plan(stream: settings.Stream, cells: Cells, seed: int) -> Plan:
    """The seed matters only to an order that is shuffled."""
    dataset = cells.dataset
    if stream.by_domain:
        by_domain = np.arange(cells.count).reshape(cells.domains, -1)
        order = _order("domain", stream.domain_order, dataset.domain_names, seed)
        return [by_domain[d] for d in order if cells.size[by_domain[d]].any()]
    if stream.task_classes is not None:
        return [_numbers("class", task, dataset.class_names) for task in stream.task_classes]
    order = _order("class", stream.class_order, dataset.class_names, seed)
    if len(order) * stream.visits > max(len(cells.train), 10**6):  # Fewer are refused by class.
        raise InputError(f"stream.visits={stream.visits} makes more visits than there are rows.")
    sizes = _sizes(stream, len(order))
    limits.check_tasks(len(sizes), cells.count)
    random = generator(seed if stream.shuffled else 0, Purpose.VISITS)
    visits = _with_returns(order, stream.visits, sizes[0], random)
    return np.split(visits, np.cumsum(sizes)[:-1])


def _order(kind: str, order: settings.Order, names: Sequence[str], seed: int) -> np.ndarray:
    if order == "shuffled":
        return generator(seed, Purpose.CLASSES).permutation(len(names))
    return np.arange(len(names)) if order == "natural" else _numbers(kind, order, names)


def _numbers(kind: str, given: Iterable[str | int], names: Sequence[str]) -> np.ndarray:
    """Look classes or domains up by name or, unless some name is itself a number, by index."""
    places = {name: place for place, name in enumerate(names)}
    if not any(name.isdecimal() for name in names):
        places |= {str(place): place for place in range(len(names))}
    wanted = [normalise_accents(str(item)) for item in given]
    if strangers := [name for name in wanted if name not in places]:
        raise unknown(kind, strangers[0], names)
    numbers = [places[name] for name in wanted]
    number, count = collections.Counter(numbers).most_common(1)[0]
    if count > 1:
        raise InputError(f"The {kind} {names[number]!r} is more than once in {','.join(wanted)}.")
    return np.array(numbers)


def _sizes(stream: settings.Stream, classes: int) -> list[int]:
    """The visits in each task. If they do not divide, the first tasks get one more."""
    visits, tasks, first = classes * stream.visits, stream.tasks, stream.first_task_classes
    has = f"{classes} classes" + (f" in {stream.visits} visits each" if stream.visits > 1 else "")
    if not isinstance(stream.class_order, str):
        has += " in stream.class_order"
    if (counts := stream.classes_per_task) is not None:
        if first is not None and first > classes:
            raise InputError(f"stream.first_task_classes is {first}, and the data has only {has}.")
        base = [] if first is None else [first]
        if len(counts) == 1:
            starts = range(sum(base), visits, counts[0])
            return [*base, *(min(counts[0], visits - start) for start in starts)]
        if sum(base) + sum(counts) != visits:
            after = f" after a first task of {first}" if base else ""
            raise InputError(
                f"stream.classes_per_task adds up to {sum(counts)}{after}, and the data has {has}."
            )
        return [*base, *counts]
    if first is None:
        if tasks > visits:
            raise InputError(
                f"stream.tasks is {tasks}, but the data has only {has}, "
                "and each task needs one of its own."
            )
        return _even(visits, tasks)
    if first > classes or visits - first < tasks - 1 or (tasks == 1 and first < visits):
        raise InputError(
            f"The data's {has} cannot make a first task of {first} (stream.first_task_classes) "
            f"and {tasks - 1} more (stream.tasks is {tasks})."
        )
    return [first, *_even(visits - first, tasks - 1)]


def _even(total: int, parts: int) -> list[int]:
    return [total // parts + (i < total % parts) for i in range(parts)]


def _with_returns(
    order: np.ndarray, visits: int, first: int, random: np.random.Generator
) -> np.ndarray:
    """Classes first come in their order. They return at random times, after the first task."""
    arrival = np.arange(len(order), dtype=float)
    earliest = np.maximum(arrival, min(first, len(order)) - 1)
    returns = random.uniform(earliest, len(order), (visits - 1, len(order)))
    return np.tile(order, visits)[np.argsort(np.append(arrival, returns), kind="stable")]
