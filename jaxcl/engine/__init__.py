"""One run as pure functions of its state. No method is named here."""

from jaxcl.engine.lifecycle import end_task, evaluated, first_weights, init, start_task
from jaxcl.engine.training_step import Info, step

__all__ = ["Info", "end_task", "evaluated", "first_weights", "init", "start_task", "step"]
