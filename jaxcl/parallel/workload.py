"""Estimate what an experiment's steps cost, for the time left and for a dry run."""

from collections.abc import Sequence

import numpy as np

from jaxcl.engine.batch_plan import BatchPlan
from jaxcl.parallel import shortcuts
from jaxcl.parallel.shortcuts import Shortcuts
from jaxcl.prepare.experiment import Experiment


class Workload:
    """The costs of training and of evaluating, in forward passes of a row."""

    def __init__(self, experiment: Experiment, vectorised: bool = False):
        plan = experiment.batch_plan()
        training = _training(experiment, plan, shortcuts.choose(experiment, vectorised))
        by_step = np.stack([training, _evaluation(experiment, plan)], axis=1)
        self._so_far = np.cumsum(np.vstack([(0, 0), by_step]), axis=0)

    def left(self, starts: Sequence[int] = (0,), stop: int | None = None) -> np.ndarray:
        """Sum the `[2]` costs over runs that have made `starts` steps, and go on to step `stop`."""
        so_far = self._so_far[: None if stop is None else stop + 1]
        return (so_far[-1] - so_far.take(np.array(starts, int), axis=0, mode="clip")).sum(0)


def _training(experiment: Experiment, plan: BatchPlan, taken: Shortcuts) -> np.ndarray:
    run = experiment.spec
    stream = experiment.stream
    in_first_task = np.arange(plan.task_end[-1]) < plan.task_end[0]
    replayed = 0 if run.traits.composes_batches else run.replay_rows
    rows = stream.batch_size + np.where(in_first_task & taken.skip_padding, 0, replayed)
    backward_passes = 1 + (run.traits.splits_gradient or run.log_gradients)
    cost = rows * (1.0 + 2 * backward_passes)  # A backward pass is two forward ones.
    if taken.tabulate_teacher:
        cost[plan.task_end[:-1]] += run.stored_rows + stream.largest_task
    elif run.traits.distils:
        cost += rows * (run.online | ~in_first_task)
    return cost


def _evaluation(experiment: Experiment, plan: BatchPlan) -> np.ndarray:
    run = experiment.spec
    rows = experiment.probe_rows(plan).astype(float)
    rows += (rows > 0) * run.memory_size * run.traits.memory_passes
    rows[plan.task_end - 1] += plan.stream.started @ plan.stream.test_size * experiment.tested
    return rows * len(run.models)
