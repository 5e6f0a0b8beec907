"""A learner's latest and published models, and the pure functions that publish or roll back."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from jaxcl.core.state import State
from jaxcl.data.readers.arrays import ColumnNames, are_unnamed, column_names
from jaxcl.errors import InputError
from jaxcl.serving import guard, ledger, tables
from jaxcl.serving.exact_head import Fit
from jaxcl.serving.guard import BestHits
from jaxcl.serving.inputs import NO_ROWS, Labelled
from jaxcl.serving.labelling import LabelType
from jaxcl.serving.predictor import fit_temperature, fit_threshold
from jaxcl.serving.probe import LearnerProbe, held_out
from jaxcl.serving.readers import Reader
from jaxcl.serving.update import ModelVersion


class Policy(NamedTuple):
    """`Learner`'s arguments of these names, which are stored."""

    max_drop: float | None = None
    hold_out: int = 0
    half_life: float | None = None


def checked_policy(max_drop: Any, hold_out: object, half_life: Any = None) -> Policy:
    if half_life is not None and not (_is_number(half_life) and 1 <= half_life < math.inf):
        raise InputError(f"half_life must be a number of rows from 1, not {half_life!r}.")
    if max_drop is not None and not (_is_number(max_drop) and 0 <= max_drop <= 1):
        raise InputError(
            f"max_drop must be from 0 to 1, as 0.05 is for 5 points, not {max_drop!r}."
        )
    share = None if max_drop is None else float(max_drop)
    held = checked_count(hold_out, "hold_out", "rows of each class")
    return Policy(share, held, half_life and float(half_life))


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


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
    def scores(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the probe's [rows, classes] logits and [rows] true units."""
        return self.probe.logits(self.version.class_names, self.version.trained)

    @functools.cached_property
    def calibration(self) -> tuple[float | None, float | None]:
        """Return `Manner`'s temperature and threshold."""
        return fit_temperature(*self.scores), fit_threshold(self.version.trained, *self.scores)

    @functools.cached_property
    def class_accuracy(self) -> np.ndarray:
        """Return the [classes] accuracies, with NaN for a class that the probe lacks."""
        state, trained, names, *_ = self.version
        seen = trained.active if isinstance(state, Fit) else state.seen
        weights = trained.weights.replace(frozen=None)  # As in training, so its program is reused.
        return self.probe.accuracy(names, weights, trained.active, seen)[1:]

    def hits(self, rows: Labelled) -> np.ndarray:
        """Mark the [rows] that the served model gets right."""
        _, trained, names, *_ = self.version
        if rows is self.probe.rows:
            logits, units = self.scores
        else:
            logits, units = self.probe.with_rows(rows).logits(names, trained)
        return logits.argmax(1) == units if names else np.zeros(len(units), bool)

    def taken_as_best(self) -> "Served":
        hits = self.hits(self.probe.rows)
        return Served(self.version, self.probe, BestHits(hits, hits))

    def begun_anew(self, version: ModelVersion, rows: Labelled) -> "Served":
        """Serve `version` with this probe, and measure later falls from it."""
        served = Served(version, self.probe.with_rows(rows))
        return served if self.best is None else served.taken_as_best()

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
    label_type: LabelType = None  # Of the first labels.
    earlier: tuple[ModelVersion, ...] = ()  # The last few that were served before, oldest first.

    @property
    def state(self) -> State | Fit:
        return self.latest.state

    @property
    def is_published(self) -> bool:
        return self.latest is self.served.version

    def whole_probe(self) -> LearnerProbe:
        """Return the probe with the rows that are waiting."""
        return self.served.probe.with_rows(self.served.probe.rows.joined(self.waiting))

    def with_columns_of(self, x: Any, reader: Reader) -> Self:
        """Keep the names of the first table that has any."""
        table = reader if isinstance(reader, tables.Table) else None
        known = self.columns or (table.names if table else None)
        if not are_unnamed(known):
            return self
        names = tables.names_in(x) if table else column_names(x)
        was_by_position = names and set(names).isdisjoint(known or ())
        return self._replace(columns=names) if was_by_position else self

    def hold_out(self, rows: Labelled, policy: Policy) -> tuple[Self, Labelled, Labelled]:
        """Split a batch into rows to train on, and rows for the probe if its call is published.

        Held-out rows of a new class wait in the state instead, as it has no others to be judged by.
        """
        if not policy.hold_out:
            return self, rows, NO_ROWS
        names = self.latest.class_names
        probe = self.whole_probe().rows
        rows = rows.without(probe.keys)
        units = rows.units(names)
        is_new = units >= len(self.served.version.class_names)
        probed = probe.units(names)
        room = policy.hold_out - np.bincount(probed[probed >= 0], minlength=len(names))
        has_room = (room[units] > 0).any()
        agrees = np.ones(len(units), bool)
        if policy.max_drop is not None and has_room:
            agrees = is_new | self.served.hits(rows)  # It cannot contradict a class that it lacks.
        is_fresh = np.zeros(len(units), bool)
        if has_room:
            is_fresh[np.unique(rows.keys, return_index=True)[1]] = True
            is_fresh &= ~ledger.has(self.latest.ledger, rows.keys)
        held = np.zeros(len(units), bool)
        held[is_fresh], tally = held_out(units[is_fresh], agrees[is_fresh], self.latest.tally, room)
        waiting = self.waiting.joined(rows.only(held & is_new))
        now = self._replace(latest=self.latest._replace(tally=tally), waiting=waiting)
        return now, rows.without(rows.keys[held]), rows.only(held & ~is_new)

    def noting_skipped(self, skipped: Labelled, held: np.ndarray) -> Self:
        """Enter rows that were not trained on, so that they can be forgotten with their batch."""
        units = skipped.units(self.latest.class_names)
        weights = np.where(np.isin(skipped.keys, held), ledger.HELD_OUT, 0)
        known = (own[units >= 0] for own in (skipped.keys, units, weights))
        entries = ledger.with_rows(self.latest.ledger, *known)
        return self._replace(latest=self.latest._replace(ledger=entries))

    def judged(self, probe: LearnerProbe, max_drop: float | None) -> tuple[Self, str]:
        """Publish the latest version if the guard allows, and give the reason.

        `probe` is the whole one.
        """
        latest, served, *_ = self
        if max_drop is None or served.best is None:
            return self._publish(Served(latest, probe)), "There is no max_drop."
        candidate = Served(latest, probe)
        known = served.hits(served.probe.rows), *served.best
        served_hits, *best_hits = (np.pad(hits, (0, len(probe) - len(hits))) for hits in known)
        best, reason = guard.judge(
            BestHits(*best_hits),
            served_hits,
            *candidate.scores,
            latest.class_names,
            len(served.version.class_names),
            max_drop,
        )
        if best is None:
            return self, reason
        published = Served(latest, probe, best)
        vars(published)["scores"] = candidate.scores
        return self._publish(published), reason

    def forced(self) -> Self:
        """Publish the latest version, and take it as the best so far."""
        return self._publish(self.served.begun_anew(self.latest, self.whole_probe().rows))

    def rolled_back(self, published: int) -> Self:
        """Return to the served version, or to that of so many publications before."""
        if not published:
            return self._replace(latest=self.served.version, waiting=NO_ROWS)
        version = self.earlier[-published]
        held = ledger.held_out(self.served.version.ledger)
        undone = np.setdiff1d(held, ledger.held_out(version.ledger))
        served = self.served.begun_anew(version, self.served.probe.rows.without(undone))
        earlier = self.earlier[:-published]
        return self._replace(latest=version, served=served, waiting=NO_ROWS, earlier=earlier)

    def revised(
        self,
        of_version: Callable[[ModelVersion], ModelVersion],
        of_rows: Callable[[Labelled], Labelled],
    ) -> Self:
        """Change the latest version and the served one alike, and the probe with them."""
        latest = of_version(self.latest)
        version = latest if self.is_published else of_version(self.served.version)
        served = self.served.begun_anew(version, of_rows(self.served.probe.rows))
        return self._replace(
            latest=latest, served=served, waiting=of_rows(self.waiting), earlier=()
        )

    def _publish(self, served: Served) -> Self:
        is_another = served.version is not self.served.version
        earlier = (*self.earlier, self.served.version) if is_another else self.earlier
        return self._replace(served=served, waiting=NO_ROWS, earlier=earlier)
