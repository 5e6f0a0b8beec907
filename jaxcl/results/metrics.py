"""The metrics of a finished run, from its trace. NaN means undefined.

a_i(n) is the probe accuracy on task i after update n, and e_i the last update of task i.
"""

from collections.abc import Iterable

import numpy as np

from jaxcl.storage.trace import Trace

NAMES = (
    *("acc", "class_acc", "val_acc", "plasticity", "min_acc", "wc_acc", "class_min_acc", "aaa"),
    *("forgetting", "wf10", "wf100", "wp10", "wp100"),
    *("forgetting_from_best", "forward_transfer", "class_min_acc_inclusive"),
)
LOWER_IS_BETTER = "forgetting", "forgetting_from_best", "wf10", "wf100"
_OF_EVERY_STEP = "wf10", "wf100", "wp10", "wp100"
# From task ends alone these would be other metrics: plasticity, for one, the learning accuracy.
_WITHIN_TASKS = "plasticity", "aaa", "class_min_acc_inclusive"


def compute(trace: Trace) -> dict[str, float]:
    """Compute each metric of `NAMES`, as a fraction."""
    a = trace.accuracy
    test = trace.test_accuracy
    by_class = trace.test_class_accuracy[-1]  # A monitored run may have no test set.
    tasks = range(a.shape[1])
    span = np.diff(trace.step, prepend=0)  # The steps that each evaluation stands for.
    starts = np.searchsorted(trace.task, range(len(tasks) + 1))  # Each task's first evaluation.
    minima = [a[starts[i + 1] :, i].min() for i in tasks[:-1]]
    during = [slice(starts[i], starts[i + 1]) for i in tasks]
    values = {
        "acc": test[-1].mean(),
        "class_acc": np.nanmean(by_class) if np.isfinite(by_class).any() else np.nan,
        "val_acc": a[-1].mean(),
        "plasticity": _mean(np.average(a[during[i], i], weights=span[during[i]]) for i in tasks),
        "min_acc": _mean(minima),
        "wc_acc": _mean([*minima, a[-1, -1]]),
        "class_min_acc": _class_min_acc(trace, starts),
        "class_min_acc_inclusive": _mean(m for m in np.fmin.reduce(trace.class_accuracy) if m == m),
        "aaa": np.average(np.nanmean(a, axis=1), weights=span),
        "forgetting": _mean(test[i, i] - test[-1, i] for i in tasks[:-1]),
        "forgetting_from_best": _mean(test[i:-1, i].max() - test[-1, i] for i in tasks[:-1]),
    }
    if trace.next_accuracy is not None:  # An untrained network is right by chance alone.
        values["forward_transfer"] = _mean(trace.next_accuracy - 1 / len(by_class))
    unmeasured = undefined(np.diff(starts), trace.task_end)
    if "wf10" not in unmeasured:
        series = [a[starts[i] :, i].copy() for i in tasks]
        for window in 10, 100:
            values[f"wf{window}"] = _mean(_largest_drop(s, window) for s in series)
            values[f"wp{window}"] = _mean(_largest_drop(-s, window) for s in series)
    values |= dict.fromkeys(unmeasured, np.nan)
    return {name: float(values.get(name, np.nan)) for name in NAMES}


def undefined(evaluations: np.ndarray, task_end: np.ndarray) -> tuple[str, ...]:
    """Return the metrics that so many `[tasks]` evaluations cannot give."""
    if not sees_within_tasks(evaluations, task_end):
        return *_WITHIN_TASKS, *_OF_EVERY_STEP
    return _OF_EVERY_STEP if evaluations.sum() < task_end[-1] else ()


def sees_within_tasks(evaluations: np.ndarray, task_end: np.ndarray) -> bool:
    """Tell whether at least half of the tasks of several steps were evaluated more than once."""
    seen = evaluations[np.diff(task_end, prepend=0) > 1] > 1
    return bool(2 * seen.sum() >= len(seen))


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


def _class_min_acc(trace: Trace, starts: np.ndarray) -> float:
    by_task = np.minimum.reduceat(trace.class_accuracy, starts[:-1])  # NaN until a class is there.
    introduced = np.isnan(by_task).argmin(axis=0)
    return _mean(
        by_task[task + 1 :, label].min()
        for label, task in enumerate(introduced)
        if task < trace.task[-1] and not np.isnan(by_task[-1, label])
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
