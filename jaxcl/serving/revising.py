"""Take back what a model has learnt: some rows, a class, or the line between two classes."""

import dataclasses
import warnings

import jax
import numpy as np

from jaxcl.core.replay_buffer import ReplayBuffer
from jaxcl.core.state import State
from jaxcl.errors import InputError
from jaxcl.methods.method import parts_with
from jaxcl.serving import exact_head, ledger, update
from jaxcl.serving.exact_head import Fit
from jaxcl.serving.inputs import NO_ROWS, Labelled, units_of
from jaxcl.serving.probe import LearnerProbe, Tally
from jaxcl.serving.publishing import LearnerState
from jaxcl.serving.standalone import NO_WEIGHTS, Standalone, first_state
from jaxcl.serving.update import ModelVersion

_SAME_ROW = 0.02  # Of its length. A stored row may have been rounded to bytes.


def forget(setup: Standalone, now: LearnerState, rows: Labelled) -> LearnerState:
    """Take rows out of the latest model, the served one and the probe."""
    before = now.latest
    latest = _without_rows(setup, before, rows)
    held = np.intersect1d(rows.keys, ledger.held_out(before.ledger))

    def of_version(own: ModelVersion) -> ModelVersion:
        return latest if own is before else _without_those_it_has(setup, own, rows, latest)

    now = now.revised(of_version, lambda own: own.without(held))
    units = units_of(rows.names, latest.class_names)
    for name, unit in zip(rows.names, units, strict=True):
        if setup.head and unit >= 0 and not latest.state.seen[unit]:
            now = forget_class(setup, now, name, keeps_probe=True)
    return now


def forget_class(
    setup: Standalone, now: LearnerState, name: str, keeps_probe: bool = False
) -> LearnerState:
    def of_version(own: ModelVersion) -> ModelVersion:
        return _without_class(setup, own, name) if name in own.class_names else own

    return now.revised(of_version, lambda rows: rows.only((rows.units([name]) < 0) | keeps_probe))


def rename(setup: Standalone, now: LearnerState, old: str, new: str) -> LearnerState:
    if new in now.latest.class_names and not now.is_published:
        raise InputError("Call publish() or rollback() before two classes are merged.")

    def of_version(own: ModelVersion) -> ModelVersion:
        return _merged(setup, own, old, new) if old in own.class_names else own

    return now.revised(of_version, lambda rows: rows.renamed(old, new))


def _without_rows(setup: Standalone, version: ModelVersion, rows: Labelled) -> ModelVersion:
    if not len(rows.y):
        return version
    state = version.state
    units = rows.units(version.class_names)
    if isinstance(state, Fit):
        entries, weights = ledger.without_rows(version.ledger, rows.keys, units)
        state = exact_head.removed(state, setup.head_features(rows.x), units, weights)
        return update.with_state(setup, version._replace(ledger=entries), state)
    _require_gradients(setup, "forget rows")
    found = np.zeros(0, bool)
    if state.memory is not None:
        found = _stored_copies(setup, state.memory, rows.x, units)
        state = state.replace(memory=_without_slots(state.memory, found))
    _warn_of_weights(setup, f"{found.sum():,} rows were dropped from the memory")
    return update.with_state(setup, version, state)


def _without_those_it_has(
    setup: Standalone, version: ModelVersion, rows: Labelled, later: ModelVersion
) -> ModelVersion:
    """Take out of an earlier version those of the rows that a `later` one has just lost."""
    if setup.head:
        units = rows.units(later.class_names)
        rows = rows.only(ledger.surplus(version.ledger, later.ledger, rows.keys, units))
    return _without_rows(setup, version, rows)


def _without_class(setup: Standalone, version: ModelVersion, name: str) -> ModelVersion:
    if parts_with(setup.run.method, "loss"):
        _warn_of_weights(setup, f"{name!r} is no longer predicted or replayed")
    return _without_unit(setup, version, version.class_names.index(name), -1)


def _merged(setup: Standalone, version: ModelVersion, old: str, new: str) -> ModelVersion:
    """Give the rows of the class `old` to `new`, which need not exist yet."""
    names = version.class_names
    if new not in names:
        return version._replace(class_names=tuple(new if name == old else name for name in names))
    unit = names.index(old)
    into = names.index(new)
    state = version.state
    if isinstance(state, Fit):
        version = version._replace(state=exact_head.merged(state, unit, into))
        return _without_unit(setup, version, unit, into)
    _require_gradients(setup, "merge classes")
    if state.memory is None:
        raise InputError(f"{setup.name} has no memory, from which to learn the merged class.")
    x, y = _stored(setup, state.memory)
    version = _without_unit(setup, version, unit, into)
    if not (y == unit).any():
        return version
    rows = Labelled.of(x[y == unit], np.zeros((y == unit).sum(), np.int32), (new,))
    run = setup.run.replace(online=not setup.run.traits.needs_boundaries)
    return update.learn(setup, run, version, rows, LearnerProbe(NO_ROWS, run, False))[0]


