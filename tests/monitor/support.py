"""A made-up run, and a loop that records it. Nothing here needs JAX."""

import re
from pathlib import Path

import numpy as np

import jaxcl

TASKS = [0, 1], [2, 3], [4, 5]
PROBE = np.repeat(np.arange(6), [5, 9, 7, 7, 12, 4])
TEST = np.repeat(np.arange(6), [3, 4, 5, 6, 7, 8])
LENGTH = 12  # Updates in a task.
STEPS = LENGTH * len(TASKS)


def logits(labels, step, seed=0):
    noise = np.random.default_rng([seed, step, len(labels)]).normal(size=(len(labels), 6))
    return noise + 1.5 * np.eye(6)[labels]


def loop(monitor, until=STEPS, seed=0, tasks=TASKS):
    """Go on from the monitor's step, as a restarted loop does."""
    for task in range(monitor.step // LENGTH, len(tasks)):
        monitor.start_task(tasks[task])
        for step in range(monitor.step + 1, (task + 1) * LENGTH + 1):
            if step > until:
                return
            monitor.record(logits(PROBE, step, seed), 1 / step)
        monitor.end_task(TEST, logits(TEST, monitor.step, seed))


def record(folder="work", method="mine", seed=0, tasks=TASKS, **options):
    with jaxcl.Monitor(folder, PROBE, method, seed, **options) as monitor:
        loop(monitor, seed=seed, tasks=tasks)
    return jaxcl.load(folder).trace(method, seed)


def assert_same(a, b):
    np.testing.assert_equal(vars(a), vars(b))


def example(heading):
    page = (Path(__file__).parents[2] / "docs" / "monitor.md").read_text("utf-8")
    return re.search(rf"## {heading}\n\n```python\n(.*?)```", page, re.S)[1]
