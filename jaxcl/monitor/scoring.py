"""Count correct predictions by cell, as a trace stores them: domain × classes + class."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcl.data.labels import sort_names
from jaxcl.errors import InputError, some
from jaxcl.monitor import inputs
from jaxcl.utils import bounds


class ScoredRows(NamedTuple):
    """The rows of the probe or of a test set."""

    labels: np.ndarray  # [rows] As the caller has them.
    classes: np.ndarray  # [rows] Each label's place in `Scorer.classes`.
    cells: np.ndarray  # [rows]
    size: np.ndarray  # [cells]


class Scorer:
    """Knows the probe's classes and domains, and which column of logits is which class.

    `stored` has the classes and domains of the directory's earlier runs, whose order it keeps.
    """

    def __init__(self, labels: Any, domains: Any, outputs: Any, stored: Mapping[str, list[Any]]):
        self._categories = inputs.categories_of(labels)
        labels = inputs.as_labels(labels, "probe_labels")
        self.classes = _distinct(labels, stored.get("classes", []))
        self.domains: list[Any] = []
        if domains is not None:
            domains = inputs.as_labels(domains, "probe_domains")
            self.domains = _distinct(domains, stored.get("domains", []))
        self.shape = max(len(self.domains), 1), len(self.classes)
        cells = self.shape[0] * self.shape[1]
        if cells > bounds.CELLS:
            raise InputError(f"Domains × classes is {cells:,}; the limit is {bounds.CELLS:,}.")
        self.probe = self.rows(labels, domains, "probe")
        self._known = set(self.classes)
        # Each class's column, and the fewest and most columns: from `outputs` or the first logits.
        self._layout: tuple[np.ndarray, int, float] | None = None
        if outputs is not None:
            listed = inputs.as_label_list(outputs, "classes")
            self._layout = _columns_in(listed, self.classes), 1, len(listed)
            self._known = set(listed)

    @property
    def columns_are_labels(self) -> bool:
        return self._layout is not None and self._layout[2] == np.inf

    def take_columns_for_labels(self) -> None:
        """Go on as the run began, whatever width its head has grown to."""
        self._layout = self._label_layout()

    def rows(self, labels: Any, domains: Any, kind: str) -> ScoredRows:
        """Find the cells of [rows] labels and domains. `kind` is "probe" or "test"."""
        labels = inputs.as_labels(labels, f"{kind}_labels")
        classes = _places(labels.tolist(), self.classes, "class", f"{kind}_labels")
        cells = classes
        if (domains is None) == bool(self.domains):
            raise InputError("Give both probe_domains and test_domains, or neither.")
        if domains is not None:
            what = f"{kind}_domains"
            domains = inputs.as_labels(domains, what).tolist()
            if len(domains) != len(labels):
                raise InputError(f"{what} has {len(domains):,} rows, for {len(labels):,} labels.")
            cells = _places(domains, self.domains, "domain", what) * len(self.classes) + classes
        size = np.bincount(cells, minlength=self.shape[0] * self.shape[1])
        return ScoredRows(labels.copy(), classes, cells, size)

    def task(self, classes: Any, domains: Any) -> np.ndarray:
        """Mark the [cells] of a task of these classes and domains. None stands for all."""
        in_domains = _chosen(domains, self.domains, "domain")
        cells = np.outer(in_domains, _chosen(classes, self.classes, "class")).ravel()
        if not self.probe.size[cells].any():
            raise InputError("The probe has no row of these classes in these domains.")
        return cells

    def score(
        self, predictions: Any, rows: ScoredRows, started: np.ndarray, what: str
    ) -> tuple[np.ndarray, bool]:
        """Count the hits in the [cells] that have `started`, and tell whether a logit is NaN."""
        array = inputs.as_array(predictions, what)
        count = len(rows.labels)
        if array.ndim not in (1, 2) or len(array) != count:
            raise InputError(
                f"{what} has the shape {array.shape}, for {count:,} rows. Give a label for each, "
                f"of shape ({count},), or logits of shape ({count}, classes)."
            )
        has_nan = False
        if array.ndim == 1:
            hit = self._label_hits(inputs.as_labels(array, what), rows, what)
        else:
            columns = self._columns(array, started, what)
            best = array.argmax(1)
            is_nan = np.isnan(array[np.arange(count), best])  # argmax prefers a NaN.
            hit = (best == columns[rows.classes]) & ~is_nan
            has_nan = bool(is_nan.any())
        return np.bincount(rows.cells[hit], minlength=len(started)) * started, has_nan

    def _label_hits(self, predicted: np.ndarray, rows: ScoredRows, what: str) -> np.ndarray:
        hit = predicted == rows.labels
        unknown = set(predicted[~hit].tolist()) - self._known
        if unknown:
            raise InputError(
                f"{what} has the class {min(unknown)!r}, which no task has brought and the probe "
                f"does not have: its classes are {some(self.classes)}. If the model has more "
                "outputs, give logits, or list them all in Monitor(classes=...)."
            )
        return hit

    def _columns(self, logits: np.ndarray, started: np.ndarray, what: str) -> np.ndarray:
        """Return the [classes] columns of these logits, which must cover the started classes."""
        if logits.dtype.kind not in "fiub":
            raise InputError(f"{what} has two dimensions, as logits do, but is {logits.dtype}.")
        width = logits.shape[1]
        layout = self._layout or self._only_layout(width, what)
        columns, fewest, most = layout
        remedy = "Monitor(classes=...) says which class each column stands for."
        if not fewest <= width <= most:
            expected = f", for {most} classes" if width else ""
            raise InputError(f"{what} has logits with {width} columns{expected}. {remedy}")
        missing = started.reshape(self.shape).any(0) & (columns >= width)
        if missing.any():
            raise InputError(
                f"{what} has logits of shape {logits.shape}, and so no column for the class "
                f"{self.classes[missing.argmax()]!r}. {remedy}"
            )
        self._layout = layout
        return columns

    def _label_layout(self) -> tuple[np.ndarray, int, float]:
        return np.array(self.classes), 1, np.inf  # Column j is label j. The head may grow.

    def _only_layout(self, width: int, what: str) -> tuple[np.ndarray, int, float]:
        """Return the layout of logits where `classes` is not given, unless there could be two."""
        ordered = _ordered(self.classes)
        indices = isinstance(ordered[0], int) and ordered[0] >= 0 and ordered[-1] < 2**31
        if indices and (width != len(ordered) or ordered[-1] < width):
            layout = self._label_layout()
        else:
            layout = _columns_in(ordered, self.classes), len(ordered), len(ordered)
        rivals = {}
        if isinstance(ordered[0], str):
            rivals["as plain text, like scikit-learn and ImageFolder"] = sorted(ordered)
        if self._categories is not None:
            rivals["as the categories of probe_labels"] = self._categories
        for reading, order in rivals.items():
            if not np.array_equal(_columns_in(order, self.classes), layout[0]):
                raise InputError(
                    f"{what} has logits, whose columns could be ordered by the labels' values "
                    f"({some(ordered)}) or {reading} ({some(order)}). List each column's "
                    "label in Monitor(classes=...)."
                )
        return layout


def _distinct(labels: np.ndarray, stored: list[Any]) -> list[Any]:
    """Return each label once. Traces have no names, so a directory's order must stay."""
    found = set(labels.tolist())
    return stored if found == set(stored) else _ordered(list(found))