def _without_unit(setup: Standalone, version: ModelVersion, unit: int, into: int) -> ModelVersion:
    """Delete a unit, so that the later ones move up. The ledger's rows go `into` another, or -1."""
    names = version.class_names
    units = np.arange(len(names)) - (np.arange(len(names)) > unit)
    units[unit] = -1 if into < 0 else units[into]
    version = version._replace(
        class_names=names[:unit] + names[unit + 1 :],
        tally=Tally(*((*counts[:unit], *counts[unit + 1 :]) for counts in version.tally)),
        ledger=ledger.renumbered(version.ledger, units),
    )
    if isinstance(version.state, Fit):
        return update.with_state(setup, version, exact_head.without(version.state, unit))
    return update.with_state(setup, version, _state_without(setup, version.state, unit))


def _state_without(setup: Standalone, state: State, unit: int) -> State:
    """Cut a unit out of each array's axis of classes, and append one as a new learner has it.

    No method needs code for this, since that axis is the one that grows with the classes.
    """
    network = dataclasses.replace(setup.blueprint, classes=setup.blueprint.classes + 1).network
    wider = jax.eval_shape(
        first_state, setup.run.replace(network=network), setup.example, NO_WEIGHTS
    )
    fresh = update.init(setup.run, setup.example, NO_WEIGHTS)

    def cut(leaf: np.ndarray, new: np.ndarray, grown: jax.ShapeDtypeStruct) -> np.ndarray:
        for axis in np.flatnonzero(np.subtract(grown.shape, leaf.shape) == 1):
            leaf = np.concatenate([np.delete(leaf, unit, axis), np.take(new, [unit], axis)], axis)
        return leaf

    state = jax.tree.map(cut, *jax.device_get((state, fresh)), wider)
    if state.memory is None:
        return state
    memory = _without_slots(state.memory, state.memory.rows["y"][: state.memory.size] == unit)
    y, group = (own - (own > unit) for own in (memory.rows["y"], memory.group))
    return state.replace(memory=memory.replace(rows=memory.rows | {"y": y}, group=group))


def _stored(setup: Standalone, memory: ReplayBuffer) -> tuple[np.ndarray, np.ndarray]:
    x = setup.run.quantization.unpack(memory.rows["x"])
    return np.asarray(x)[: memory.size], np.asarray(memory.rows["y"])[: memory.size]


def _stored_copies(
    setup: Standalone, memory: ReplayBuffer, x: np.ndarray, units: np.ndarray
) -> np.ndarray:
    """Mark the [slots] in use that hold one of these rows."""
    stored, y = _stored(setup, memory)
    network = setup.run.network
    is_exact = setup.run.quantization.dtype == "float32" and setup.encoder is None
    stored, x = (((a - network.mean) / network.std).reshape(len(a), -1) for a in (stored, x))
    found = np.zeros(len(y), bool)
    for row, unit in zip(x, units, strict=True):
        limit = (1e-5 if is_exact else _SAME_ROW) * np.linalg.norm(row)
        found[y == unit] |= np.linalg.norm(stored[y == unit] - row, axis=1) <= limit
    return found


def _without_slots(memory: ReplayBuffer, dropped: np.ndarray) -> ReplayBuffer:
    """Move the other rows to the front, and blank the rest, so that no file keeps them."""
    kept = np.flatnonzero(~dropped)

    def compact(stored: jax.Array) -> np.ndarray:
        rows = np.zeros(stored.shape, stored.dtype)
        rows[: len(kept)] = np.asarray(stored)[kept]
        return rows

    rows, group, priority = jax.tree.map(compact, (memory.rows, memory.group, memory.priority))
    return ReplayBuffer(rows, group, priority, np.int32(len(kept)))  # type: ignore[arg-type]


def _require_gradients(setup: Standalone, what: str) -> None:
    if not parts_with(setup.run.method, "loss"):
        raise InputError(f"{setup.name} cannot {what}. random_lda can, exactly.")


def _warn_of_weights(setup: Standalone, done: str) -> None:
    warnings.warn(
        f"{done}, but the weights that {setup.name} trained still remember. Only random_lda "
        "forgets exactly.",
        stacklevel=1,
    )
