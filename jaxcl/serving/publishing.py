"""A learner's latest and published models, and the pure functions that publish or roll back."""

import dataclasses
import functools
import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from jaxcl.core.state import State
from jaxcl.data.readers.arrays import ColumnNames, column_names
from jaxcl.errors import InputError
from jaxcl.serving import guard
from jaxcl.serving.guard import BestHits
from jaxcl.serving.inputs import NO_ROWS, Labelled
from jaxcl.serving.predictor import fit_temperature
from jaxcl.serving.probe import LearnerProbe, held_out
from jaxcl.serving.update import ModelVersion


class Policy(NamedTuple):
    """`Learner`'s arguments of these names, which are stored."""

    max_drop: float | None = None
    hold_out: int = 0


def checked_policy(max_drop: Any, hold_out: object) -> Policy:
    is_number = isinstance(max_drop, numbers.Real) and not isinstance(max_drop, bool)
    if max_drop is not None and not (is_number and 0 <= max_drop <= 1):
        raise InputError(
            f"max_drop must be from 0 to 1, as 0.05 is for 5 points, not {max_drop!r}."
        )
    share = None if max_drop is None else float(max_drop)
    return Policy(share, checked_count(hold_out, "hold_out", "rows of each class"))


def checked_count(value: object, name: str, things: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 0:
        raise InputError(f"{name} must be a whole number of {things}, not {value!r}.")
    return int(value)


@dataclasses.dataclass(frozen=True, eq=False)
class Served:
    """The published version and the probe. Its scores are computed when first read."""

    version: ModelVersion
    probe: LearnerProbe
    best: BestHits | None = None  # None without a guard.

    @functools.cached_property
    def temperature(self) -> float | None:
        return fit_temperature(*self.probe.logits(self.version.class_names, self.version.trained))

    @functools.cached_property
    def class_accuracy(self) -> np.ndarray:
        """Return the [classes] accuracies, with NaN for a class that the probe lacks."""
        state, trained, names, _ = self.version
        weights = trained.weights.replace(frozen=None)  # As in training, so its program is reused.
        return self.probe.accuracy(names, weights, trained.active, state.seen)[1:]

    def hits(self, rows: Labelled) -> np.ndarray:
        """Mark the [rows] that the served model gets right."""
        _, trained, names, _ = self.version
        logits, units = self.probe.with_rows(rows).logits(names, trained)
        return logits.argmax(1) == units if names else np.zeros(len(units), bool)

    def taken_as_best(self) -> "Served":
        hits = self.hits(self.probe.rows)
        return Served(self.version, self.probe, BestHits(hits, hits))

    def extended(self, rows: Labelled) -> "Served":
        """Add rows to the probe."""
        if not len(rows.y):  # The cached temperature and accuracies then stay.
            return self
        places = np.append(np.arange(len(self.probe)), np.full(len(rows.y), -1))
        return self._with_probe(self.probe.rows.joined(rows), places)

    def replaced(self, rows: Labelled) -> "Served":
        """Replace the probe's rows of the classes in `rows`. A row that stays keeps its best."""
        old = self.probe.rows
        rows = old.only(old.units(rows.names) < 0).joined(rows)
        place = {key: row for row, key in enumerate(_keys(old))}
        return self._with_probe(rows, np.array([place.get(key, -1) for key in _keys(rows)], int))

    def _with_probe(self, rows: Labelled, places: np.ndarray) -> "Served":
        """Take these rows as the probe. `places[rows]` has their places in the old one, or -1."""
        if self.best is None:
            return Served(self.version, self.probe.with_rows(rows))
        best = np.tile(self.hits(rows), (2, 1))
        best[:, places >= 0] = np.array(self.best)[:, places[places >= 0]]
        return Served(self.version, self.probe.with_rows(rows), BestHits(*best))


def _keys(rows: Labelled) -> Iterator[tuple[str, bytes]]:
    return ((rows.names[y], x.tobytes()) for x, y in zip(rows.x, rows.y, strict=True))


class LearnerState(NamedTuple):
    """All of a learner that changes. It is replaced whole, so that a reader needs no lock."""

    latest: ModelVersion
    served: Served
    waiting: Labelled  # Held-out rows of the classes that are not published yet.
    columns: ColumnNames  # Of the first table that was met.

    @property
    def state(self) -> State:
        return self.latest.state

    @property
    def is_published(self) -> bool:
        return self.latest is self.served.version

    def whole_probe(self) -> LearnerProbe:
        """Return the probe with the rows that are waiting."""
        return self.served.probe.with_rows(self.served.probe.rows.joined(self.waiting))

    def with_columns_of(self, x: Any) -> Self:
        return self._replace(columns=self.columns or column_names(x))

    def hold_out(self, rows: Labelled, policy: Policy) -> tuple[Self, Labelled, Labelled]:
        """Split a batch into rows to train on, and rows for the probe if its call is published.

        Held-out rows of a new class wait in the state instead, as it has no others to be judged by.
        """
        if not policy.hold_out:
            return self, rows, NO_ROWS
        names = self.latest.class_names
        units = rows.units(names)
        is_new = units >= len(self.served.version.class_names)
        probed = self.whole_probe().rows.units(names)
        room = policy.hold_out - np.bincount(probed[probed >= 0], minlength=len(names))
        agrees = np.ones(len(units), bool)
        if policy.max_drop is not None and (room[units] > 0).any():
            agrees = is_new | self.served.hits(rows)  # It cannot contradict a class that it lacks.
        held, tally = held_out(units, agrees, self.latest.tally, room)
        waiting = self.waiting.joined(rows.only(held & is_new))
        now = self._replace(latest=self.latest._replace(tally=tally), waiting=waiting)
        return now, rows.only(~held), rows.only(held & ~is_new)

    def judged(
        self, probe: LearnerProbe, max_drop: float | None, has_gap: bool
    ) -> tuple[Self, str]:
        """Publish the latest version if the guard allows, and give the reason.

        `probe` is the whole one. `has_gap` says whether a stability gap may be open.
        """
        latest, served, _, _ = self
        if max_drop is None or served.best is None:
            return self._publish(Served(latest, probe)), "There is no max_drop."
        waited = int(latest.state.step) - int(served.version.state.step)
        best, reason = guard.judge(
            BestHits(*(np.pad(hits, (0, len(probe) - len(hits))) for hits in served.best)),
            *probe.logits(latest.class_names, latest.trained),
            latest.class_names,
            len(served.version.class_names),
            max_drop,
            settled=not has_gap or waited >= guard.PATIENCE,
        )
        if best is None:
            return self, reason
        return self._publish(Served(latest, probe, best)), reason

    def forced(self) -> Self:
        """Publish the latest version, and take it as the best so far."""
        served = Served(self.latest, self.whole_probe())
        return self._publish(served if self.served.best is None else served.taken_as_best())

    def rolled_back(self) -> Self:
        return self._replace(latest=self.served.version, waiting=NO_ROWS)

    def _publish(self, served: Served) -> Self:
        return self._replace(served=served, waiting=NO_ROWS)
