"""The metrics of a finished run, from its trace. NaN means undefined.

a_i(n) is the probe accuracy on task i after update n, and e_i the last update of task i.
"""

from collections.abc import Iterable

import numpy as np

from jaxcl.results import dips
from jaxcl.storage.trace import Record, Trace

NAMES = (
    *("acc", "class_acc", "val_acc", "plasticity", "min_acc", "wc_acc", "class_min_acc", "aaa"),
    *("forgetting", "wf10", "wf100", "wp10", "wp100"),
    *("forgetting_from_best", "forward_transfer", "class_min_acc_inclusive"),
    *("dip_depth", "dip_lasting"),
)
ON_THE_TEST_SET = "acc", "class_acc", "forgetting", "forgetting_from_best", "forward_transfer"
OF_SCORES = "final_score", "dip_depth", "dip_lasting"  # For a run that has another metric.
COSTS = "train_flops", "seconds", "parameters"
LOWER_IS_BETTER = "forgetting", "forgetting_from_best", "wf10", "wf100", "dip_depth", "dip_lasting"
# Each windowed metric's length, and the sign that makes a drop of what it looks for.
_WINDOWS = {"wf10": (10, 1), "wf100": (100, 1), "wp10": (10, -1), "wp100": (100, -1)}
_LONGEST_WINDOW = 100
# From task ends alone these would be other metrics: plasticity, for one, the learning accuracy.
_WITHIN_TASKS = "plasticity", "aaa", "class_min_acc_inclusive", "dip_depth"


def compute(blocks: Iterable[Trace]) -> dict[str, float]:
    """Compute each metric of `NAMES`, as a fraction.

    `blocks` are the run's trace, or consecutive stretches of its evaluations. Only one is held at a
    time, since 100,000 steps on 1,000 classes would take gigabytes.
    """
    blocks = iter(blocks)
    trace = next(blocks)
    seen = _Summary(trace)
    for trace in blocks:
        seen.add(trace)
    step, own, average = map(np.concatenate, zip(*seen.curves, strict=True))
    last = trace.accuracy[-1]
    test = trace.test_accuracy
    by_class = trace.test_class_accuracy[-1]  # A monitored run may have no test set.
    old_tasks = range(len(last) - 1)
    span = np.diff(step, prepend=0)  # The steps that each evaluation stands for.
    ends = np.searchsorted(step, trace.task_end, "right")
    during = np.split(np.arange(len(step)), ends[:-1])
    minima = [seen.lowest[i + 1 :, i].min() for i in old_tasks]
    before = own[ends[:-1] - 1]
    values = {
        "acc": test[-1].mean(),
        "class_acc": np.nanmean(by_class) if np.isfinite(by_class).any() else np.nan,
        "val_acc": last.mean(),
        "plasticity": _mean(np.average(own[rows], weights=span[rows]) for rows in during),
        "min_acc": _mean(minima),
        "wc_acc": _mean([*minima, last[-1]]),
        "class_min_acc": _class_min_acc(seen.class_lowest),
        "class_min_acc_inclusive": _mean(m for m in np.fmin.reduce(seen.class_lowest) if m == m),
        "dip_depth": _mean(before - minima),
        "dip_lasting": _mean(before - last[:-1]),
        "aaa": np.average(average, weights=span),
        "forgetting": _mean(test[i, i] - test[-1, i] for i in old_tasks),
        "forgetting_from_best": _mean(test[i:-1, i].max() - test[-1, i] for i in old_tasks),
        **{name: _mean(drops) for name, drops in zip(_WINDOWS, seen.drops, strict=True)},
    }
    if trace.next_accuracy is not None:  # An untrained network is right by chance alone.
        values["forward_transfer"] = _mean(trace.next_accuracy - 1 / len(by_class))
    values |= dict.fromkeys(undefined(np.diff(ends, prepend=0), trace.task_end), np.nan)
    return {name: float(values.get(name, np.nan)) for name in NAMES}


