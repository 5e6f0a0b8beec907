"""What each call of a learner reports, and the latest of those reports."""

import collections
import dataclasses
from collections.abc import Callable, Mapping

import numpy as np

from jaxcl.errors import InputError
from jaxcl.serving.publishing import Now, checked_count
from jaxcl.serving.update import Updates, no_updates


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


def outcome(now: Now, reason: str, updates: Updates | None = None) -> Observed:
    """Of the call that has led to `now`."""
    names = now.latest.class_names
    updates = updates or no_updates(len(names))
    if now.is_published and len(updates.loss):  # It has just been evaluated.
        served = updates.class_accuracy[-1].copy()
    else:
        known = now.served.class_accuracy
        served = np.pad(known, (0, len(names) - len(known)))  # What is not served is never right.
    return Observed(*updates, names, served, now.is_published, reason)


class History:
    """The latest calls, whole, with at most so many updates in all. One with none counts as one."""

    def __init__(self, updates: object, callback: Callback | None):
        if callback is not None and not callable(callback):
            raise InputError(f"callback must be a function of one argument, not {callback!r}.")
        self._room, self._callback = checked_count(updates, "history", "updates"), callback
        self._least = min(self._room, 1)  # The latest call stays, however long it was.
        self._calls: collections.deque[Observed] = collections.deque()

    @property
    def calls(self) -> tuple[Observed, ...]:
        return tuple(self._calls.copy())  # Copying is atomic, and iterating is not.

    def add(self, observed: Observed) -> None:
        self._calls.append(observed)
        self._room -= _size(observed)
        while self._room < 0 and len(self._calls) > self._least:
            self._room += _size(self._calls.popleft())
        if self._callback:
            self._callback(observed)


def _size(observed: Observed) -> int:
    return max(1, len(observed.loss))
