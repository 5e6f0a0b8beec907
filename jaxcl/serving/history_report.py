"""A learner's calls as a work directory, which a `Monitor` writes as it would for any loop."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxcl.errors import InputError
from jaxcl.monitor.monitor import Monitor
from jaxcl.serving.examples import Labelled
from jaxcl.serving.history import Observed
from jaxcl.serving.predictor import are_numbers
from jaxcl.storage import files


class _Step(NamedTuple):
    """Its arrays are by the probe's classes. An accuracy is None where it is not known."""

    loss: float
    present: np.ndarray
    learning: np.ndarray | None
    served: np.ndarray | None


def write(
    workdir: str | os.PathLike[str], calls: Iterable[Observed], probe: Labelled, seed: int
) -> None:
    """One run for the model that learns and one for the served. New classes start a task."""
    listed = list(calls) if isinstance(calls, Iterable) else [None]
    if not all(isinstance(call, Observed) for call in listed):
        raise InputError("calls must be a list of what observe returns, or a callback is given.")
    if not (steps := list(_steps(listed, probe.names))):
        raise InputError("The history has no update that was evaluated. That needs a probe.")
    if files.entries(place := files.locate(workdir)):
        raise InputError(f"{place} is not empty. Write each history to a folder of its own.")

    names = np.array(probe.names, np.int64 if are_numbers(probe.names) else str)
    no_class = names.min() - 1 if are_numbers(probe.names) else ""
    # Only the counts were kept, so each class's first rows stand for those that were right.
    y, size = np.sort(probe.y), np.bincount(probe.y)
    rank = np.arange(len(y)) - np.searchsorted(y, y)

    def predictions(accuracy: np.ndarray) -> np.ndarray:
        return np.where(rank < np.round(accuracy * size)[y], names[y], no_class)

    for model in "learning", "served":
        started = np.zeros(len(names), bool)
        with Monitor(workdir, names[y], model, seed, classes=np.append(names, no_class)) as monitor:
            for step in steps:
                if (new := step.present & ~started).any():
                    monitor.start_task(names[new])
                    started |= new
                accuracy = getattr(step, model)
                monitor.record(None if accuracy is None else predictions(accuracy), step.loss)


def _steps(calls: Sequence[Observed], names: tuple[str, ...]) -> Iterator[_Step]:
    """The updates of the calls that were evaluated."""
    served = None  # What was served before the first call is not known.
    for call in calls:
        place = {name: unit for unit, name in enumerate(call.class_names)}
        units = np.array([place.get(name, -1) for name in names], np.int64)
        # A class that the probe lacked at the time was not measured, which is not a score of 0.
        measured = np.append(~np.isnan(call.class_accuracy).all(0), False)
        present, after = measured[units], _by_probe_class(call.served_accuracy, units)
        if present.any() and not np.isnan(call.accuracy).all():
            for i, loss in enumerate(call.loss):
                shown = after if i + 1 == len(call.loss) else served
                if np.isnan(call.accuracy[i]):
                    yield _Step(loss, present, None, None)
                else:
                    yield _Step(
                        loss, present, _by_probe_class(call.class_accuracy[i], units), shown
                    )
        served = after


def _by_probe_class(accuracy: np.ndarray, units: np.ndarray) -> np.ndarray:
    """A class that the model lacks, whose unit is -1, or has not yet trained on, has 0."""
    return np.nan_to_num(np.append(accuracy, 0)[units])
