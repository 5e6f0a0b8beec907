"""After which steps the probe is evaluated, besides a task's last. No method or seed has a say."""

import numpy as np


def due(every: int, dense_steps: int | None, step: np.ndarray, of_task: np.ndarray) -> np.ndarray:
    """`step` counts from the run's start and `of_task` from its task's, both from 1."""
    if dense_steps is None:
        return step % every == 0 if every else np.zeros(step.shape, bool)
    # Every step up to d, every second up to 2d, every fourth up to 4d, and so on.
    _, doublings = np.frexp((of_task - 1) // dense_steps)
    return of_task % 2**doublings == 0


def in_words(every: int, dense_steps: int | None) -> str | None:
    """None for every step."""
    if dense_steps is not None:
        return f"ever less often after step {dense_steps} of each task"
    return {0: "at task ends only", 1: None}.get(every, f"every {every} steps")
