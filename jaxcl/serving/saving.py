"""A learner as one file. The names in its header and of its arrays are a stored format."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxcl.config.fields import as_dict, for_method
from jaxcl.config.restoring import restored, warn_of_edits
from jaxcl.config.schema import Config
from jaxcl.core.state import State
from jaxcl.errors import InputError
from jaxcl.prepare.blueprint import Blueprint
from jaxcl.prepare.given_weights import GivenWeights
from jaxcl.serving import bundles, growing, steps
from jaxcl.serving.examples import NO_ROWS, Labelled
from jaxcl.serving.guard import Marks
from jaxcl.serving.holding_out import Tally
from jaxcl.serving.probe import Probe
from jaxcl.serving.publishing import Now, Policy, Served, Stage
from jaxcl.serving.standalone import NO_WEIGHTS, Standalone, first_state, single_run
from jaxcl.storage import files
from jaxcl.storage.description import FORMAT_VERSION, upgraded
from jaxcl.utils.pytree import named

Path = str | os.PathLike[str]

REMEDY = "Pass config=, with the same code in it."


def save(path: Path, setup: Standalone, policy: Policy, now: Now) -> None:
    if files.is_folder(place := files.locate(path)):
        raise InputError(f"{place} is a folder. Name a file, such as learner.safetensors.")
    probe, served = now.served.probe.rows, None if now.is_published else now.served.stage
    about = {
        "config": as_dict(setup.given) | {"format_version": FORMAT_VERSION} | setup.code,
        "blueprint": setup.blueprint.as_json(),
        "class_names": now.latest.class_names,
        **now.latest.tally._asdict(),
        "served": served and {"class_names": served.class_names, **served.tally._asdict()},
        "policy": policy._asdict(),
        "columns": now.columns,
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
        "marks": now.served.marks if probe.names else None,
    }
    files.write(place, bundles.packed("learner", about, arrays))


def load(path: Path, code: Config | None, classes: int | None) -> tuple[Standalone, Policy, Now]:
    """`code` has the user's own, and `classes` makes room for more."""
    about, arrays = bundles.read(path, "learner")
    stored = upgraded(about["config"])
    (method,), (seed,) = stored["methods"], stored["seeds"]
    config = single_run(restored(stored, method, {}, code, REMEDY), method, seed)
    blueprint = Blueprint.from_json(about["blueprint"], for_method(config, method).model.network)
    wider = growing.widened(blueprint, classes)
    # As it was saved first: the user's code traces differently with more classes.
    setup = _setup(config, blueprint, arrays, path)
    warn_of_edits(stored, setup.code)
    like = jax.eval_shape(first_state, setup.run, setup.example, NO_WEIGHTS)
    if grows := wider.classes > blueprint.classes:
        setup = _setup(config, wider, arrays, path)

    def stage(key: str, header: Mapping[str, Any]) -> Stage:
        state = bundles.filled({key: like}, arrays, path)[key]
        state = growing.grown(setup, named(state), path) if grows else state
        tally = Tally(*(header.get(field, ()) for field in Tally._fields))
        return stage_of(setup, state, header["class_names"])._replace(tally=tally)

    latest, policy = stage("state", about), Policy(**about.get("policy", {}))
    published = stage("served", about["served"]) if about.get("served") else latest
    probe, marks = Probe(_rows("probe", about, arrays), setup.run, policy.hold_out > 0), None
    if policy.max_drop is not None:
        marks = Marks(*(arrays.get(f"marks-{key}", np.zeros(0, bool)) for key in Marks._fields))
    columns = tuple(about.get("columns") or ()) or None
    waiting = _rows("waiting", about, arrays)
    return setup, policy, Now(latest, Served(published, probe, marks), waiting, columns)


def stage_of(setup: Standalone, state: State, names: Sequence[str]) -> Stage:
    """A state that no call has just made, with the model that it serves."""
    state = jax.device_put(state)
    weights, active, _ = steps.outcome(setup.run, state, False)
    return Stage(state, setup.trained(weights, active), tuple(names), Tally())


def _setup(
    config: Config, blueprint: Blueprint, arrays: Mapping[str, np.ndarray], path: Path
) -> Standalone:
    encoder = blueprint.encoder and blueprint.encoder.weight_shapes
    like = {"frozen": encoder, "shared": blueprint.network.frozen_shapes}
    fixed = bundles.filled(like, arrays, path)
    return Standalone(config, blueprint, GivenWeights(fixed["frozen"], fixed["shared"]))


def _rows(key: str, about: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Labelled:
    names = about.get(f"{key}_names")
    return Labelled(arrays[f"{key}-0"], arrays[f"{key}-1"], tuple(names)) if names else NO_ROWS
