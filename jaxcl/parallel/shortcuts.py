"""Passes of the network that a run can do without, where they outweigh compiling more.

Only the config and the layout decide, so a resumed run rounds as an undisturbed one does.
"""

from typing import NamedTuple

import jax
import numpy as np

from jaxcl.core.augmentation import Augmentation
from jaxcl.engine.spec import Run
from jaxcl.parallel.sharding import Layout
from jaxcl.streams.stream import Stream
from jaxcl.utils.pytree import size_in_bytes

# Multiplications that a saving must spare: some ten seconds of a CPU's work.
_WORTHWHILE = {"cpu": 5e11, "other": 1e13}
_LARGEST_TABLE = 2**28  # Bytes.


class Shortcuts(NamedTuple):
    skip_padding: bool  # Leave out the replay rows while the memory is empty.
    tabulate_teacher: bool  # Pass it once over a task and the memory, and keep its outputs.


def choose(run: Run, stream: Stream, layout: Layout) -> Shortcuts:
    # Vectorised runs would take both sides of a branch, and could not make their tables in turn.
    if run.stores_each_step or run.traits.plans_tasks or layout.block > 1:
        return Shortcuts(False, False)
    least = _WORTHWHILE.get(jax.default_backend(), _WORTHWHILE["other"])
    steps = np.diff(stream.task_end, prepend=0) * run.method.repeats
    padded = int(steps[0]) * run.replay_rows * 3  # A backward pass is two forward ones.
    repeated = int(steps[1:].sum()) * (stream.batch_size + run.replay_rows)
    repeated -= (stream.tasks - 1) * table_rows(run, stream)
    same_inputs = run.augmentation == Augmentation() and not run.traits.changes_inputs
    fixed = same_inputs and vars(type(run.method.teacher)).get("is_fixed_within_a_task", False)
    fits = table_rows(run, stream) * size_in_bytes(run.network.output_shapes) <= _LARGEST_TABLE
    cost = run.network.multiplications
    return Shortcuts(padded * cost > least, fixed and fits and repeated * cost > least)


def table_rows(run: Run, stream: Stream) -> int:
    """The teacher's table has the memory's slots, and then the rows of a task."""
    return run.stored_rows + stream.largest_task
