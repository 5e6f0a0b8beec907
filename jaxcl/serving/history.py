"""What each call of a learner reports, and those reports as a work directory for `jaxcl report`."""

import collections
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from jaxcl.errors import InputError
from jaxcl.monitor.monitor import Monitor
from jaxcl.serving.inputs import Labelled, units_of
from jaxcl.serving.labelling import label_array
from jaxcl.serving.publishing import LearnerState, checked_count
from jaxcl.serving.update import Updates
from jaxcl.storage import files


@dataclasses.dataclass(frozen=True, eq=False)
class Observed:
    """What one call did. `Learner.observe` describes the fields."""

    loss: np.ndarray
    scalars: Mapping[str, np.ndarray]
    accuracy: np.ndarray
    class_accuracy: np.ndarray
    class_names: tuple[str, ...]
    served_accuracy: np.ndarray
    published: bool
    reason: str


Callback = Callable[[Observed], object]


def describe_call(now: LearnerState, reason: str, updates: Updates | None = None) -> Observed:
    """Report the call that has led to `now`."""
    names = now.latest.class_names
    if updates and now.is_published:  # It has just been evaluated.
        served = updates.class_accuracy[-1].copy()
    else:
        known = now.served.class_accuracy
        served = np.pad(known, (0, len(names) - len(known)))  # What is not served is never right.
    updates = updates or Updates(np.zeros(0), {}, np.zeros(0), np.zeros((0, len(names))))
    return Observed(*updates, names, served, now.is_published, reason)


class History:
    """Keeps the latest calls, up to `updates` in all. A call without updates counts as one."""

    def __init__(self, updates: int, callback: Callback | None):
        if callback is not None and not callable(callback):
            raise InputError(f"callback must be a function of one argument, not {callback!r}.")
        self._callback = callback
        self._room = checked_count(updates, "history", "updates")
        self._least = min(updates, 1)  # The latest call stays, however long it was.
        self.calls: collections.deque[Observed] = collections.deque()

    def add(self, observed: Observed) -> None:
        self.calls.append(observed)
        self._room -= max(1, len(observed.loss))
        while self._room < 0 and len(self.calls) > self._least:
            self._room += max(1, len(self.calls.popleft().loss))
        if self._callback:
            self._callback(observed)


def write_workdir(
    workdir: str | os.PathLike[str], calls: Iterable[Observed], probe: Labelled, seed: int
) -> None:
    """Record one run for the model that learns and one for the served. New classes start a task."""
    listed = list(calls) if isinstance(calls, Iterable) else [None]
    if not all(isinstance(call, Observed) for call in listed):
        raise InputError("calls must list results of observe, such as a callback collects.")
    if not any(_updates(listed, probe.names, "learning")):
        raise InputError("The history has no update that was evaluated. That needs a probe.")
    place = files.locate(workdir)
    if files.entries(place):
        raise InputError(f"{place} is not empty. Write each history to a folder of its own.")

    names = label_array(probe.names)
    wrong = names.min() - 1 if names.dtype == np.int64 else ""  # The label of no class.
    y = np.sort(probe.y)
    rank = np.arange(len(y)) - np.searchsorted(y, y)

    def predictions(accuracy: np.ndarray) -> np.ndarray:
        # Only the counts were kept, so each class's first rows stand for those that were right.
        return np.where(rank < np.round(accuracy * np.bincount(y))[y], names[y], wrong)

    for model in "learning", "served":
        started = np.zeros(len(names), bool)
        with Monitor(workdir, names[y], model, seed, classes=np.append(names, wrong)) as monitor:
            for loss, measured, accuracy in _updates(listed, probe.names, model):
                if (measured & ~started).any():
                    monitor.start_task(names[measured & ~started])
                    started |= measured
                monitor.record(None if accuracy is None else predictions(accuracy), loss)


def _updates(
    calls: Sequence[Observed], names: Sequence[str], model: str
) -> Iterator[tuple[float, np.ndarray, np.ndarray | None]]:
    """Yield each update's loss, the [names] that its call measured, and their accuracy or None."""
    served_before = None  # Before the first call, that is not known.
    for call in calls:
        units = units_of(names, call.class_names)
        # A class that the probe lacked at the time was not measured, which is not a score of 0.
        measured = np.append(~np.isnan(call.class_accuracy).all(0), False)[units]
        served = _by_probe_class(call.served_accuracy, units)
        for i, loss in enumerate(call.loss if measured.any() else ()):
            if np.isnan(call.accuracy[i]):
                yield loss, measured, None
            elif model == "learning":
                yield loss, measured, _by_probe_class(call.class_accuracy[i], units)
            else:
                yield loss, measured, served if i + 1 == len(call.loss) else served_before
        served_before = served


def _by_probe_class(accuracy: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Pick the accuracies of `units`, with 0 for a class that the model lacks or has not seen."""
    return np.nan_to_num(np.append(accuracy, 0)[units])
