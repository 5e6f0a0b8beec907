"""Save a learner as one file, and load it, with room for more classes if need be.

The names in the file's header and of its arrays are a stored format.
"""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxcl.config.fields import as_dict, for_method
from jaxcl.config.restoring import restored, warn_of_edits
from jaxcl.config.schema import Config
from jaxcl.core.state import State
from jaxcl.errors import InputError
from jaxcl.monitor.inputs import as_count
from jaxcl.prepare.blueprint import Blueprint
from jaxcl.prepare.model import GivenWeights
from jaxcl.serving import ledger, readers, update
from jaxcl.serving.exact_head import Fit
from jaxcl.serving.guard import BestHits
from jaxcl.serving.inputs import NO_ROWS, Labelled
from jaxcl.serving.probe import LearnerProbe, Tally
from jaxcl.serving.publishing import LearnerState, Policy, Served
from jaxcl.serving.readers import Reader
from jaxcl.serving.standalone import NO_WEIGHTS, Standalone, first_state, single_run
from jaxcl.serving.update import ModelVersion
from jaxcl.storage import bundles, files, migrations
from jaxcl.storage.description import FORMAT_VERSION
from jaxcl.utils import bounds
from jaxcl.utils.pytree import named

Path = str | os.PathLike[str]

_LEDGER = "key", "unit", "weight"
REMEDY = "Pass config=, with the same code in it."


def save(path: Path, setup: Standalone, policy: Policy, now: LearnerState) -> None:
    place = files.locate(path)
    if files.is_folder(place):
        raise InputError(f"{place} is a folder. Name a file, such as learner.safetensors.")
    files.write(place, packed(setup, policy, now))


def packed(setup: Standalone, policy: Policy, now: LearnerState) -> bytes:
    reader, readers_arrays = readers.stored(setup.reader)
    probe = now.served.probe.rows
    served = None if now.is_published else now.served.version
    about = {
        "config": as_dict(setup.given) | {"format_version": FORMAT_VERSION} | setup.code,
        "blueprint": setup.blueprint.as_json(),
        "class_names": now.latest.class_names,
        **now.latest.tally._asdict(),
        "served": served and {"class_names": served.class_names, **served.tally._asdict()},
        "policy": policy._asdict(),
        "columns": now.columns,
        "reader": reader,
        "label_type": now.label_type,
        "probe_names": probe.names,
        "waiting_names": now.waiting.names,
    }
    arrays = {
        "state": now.state,
        "served": served and served.state,
        "frozen": setup.encoder,
        "shared": setup.run.frozen,
        "probe": probe[:2] if probe.names else None,
        "waiting": now.waiting[:2] if now.waiting.names else None,
        "marks": now.served.best if probe.names else None,
        "keys": {"probe": probe.keys, "waiting": now.waiting.keys},
        "ledger": {"state": _columns(now.latest), "served": served and _columns(served)},
        **readers_arrays,
    }
    return bundles.packed("learner", about, arrays)


def _columns(version: ModelVersion) -> dict[str, np.ndarray]:
    entries = ledger.entries(version.ledger)
    return {name: entries[name] for name in _LEDGER}


def load(
    source: Path | bytes, code: Config | None, classes: int | None
) -> tuple[Standalone, Policy, LearnerState]:
    """Read a learner. `code` has the user's own code, and `classes` makes room for more."""
    path = "the pickle" if isinstance(source, bytes) else source
    if isinstance(source, bytes):
        about, arrays = bundles.unpacked(source, "learner", path)
    else:
        about, arrays = bundles.read(path, "learner")
    reader = readers.restored(about["reader"], arrays)
    stored = about["config"]
    method = stored["methods"][0]
    config = single_run(restored(stored, method, {}, code, REMEDY), method, stored["seeds"][0])
    blueprint = Blueprint.from_json(about["blueprint"], for_method(config, method).model.network)
    wider = widened(blueprint, classes)
    # Look for edits before growing, since the user's code traces differently with more classes.
    setup = _setup(config, blueprint, reader, arrays, path)
    warn_of_edits(stored, setup.code)
    like = jax.eval_shape(first_state, setup.run, setup.example, NO_WEIGHTS)
    grows = wider.classes > blueprint.classes
    if grows:
        setup = _setup(config, wider, reader, arrays, path)

    def version(key: str, header: Mapping[str, Any]) -> ModelVersion:
        state: State | Fit
        if setup.head:
            names = {field: f"{key}-{field}" for field in Fit._fields}
            state = Fit(**{field: arrays[name] for field, name in names.items() if name in arrays})
        else:
            state = bundles.filled({key: like}, arrays, path)[key]
            state = grown(setup, named(state), path) if grows else state
        tally = Tally(*(header[field] for field in Tally._fields))
        entries = (arrays.get(f"ledger-{key}-{name}", np.zeros(0)) for name in _LEDGER)
        own = update.version_of(setup, state, header["class_names"])
        return own._replace(tally=tally, ledger=ledger.with_rows((), *entries))

    policy = Policy(**about["policy"])
    latest = version("state", about)
    published = version("served", about["served"]) if about["served"] else latest
    probe = LearnerProbe(_rows("probe", about, arrays), setup.run, policy.hold_out > 0)
    best = None
    if policy.max_drop is not None:
        best = BestHits(*(arrays.get(f"marks-{k}", np.zeros(0, bool)) for k in BestHits._fields))
    columns = tuple(about["columns"] or ()) or None
    waiting = _rows("waiting", about, arrays)
    served = Served(published, probe, best)
    return setup, policy, LearnerState(latest, served, waiting, columns, about["label_type"])


def widened(blueprint: Blueprint, classes: int | None) -> Blueprint:
    """Give a blueprint `classes` classes, which must be no fewer. None keeps them."""
    if classes is None:
        return blueprint
    classes = as_count(classes, "classes", blueprint.classes, bounds.CELLS)
    return dataclasses.replace(blueprint, classes=classes)


def grown(setup: Standalone, stored: Mapping[str, Any], source: object) -> State:
    """Make a state for `setup` from `stored`, with its further classes as in a new learner.

    No method needs code for this, since each keeps its classes in order along an axis.
    """
    fresh = update.init(setup.run, setup.example, NO_WEIGHTS)
    arrays = {}
    for name, leaf in named(fresh).items():
        old = migrations.stored_leaf(stored, name)
        arrays[name] = old  # `filled` refuses it if it cannot grow.
        if old is not None and old.ndim == leaf.ndim and np.less_equal(old.shape, leaf.shape).all():
            arrays[name] = np.array(leaf, old.dtype)
            arrays[name][tuple(map(slice, old.shape))] = old
    return bundles.filled(fresh, arrays, source)


def _setup(
    config: Config,
    blueprint: Blueprint,
    reader: Reader,
    arrays: Mapping[str, np.ndarray],
    path: Path,
) -> Standalone:
    encoder = blueprint.encoder and blueprint.encoder.weight_shapes
    like = {"frozen": encoder, "shared": blueprint.network.frozen_shapes}
    fixed = bundles.filled(like, arrays, path)
    return Standalone(config, blueprint, GivenWeights(fixed["frozen"], fixed["shared"]), reader)


def _rows(key: str, about: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Labelled:
    names = about[f"{key}_names"]
    if not names:
        return NO_ROWS
    rows = Labelled.of(arrays[f"{key}-0"], arrays[f"{key}-1"], names)
    return rows._replace(keys=arrays.get(f"keys-{key}", rows.keys))
