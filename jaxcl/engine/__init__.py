"""One run as pure functions of its state."""

from jaxcl.engine.training_step import (
    Info,
    active_classes,
    end_task,
    evaluated,
    init,
    remember,
    served,
    start_task,
    step,
    stored_row,
    teacher_output,
)

__all__ = [
    "Info",
    "active_classes",
    "end_task",
    "evaluated",
    "init",
    "remember",
    "served",
    "start_task",
    "step",
    "stored_row",
    "teacher_output",
]