def _ordered(labels: list[Any]) -> list[Any]:
    return sort_names(labels) if isinstance(labels[0], str) else sorted(labels)


def _columns_in(outputs: Sequence[Any], classes: Sequence[Any]) -> np.ndarray:
    """Return the [classes] places of `classes` among the labels of a model's outputs."""
    column = {label: i for i, label in enumerate(outputs)}
    if len(column) < len(outputs):
        raise InputError("classes must name each column once, and has a label twice.")
    missing = [label for label in classes if label not in column]
    if missing:
        raise InputError(f"classes lacks {some(missing)}, which the probe has.")
    return np.array([column[label] for label in classes])


def _chosen(given: Any, known: Sequence[Any], noun: str) -> np.ndarray:
    """Mark the [known] classes or domains that a task names. None stands for all."""
    if given is None:
        return np.ones(max(len(known), 1), bool)
    if not known:
        raise InputError("A task can have domains only if the Monitor was given probe_domains.")
    labels = inputs.as_label_list(given, f"The task's {noun} list")
    return np.bincount(_places(labels, known, noun, "The task"), minlength=len(known)) > 0


def _places(labels: Sequence[Any], known: Sequence[Any], noun: str, what: str) -> np.ndarray:
    place = {label: i for i, label in enumerate(known)}
    try:
        return np.array([place[label] for label in labels])
    except KeyError as error:
        raise InputError(
            f"{what} has the {noun} {error.args[0]!r}, of which the probe has no row. "
            f"It has {some(known)}."
        ) from None
