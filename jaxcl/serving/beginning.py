"""What a learner holds before its first call: nothing yet, or what a finished run has learnt."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcl.core.state import State
from jaxcl.data.readers.arrays import ColumnNames
from jaxcl.errors import InputError
from jaxcl.serving import exact_head, saving, update
from jaxcl.serving.exact_head import Fit
from jaxcl.serving.finished import FinishedRun
from jaxcl.serving.inputs import NO_ROWS
from jaxcl.serving.probe import LearnerProbe
from jaxcl.serving.publishing import LearnerState, Served
from jaxcl.serving.standalone import Standalone, single_run
from jaxcl.serving.tables import Table


def untrained(setup: Standalone, columns: ColumnNames) -> LearnerState:
    return _served_as_it_is(setup, _first_state(setup), (), columns)


def from_run(run: FinishedRun, classes: int | None) -> tuple[Standalone, LearnerState]:
    """Take over a run's weights and memory, with room for so many `classes`."""
    if run.config.stream.scenario == "permuted" and len(run.blueprint.shape) == 1:
        raise InputError("The run's memory holds permuted features, which no input is like.")
    config = single_run(run.config, run.record.method, run.record.seed)
    blueprint = saving.widened(run.blueprint, classes or None)
    setup = Standalone(config, blueprint, run.given, run.reader)
    stored = {"task": np.int32(len(run.record.task_end)), **run.state}
    state: Any = saving.grown(setup, stored, "the run's checkpoint")
    if setup.head:
        own = state.parts[setup.head.name]
        state = exact_head.from_run(own, len(run.class_names), int(state.step))
    return setup, _served_as_it_is(setup, state, run.class_names, run.columns)


def _first_state(setup: Standalone) -> State | Fit:
    if not setup.head:
        return update.init(setup.run, setup.example, setup.initial)
    features = math.prod(setup.blueprint.network.input_shape)
    columns = len(setup.reader.columns) if isinstance(setup.reader, Table) else features
    return exact_head.empty(setup.head, features, columns, setup.config.seeds[0])


def _served_as_it_is(
    setup: Standalone, state: State | Fit, names: Sequence[str], columns: ColumnNames
) -> LearnerState:
    version = update.version_of(setup, state, names)
    served = Served(version, LearnerProbe(NO_ROWS, setup.run, grows=False))
    return LearnerState(version, served, NO_ROWS, columns)
