"""The options of a report, and the checks of what a user gave for them."""

import collections
import math
import operator
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from jaxcl.errors import InputError, unknown
from jaxcl.results.results import Results
from jaxcl.results.settings import is_number
from jaxcl.storage import files


class Options(NamedTuple):
    """The arguments of `Report`, which describes them."""

    baseline: str | None = None
    task: int | None = None
    classes: Sequence[str] | None = None
    span: tuple[int, int] | None = None
    metrics: Sequence[str] | None = None
    methods: Sequence[str] | None = None
    names: Mapping[str, str] = {}
    columns: Sequence[str] | None = None
    bold: bool = False
    overlay: bool = False
    caption: bool = True
    settings: bool = True
    tolerance: float | None = None


def as_names(items: Any) -> list[str] | None:
    """Read a list, one item or a text with commas, and drop any repeats."""
    return None if items is None else list(dict.fromkeys(map(str, _as_list(items))))


def as_task(task: Any) -> int | None:
    try:
        return None if task is None else operator.index(task)
    except TypeError:
        raise InputError(f"A task is a whole number, from 0, not {task!r}.") from None


def as_span(span: Any) -> tuple[int, int] | None:
    if span is None:
        return None
    ends = [as_task(end) or 0 for end in _as_list(span)]
    if len(ends) != 2 or ends[0] > ends[1]:
        raise InputError(f"A span is a first and a last task, in that order, not {span!r}.")
    return ends[0], ends[1]


def check(options: Options, loaded: Sequence[Results], directories: Sequence[str] = ()) -> None:
    """Refuse a name that the runs do not have. `directories` may be renamed as methods are."""
    if options.task is not None and options.classes is not None:
        raise InputError("Choose a task or some classes to follow, not both.")
    methods = list(dict.fromkeys(m for results in loaded for m in results.config["methods"]))
    measured = list(dict.fromkeys(name for own in loaded for name in (*own._names, *own._extras)))
    _check_known("metric", options.metrics, measured)
    tolerance = options.tolerance
    if tolerance is not None and not (is_number(tolerance) and 0 <= tolerance < math.inf):
        raise InputError(f"tolerance must be a number from 0, not {tolerance!r}.")
    _check_known("method", options.methods, methods)
    _check_known("column", options.columns, [*measured, "seeds", "memory_bytes"])
    for key, name in options.names.items():
        _check_known("method to name", [str(key)], [*methods, *map(str, directories)])
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"The name of {key} must be some text, as in {key}=A, not {name!r}.")
    _check_distinct("methods", [options.names.get(m, m) for m in options.methods or methods])


def _check_known(kind: str, chosen: Sequence[str] | None, known: Sequence[str]) -> None:
    if chosen is not None and not chosen:
        raise InputError(f"Name at least one {kind}: {', '.join(known)}.")
    for name in chosen or ():
        if name not in known:
            raise unknown(kind, name, known)


def by_title(options: Options, loaded: Sequence[Results]) -> dict[str, Results]:
    """Check the options of a table side by side, and give each directory its title.

    That is the user's name for it, or else the first of its data set, its name and its path that
    tells all the directories apart.
    """
    if (options.baseline, options.task, options.classes, options.span) != (None,) * 4:
        raise InputError("A table side by side has no baseline, task, classes or span.")
    methods = {method for results in loaded for method in results.config["methods"]}
    as_typed = {str(files.locate(str(key))): key for key in options.names if key not in methods}
    paths = [str(results.workdir) for results in loaded]
    keys = [as_typed.get(path, path) for path in paths]
    check(options, loaded, keys)
    folders = [results.workdir.name for results in loaded]
    data = [PurePath(r.config.get("data", {}).get("source", r.workdir.name)).name for r in loaded]
    defaults = next(each for each in (data, folders, paths) if len(set(each)) == len(loaded))
    titles = list(map(options.names.get, keys, defaults))
    _check_distinct("directories", titles)
    return dict(zip(titles, loaded, strict=True))


def _check_distinct(kind: str, names: Sequence[str]) -> None:
    for name, count in collections.Counter(names).items():
        if count > 1:
            raise InputError(f"{count} {kind} would be shown as {name!r}. Give each its own name.")


def _as_list(items: Any) -> list[Any]:
    if isinstance(items, str):
        return [item.strip() for item in items.split(",") if item.strip()]
    return list(items) if hasattr(items, "__iter__") else [items]
