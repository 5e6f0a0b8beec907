"""A learner's validation set: scoring a model on it, and filling it from the stream."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxcl.core.state import Weights
from jaxcl.engine.spec import Run
from jaxcl.evaluation.accuracy import block_size, count_correct, masked
from jaxcl.kernels import Program, tuned
from jaxcl.models.network import Network
from jaxcl.serving.inputs import Labelled
from jaxcl.serving.predictor import Trained
from jaxcl.streams.stream import in_blocks
from jaxcl.utils.pytree import Tree

_BLOCK = 256
_EVERY = 5  # One row in so many is due to be held out.


@functools.partial(Program, static_argnums=0)
def _logits(network: Network, weights: Weights, active: Array, x: Array) -> Array:
    return masked(tuned(network.predict)(weights, x), active)


@Program
@tuned
def _count(run: Run, weights: Weights, active: Array, data: Tree, index: Array, n: Array) -> Array:
    return count_correct(run.network, run.scoring, run.with_frozen(weights), active, data, index, n)


class LearnerProbe:
    """Encoded rows that never change. One that `grows` is padded, so that it seldom recompiles."""

    def __init__(self, rows: Labelled, run: Run, grows: bool):
        self.rows = rows
        self._run = run
        self._grows = grows

    def __len__(self) -> int:
        return len(self.rows.y)

    def with_rows(self, rows: Labelled) -> "LearnerProbe":
        return self if rows is self.rows else LearnerProbe(rows, self._run, self._grows)

    def accuracy(
        self, names: Sequence[str], weights: Weights, active: Array, seen: Array
    ) -> np.ndarray:
        """Return [1 + names] accuracies: on all the classes that are `seen`, and then on each."""
        if not (names and len(self)):
            return np.full(1 + len(names), np.nan)
        units = self.rows.units(names)
        scored = (units >= 0) & np.asarray(seen)[units]
        padded = len(self._x)
        scored_first = np.resize(np.argsort(~scored, kind="stable"), padded)
        index = in_blocks(scored_first, block_size(self._run.network, padded))
        data = self._x, np.resize(units.clip(0), padded)
        active = np.asarray(active) & (np.arange(len(active)) < len(names))
        hits = np.asarray(_count(self._run, weights, active, data, index, np.int32(scored.sum())))
        size = np.bincount(units[scored], minlength=len(names))
        with np.errstate(invalid="ignore"):
            return np.append(hits.sum() / size.sum(), hits[: len(names)] / size)

    def logits(self, names: Sequence[str], trained: Trained) -> tuple[np.ndarray, np.ndarray]:
        """Return [rows, names] logits and [rows] true units. Rows of other classes get 0 and -1."""
        network = self._run.network
        units = self.rows.units(names)
        logits = np.zeros((len(self), len(names)), np.float32)
        with jax.enable_x64(False):
            for index in in_blocks(np.flatnonzero(units >= 0), block_size(network, _BLOCK)):
                block = _logits(network, trained.weights, trained.active, self.rows.x[index])
                logits[index] = np.asarray(block)[:, : len(names)]
        return logits, units

    @functools.cached_property
    def _x(self) -> Array:
        x = self.rows.x
        if self._grows:
            x = np.resize(x, (max(_BLOCK, 1 << (len(x) - 1).bit_length()), *x.shape[1:]))
        return jax.device_put(x)


class Tally(NamedTuple):
    """Counts by class, kept so that batch sizes change no choice. Its field names are stored."""

    arrived: Sequence[int] = ()  # The class's rows so far.
    agreed: Sequence[int] = ()  # Those since the last due one that the served model got right.


def held_out(
    units: np.ndarray, agrees: np.ndarray, tally: Tally, room: np.ndarray
) -> tuple[np.ndarray, Tally]:
    """Mark the [rows] of a batch that go to the probe, and return the tally after it.

    Every fifth row of a class is due, while the probe has `room[classes]`. Wrong labels in the
    probe would vouch for a model that has learnt them, so a due row is taken only if the served
    model `agrees[rows]` with half of the four before it. Asking about the row itself would fill
    the probe with easy rows.
    """
    arrived, agreed = (list(counts) + [0] * (len(room) - len(counts)) for counts in tally)
    held = np.zeros(len(units), bool)
    room = room.copy()
    for row, unit in enumerate(units):
        arrived[unit] += 1
        if arrived[unit] % _EVERY:
            agreed[unit] += int(agrees[row])
        else:
            held[row] = room[unit] > 0 and agreed[unit] >= _EVERY // 2
            room[unit] -= held[row]
            agreed[unit] = 0
    return held, Tally(tuple(arrived), tuple(agreed))
