"""What a learner has learnt and what it serves, and pure steps from one such pair to the next."""

import dataclasses
import functools
import numbers
from typing import NamedTuple

import numpy as np

from jaxcl.core.state import State
from jaxcl.data.column_names import Names
from jaxcl.errors import InputError
from jaxcl.serving import calibration, guard
from jaxcl.serving.examples import NO_ROWS, Labelled
from jaxcl.serving.guard import Marks
from jaxcl.serving.holding_out import Tally
from jaxcl.serving.predictor import Trained
from jaxcl.serving.probe import Probe


class Policy(NamedTuple):
    """As `Learner` takes them. The field names are a stored format."""

    max_drop: float | None = None
    hold_out: int = 0


def checked_policy(max_drop: object, hold_out: object) -> Policy:
    is_number = isinstance(max_drop, numbers.Real) and not isinstance(max_drop, bool)
    share = float(max_drop) if is_number else None  # type: ignore[arg-type]
    if max_drop is not None and (share is None or not 0 <= share <= 1):
        raise InputError(
            f"max_drop must be from 0 to 1, as 0.05 is for 5 points, not {max_drop!r}."
        )
    return Policy(share, checked_count(hold_out, "hold_out", "rows of each class"))


def checked_count(value: object, name: str, things: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 0:
        raise InputError(f"{name} must be a whole number of {things}, not {value!r}.")
    return int(value)


class Stage(NamedTuple):
    """The learning up to the end of one call."""

    state: State
    trained: Trained
    class_names: tuple[str, ...]
    tally: Tally  # Empty unless rows are held out.


@dataclasses.dataclass(frozen=True, eq=False)
class Served:
    """The published stage. The probe is run only for those who ask."""

    stage: Stage
    probe: Probe
    marks: Marks | None  # None without a guard.

    @functools.cached_property
    def hits(self) -> np.ndarray:
        """[rows] Those of the probe that it gets right."""
        if not self.stage.class_names:
            return np.zeros(len(self.probe), bool)
        logits, units = self._scored()
        return logits.argmax(1) == units

    @functools.cached_property
    def temperature(self) -> float | None:
        return calibration.fit_temperature(*self._scored())

    @functools.cached_property
    def class_accuracy(self) -> np.ndarray:
        """[classes] NaN for one that the probe lacks."""
        state, trained, names, _ = self.stage
        if not (names and len(self.probe)):
            return np.full(len(names), np.nan)
        weights = trained.weights.replace(frozen=None)  # As in training, whose program then serves.
        return self.probe.score(names, weights, trained.active, state.seen)[1:]

    def agrees(self, rows: Labelled) -> np.ndarray:
        """[rows] Whether it gives each its label. It has nothing against a class that it lacks."""
        is_new = rows.units(self.stage.class_names) < 0
        return is_new | Served(self.stage, self.probe.with_rows(rows), None).hits

    def marked(self) -> "Served":
        """With marks that start from this model."""
        return Served(self.stage, self.probe, Marks(self.hits, self.hits))

    def with_probe(self, rows: Labelled, places: np.ndarray) -> "Served":
        """With another probe. A row keeps its marks if it has one of the `places` in this one."""
        new = Served(self.stage, self.probe.with_rows(rows), None)
        if self.marks is None:
            return new
        marks, kept = np.array([new.hits, new.hits]), places >= 0
        marks[:, kept] = np.array(self.marks)[:, places[kept]]
        return Served(self.stage, new.probe, Marks(*marks))

    def extended(self, rows: Labelled) -> "Served":
        """With more rows in the probe."""
        if not len(rows.y):
            return self
        places = np.append(np.arange(len(self.probe)), np.full(len(rows.y), -1))
        return self.with_probe(self.probe.rows.joined(rows), places)

    def _scored(self) -> tuple[np.ndarray, np.ndarray]:
        names = self.stage.class_names
        return self.probe.logits(names, self.stage.trained), self.probe.rows.units(names)


class Now(NamedTuple):
    """Replaced whole and never changed, so that a reader needs no lock."""

    latest: Stage
    served: Served
    waiting: Labelled  # Held-out rows of the classes that are not published yet.
    columns: Names  # Of the first table that was met.

    @property
    def state(self) -> State:
        """The one that learning goes on from."""
        return self.latest.state

    @property
    def is_published(self) -> bool:
        return self.latest is self.served.stage

    def whole_probe(self) -> Probe:
        """With the rows that are waiting."""
        return self.served.probe.with_rows(self.served.probe.rows.joined(self.waiting))


def judged(now: Now, probe: Probe, max_drop: float | None, settled: bool) -> tuple[Now, str]:
    """With the latest stage published if it may be, and the reason.

    `probe` is the whole one, and `settled` says that no stability gap can be open.
    """
    latest, served = now.latest, now.served
    if max_drop is None or served.marks is None:
        return _published(now, Served(latest, probe, None)), "There is no max_drop."
    names, waited = latest.class_names, int(latest.state.step) - int(served.stage.state.step)
    verdict = guard.judge(
        Marks(*(np.pad(mark, (0, len(probe) - len(mark))) for mark in served.marks)),
        probe.logits(names, latest.trained),
        probe.rows.units(names),
        names,
        len(served.stage.class_names),
        max_drop,
        settled=settled or waited >= guard.PATIENCE,
    )
    if verdict.published:
        now = _published(now, Served(latest, probe, verdict.marks))
    return now, verdict.reason


def forced(now: Now) -> Now:
    """With the latest stage published, and taken as the best so far."""
    served = Served(now.latest, now.whole_probe(), None)
    return _published(now, served if now.served.marks is None else served.marked())


def rolled_back(now: Now) -> Now:
    return now._replace(latest=now.served.stage, waiting=NO_ROWS)


def _published(now: Now, served: Served) -> Now:
    return now._replace(served=served, waiting=NO_ROWS)
