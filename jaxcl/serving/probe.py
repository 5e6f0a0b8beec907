"""A learner's validation set, and scoring a model on it."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from jaxcl.core.state import Weights
from jaxcl.engine.spec import Run
from jaxcl.evaluation.accuracy import block_size
from jaxcl.serving import steps
from jaxcl.serving.examples import Labelled
from jaxcl.serving.predictor import Trained
from jaxcl.streams.stream import in_blocks

_BLOCK = 256


class Probe:
    """It never changes. One that `grows` is padded, so that most successors share its program."""

    def __init__(self, rows: Labelled, run: Run, grows: bool):
        self.rows, self._run, self._grows = rows, run, grows

    def __len__(self) -> int:
        return len(self.rows.y)

    def with_rows(self, rows: Labelled) -> "Probe":
        """One that has these rows instead."""
        return self if rows is self.rows else Probe(rows, self._run, self._grows)

    def score(
        self, names: Sequence[str], weights: Weights, active: Array, seen: Array
    ) -> np.ndarray:
        """The accuracy on the rows of the classes that have been `seen`, and then on each class."""
        units, padded = self.rows.units(names), len(self._x)
        due = (units >= 0) & np.asarray(seen)[units]
        order = np.resize(np.argsort(~due, kind="stable"), padded)
        index = in_blocks(order, block_size(self._run.network, padded))
        data = self._x, np.resize(units.clip(0), padded)
        active = np.asarray(active) & (np.arange(len(active)) < len(names))
        hits = np.asarray(steps.hits(self._run, weights, active, data, index, np.int32(due.sum())))
        size = np.bincount(units[due], minlength=len(names))
        with np.errstate(invalid="ignore"):
            return np.append(hits.sum() / size.sum(), hits[: len(names)] / size)

    def logits(self, names: Sequence[str], trained: Trained) -> np.ndarray:
        """[rows, names] Rows of other classes are not run, and have zeros."""
        network, due = self._run.network, np.flatnonzero(self.rows.units(names) >= 0)
        logits = np.zeros((len(self), len(names)), np.float32)
        with jax.enable_x64(False):
            for index in in_blocks(due, block_size(network, _BLOCK)):
                block = steps.logits(network, trained.weights, trained.active, self.rows.x[index])
                logits[index] = np.asarray(block)[:, : len(names)]
        return logits

    @functools.cached_property
    def _x(self) -> Array:
        x = self.rows.x
        if self._grows:
            x = np.resize(x, (max(_BLOCK, 1 << (len(x) - 1).bit_length()), *x.shape[1:]))
        return jax.device_put(x)


def places_in(old: Labelled, new: Labelled) -> np.ndarray:
    """[rows of new] Where `old` has the same input with the same label, or -1."""

    def keys(rows: Labelled) -> list[tuple[str, bytes]]:
        return [(rows.names[y], x.tobytes()) for x, y in zip(rows.x, rows.y, strict=True)]

    if not len(old.y):
        return np.full(len(new.y), -1)
    place = {key: row for row, key in enumerate(keys(old))}
    return np.array([place.get(key, -1) for key in keys(new)], np.int64)
