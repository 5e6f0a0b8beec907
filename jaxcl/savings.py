"""Passes of the network that a run can do without, where they outweigh compiling more.

Only the config and the layout decide, so a resumed run rounds as an undisturbed one does.
"""

from typing import NamedTuple

import jax
import numpy as np

from jaxcl.augmentation import Augmentation
from jaxcl.constants import Run
from jaxcl.pytree import size_in_bytes
from jaxcl.run_axis import Layout
from jaxcl.streams.stream import Stream
from jaxcl.teachers import Snapshot

# Multiplications that a saving must spare: some ten seconds of a CPU's work.
_WORTHWHILE = {"cpu": 5e11, "other": 1e13}
_LARGEST_TABLE = 2**28  # Bytes.


class Savings(NamedTuple):
    skip_padding: bool  # Leave out the replay rows while the memory is empty.
    tabulate_teacher: bool  # Pass it once over a task and the memory, and keep its outputs.


def of(run: Run, stream: Stream, layout: Layout) -> Savings:
    # Vectorised runs would take both sides of a branch, and could not make their tables in turn.
    if run.stores_each_step or run.method.uses("keep", "batches") or layout.block > 1:
        return Savings(False, False)
    least = _WORTHWHILE.get(jax.default_backend(), _WORTHWHILE["other"])
    steps = np.diff(stream.task_end, prepend=0) * run.method.repeats
    padded = int(steps[0]) * run.replay_rows * 3  # A backward pass is two forward ones.
    repeated = int(steps[1:].sum()) * (stream.batch_size + run.replay_rows)
    repeated -= (stream.tasks - 1) * table_rows(run, stream)
    fixed = type(run.method.teacher) is Snapshot and run.augmentation == Augmentation()
    fits = table_rows(run, stream) * size_in_bytes(run.network.output_shapes) <= _LARGEST_TABLE
    cost = run.network.multiplications
    return Savings(padded * cost > least, fixed and fits and repeated * cost > least)


def table_rows(run: Run, stream: Stream) -> int:
    """The teacher's table has the memory's slots, and then the rows of a task."""
    return run.stored_rows + stream.largest_task
