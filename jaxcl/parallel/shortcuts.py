"""Passes of the network that a run can do without, where they outweigh compiling more.

Only the config and the layout decide, so a resumed run rounds as an undisturbed one does.
"""

import functools
from typing import NamedTuple

import jax
import numpy as np

from jaxcl.core.augmentation import Augmentation
from jaxcl.core.state import Output, State
from jaxcl.engine.spec import Run
from jaxcl.parallel import compiled
from jaxcl.parallel.compiled import RowNumbers
from jaxcl.parallel.feeding import DeviceData
from jaxcl.prepare.experiment import Experiment
from jaxcl.utils import branching
from jaxcl.utils.pytree import size_in_bytes

# Multiplications that a saving must spare: some ten seconds of a CPU's work.
_WORTHWHILE = {"cpu": 5e11, "other": 1e13}
_LARGEST_TABLE = 2**28  # Bytes.


class Shortcuts(NamedTuple):
    skip_padding: bool  # Leave out the replay rows while the memory is empty.
    tabulate_teacher: bool  # Pass it once over a task and the memory, and keep its outputs.


def choose(experiment: Experiment, vectorised: bool) -> Shortcuts:
    run = experiment.spec
    stream = experiment.stream
    # Vectorised runs would take both sides of a branch, and could not make their tables in turn.
    if run.stores_each_step or run.traits.plans_tasks or vectorised:
        return Shortcuts(False, False)
    least = _WORTHWHILE.get(jax.default_backend(), _WORTHWHILE["other"])
    steps = np.diff(stream.task_end, prepend=0) * run.method.repeats
    table_rows = run.stored_rows + stream.largest_task
    padded = int(steps[0]) * run.replay_rows * 3  # A backward pass is two forward ones.
    repeated = int(steps[1:].sum()) * (stream.batch_size + run.replay_rows)
    repeated -= (stream.tasks - 1) * table_rows
    same_inputs = run.augmentation == Augmentation() and not run.traits.changes_inputs
    fixed = same_inputs and vars(type(run.method.teacher)).get("is_fixed_within_a_task", False)
    fits = table_rows * size_in_bytes(run.network.output_shapes) <= _LARGEST_TABLE
    cost = run.network.multiplications
    skips = padded * cost > least and not branching.stalls()
    return Shortcuts(skips, fixed and fits and repeated * cost > least)


def tabulate_teacher(
    device_data: DeviceData, runs: Run, states: State, rows: RowNumbers, table: Output | None
) -> Output:
    """Return `table[width, rows, ...]`, with the live runs' teachers passed over `rows` anew.

    The table follows from the state, so no checkpoint has it: a resumed run makes it again.
    """
    layout = device_data.layout

    def join(*pieces: np.ndarray) -> np.ndarray:
        whole = np.concatenate(pieces, axis=1)[:, : rows.index.shape[1]]
        return whole.reshape(layout.width, -1, whole.shape[-1])

    pieces = device_data.pieces("train", rows)
    outputs = [jax.device_get(compiled.teach(layout, runs, states, *piece)) for piece in pieces]
    new = jax.tree.map(join, *outputs)
    if table is not None:
        new = jax.tree.map(functools.partial(np.where, rows.live[:, None, None]), new, table)
    return layout.put(new)