def of_scores(record: Record, model: str) -> dict[str, float]:
    """Compute each metric of `OF_SCORES`, in the run's own unit."""
    domains = dips.by_domain(record, model)
    return {
        "final_score": _mean(own.last for own in domains.values()),
        "dip_depth": _mean(own.dip.depth for own in dips.at_risk(domains)),
        "dip_lasting": _mean(own.dip.lasting for own in dips.at_risk(domains)),
    }


def of_any_run(record: Record) -> dict[str, float]:
    """Return its `COSTS`, and the mean of each scalar that its parts log, where that is defined."""
    logged = zip(record.scalar_names, record.scalars.T, strict=True)
    means = {name: _mean(values[values == values].astype(float)) for name, values in logged}
    return means | {name: getattr(record, name) for name in COSTS}


class _Summary:
    """What the metrics need of the evaluations so far."""

    def __init__(self, first: Trace):
        tasks = len(first.task_end)
        # While each task was trained: the lowest accuracy on each task, and on each class.
        self.lowest = np.full((tasks, tasks), np.nan)
        self.class_lowest = np.full((tasks, first.class_accuracy.shape[1]), np.nan)
        self.drops = np.zeros((len(_WINDOWS), tasks))
        # For each block: its steps, the accuracy on the current task, and the mean over tasks.
        self.curves: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._recent = np.zeros((0, tasks))  # A window may reach back into these.
        self.add(first)

    def add(self, block: Trace) -> None:
        a = block.accuracy
        self.curves.append((block.step, a[np.arange(len(a)), block.task], np.nanmean(a, axis=1)))
        present, starts = np.unique(block.task, return_index=True)
        for table, values in (self.lowest, a), (self.class_lowest, block.class_accuracy):
            table[present] = np.fmin(table[present], np.minimum.reduceat(values, starts))
        for task in range(present[-1] + 1):
            series = np.concatenate([self._recent[:, task], a[:, task]])
            series = series[~np.isnan(series)]
            found = [_largest_drop(sign * series, window) for window, sign in _WINDOWS.values()]
            self.drops[:, task] = np.maximum(self.drops[:, task], found)
        self._recent = np.vstack([self._recent, a[-_LONGEST_WINDOW:]])[-_LONGEST_WINDOW:]


def undefined(evaluations: np.ndarray, task_end: np.ndarray) -> tuple[str, ...]:
    """Return the metrics that so many `[tasks]` evaluations cannot give."""
    if not dips.sees_within_tasks(evaluations, task_end):
        return *_WITHIN_TASKS, *_WINDOWS
    return tuple(_WINDOWS) if evaluations.sum() < task_end[-1] else ()


def at_chance(class_accuracy: np.ndarray, answers: int = 1) -> bool:
    """Tell whether `[classes]` accuracies are hardly above those of a model that ignores its input.

    Such a model, as one whose units have died, gets as many classes right as it has `answers`: one,
    or one for each task if it is told the task. The margin is narrow, since a model that only
    forgets may be right on no more than its last two classes.
    """
    scored = class_accuracy[np.isfinite(class_accuracy)]
    if len(scored) <= answers:
        return False
    chance = answers / len(scored)
    return bool(scored.mean() <= chance + min(chance / 3, 0.05))


def _mean(values: Iterable[float]) -> float:
    listed = list(values)
    return float(np.mean(listed)) if listed else np.nan


def _class_min_acc(by_task: np.ndarray) -> float:
    """Take `[tasks, classes]` lowest accuracies, which are NaN until a class is there."""
    introduced = np.isnan(by_task).argmin(axis=0)
    return _mean(
        by_task[task + 1 :, label].min()
        for label, task in enumerate(introduced)
        if task < len(by_task) - 1 and not np.isnan(by_task[-1, label])
    )


def _largest_drop(series: np.ndarray, window: int) -> float:
    """Return max(0, a(p) − a(q)) over p < q among any `window` consecutive evaluations."""
    highest = series.copy()  # Of the `reach` evaluations up to each.
    reach = 1
    while reach < window:
        lag = min(reach, window - reach)
        highest[lag:] = np.maximum(highest[lag:], highest[:-lag])
        reach += lag
    return (highest - series).max()
