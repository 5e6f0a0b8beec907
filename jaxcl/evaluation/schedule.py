"""After which steps the probe is evaluated, besides a task's last."""

import numpy as np


def due(
    every: int, dense_steps: int | None, step: np.ndarray, of_task: np.ndarray, passes: int = 1
) -> np.ndarray:
    """Mark the steps after which the probe is evaluated.

    `step` counts from the run's start and `of_task` from its task's, both from 1. `passes` steps
    in a row count as one, and only the last of them can be due.
    """
    is_last = of_task % passes == 0
    step = step // passes
    of_task = of_task // passes
    if dense_steps is None:
        return is_last & (step % every == 0 if every else False)
    # Every step up to d, every second up to 2d, every fourth up to 4d, and so on.
    _, doublings = np.frexp((of_task - 1) // dense_steps)
    return is_last & (of_task % 2**doublings == 0)


def in_words(every: int, dense_steps: int | None, last_pass_only: bool = False) -> str | None:
    """Describe a schedule, or return None if every step is evaluated."""
    one = "mini-batch" if last_pass_only else "step"
    many = "mini-batches" if last_pass_only else "steps"
    if dense_steps is not None:
        return f"ever less often after {one} {dense_steps} of each task"
    if every == 1:
        return "once a mini-batch" if last_pass_only else None
    return f"every {every} {many}" if every else "at task ends only"
