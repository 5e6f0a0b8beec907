"""`--select`: choose each method's hyperparameters on the probe (the validation set).

The best of many settings is partly the luckiest, so it is rerun on fresh seeds, which have no such
bias.
"""

import itertools
from collections.abc import Collection
from typing import Any

import numpy as np

from jaxcl.errors import InputError, unknown
from jaxcl.prepare.experiment import Experiment, ResolvedRun
from jaxcl.prepare.sweep import Sweep
from jaxcl.results import metrics
from jaxcl.results.results import Results

_NEED_TWO_TASKS = "min_acc", "class_min_acc", "dip_depth", "dip_lasting"
_FIRST_FRESH_SEED = 1000


def check(sweep: Sweep, metric: str) -> None:
    allowed = [name for name in metrics.NAMES if name not in metrics.ON_THE_TEST_SET]
    if metric in metrics.ON_THE_TEST_SET:
        raise InputError(
            f"--select cannot use {metric}, which is measured on the test set. "
            f"Choose a probe metric: {', '.join(allowed)}."
        )
    if metric not in allowed:
        raise unknown("probe metric", metric, allowed)
    if len(sweep.experiments) == len(sweep.config.methods):
        raise InputError("--select has nothing to choose from. Add a --sweep over some field.")
    for experiment in sweep.experiments:
        if experiment.config.evaluation.probe == "test":
            raise InputError(
                "--select would choose on the test set, since evaluation.probe is test. Set it to "
                "held_out or, on CORe50, to last_group."
            )
        plan = experiment.batch_plan(sweep.config.seeds[-1])
        starts = np.append(0, plan.task_end[:-1])
        evaluations = np.add.reduceat(np.sign(experiment.probe_rows(plan)), starts)
        if metric in metrics.undefined(evaluations, plan.task_end):
            raise InputError(
                f"--select {metric} needs evaluation.every=1, and no dense_steps or last_pass_only."
            )
        if metric in _NEED_TWO_TASKS and len(plan.task_end) == 1:
            raise InputError(f"--select {metric} needs two tasks or more.")


def choose(
    sweep: Sweep, results: Results, metric: str
) -> tuple[dict[str, Any], list[ResolvedRun]] | None:
    """Choose each method's best setting, by its first model's mean over seeds.

    A setting that diverged on any seed is out. A tie goes to the earlier in the grid. Returns the
    entry `selected` of `config.json` and the runs on fresh seeds, or None until all have ended.
    """
    records = {record.id: record for record in results._records if record.status != "unfinished"}
    if not records.keys() >= set(sweep.runs):
        return None
    seeds = fresh_seeds(results.config["seeds"], len(sweep.config.seeds))
    selected: dict[str, Any] = {}
    winners: dict[str, Experiment] = {}
    ranks: dict[str, tuple[bool, float]] = {}
    for experiment, runs in itertools.groupby(sweep.runs, sweep.experiment):
        method = experiment.method
        by_seed = [records[run] for run in runs]
        if any(record.status != "done" for record in by_seed):
            continue
        score = results._score(by_seed, metric)
        rank = results._rank(by_seed, metric)
        if not np.isnan(score) and (method not in ranks or rank > ranks[method]):
            ranks[method] = rank
            selected[method] = {"metric": metric, "score": score, "seeds": seeds}
            selected[method]["setting"] = results._setting(by_seed[0])
            winners[method] = experiment
    return selected, [ResolvedRun(winner, seed) for winner in winners.values() for seed in seeds]


def fresh_seeds(used: Collection[int], count: int) -> list[int]:
    taken = set(used)
    free = (seed for seed in itertools.count(_FIRST_FRESH_SEED) if seed not in taken)
    return list(itertools.islice(free, count))
