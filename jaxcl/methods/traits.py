"""Which hooks a method's parts have, and what those ask of the code around the step."""

import dataclasses
import inspect
from typing import NamedTuple

from jaxcl.methods.base import Needs, Part
from jaxcl.methods.method import Method
from jaxcl.methods.teachers import Teacher

HOOKS = [name for name, member in vars(Part).items() if callable(member) and name[0] != "_"]


class Traits(NamedTuple):
    needs_boundaries: bool
    counts_tasks: bool
    stores_tasks: bool  # With each example in the memory.
    stores_each_step: bool
    starts_tasks: bool
    plans_tasks: bool  # On the host, so its steps are not the stream's.
    chooses_rows: bool
    composes_batches: bool
    chooses_replay: bool
    admits: bool  # It has its own rule for what the memory keeps.
    reads_whole_tasks: bool
    needs_all_data: bool
    changes_inputs: bool
    changes_evaluated: bool  # The weights that are evaluated are not the stored ones.
    changes_at_task_end: bool  # A task's last evaluation must wait for its end.
    splits_gradient: bool
    distils: bool
    logs: bool
    fits_heads: bool
    memory_passes: int  # For each evaluation.


def traits_of(method: Method) -> Traits:
    def uses(*hooks: str) -> bool:
        return any(parts_with(method, hook) for hook in hooks)

    needs, plans = list(map(needs_of, method.parts)), uses("task_rows", "task_batches")
    task_ids, each_step = any(n.task_ids for n in needs), method.store_early or uses("note")
    given_tasks = parts_with(method, "end_task") + (
        [] if each_step else parts_with(method, "admit")
    )
    declared = task_ids or any(n.boundaries for n in needs)
    return Traits(
        needs_boundaries=declared or plans or uses("start_task", "end_task"),
        counts_tasks=task_ids or uses("start_task", "admit"),
        stores_tasks=task_ids,
        stores_each_step=each_step,
        starts_tasks=uses("start_task"),
        plans_tasks=plans,
        chooses_rows=uses("task_rows"),
        composes_batches=uses("task_batches"),
        chooses_replay=uses("choose"),
        admits=uses("admit"),
        reads_whole_tasks=any(needs_of(part).inputs for part in given_tasks),
        needs_all_data=any(n.all_data for n in needs),
        changes_inputs=uses("transform_batch"),
        changes_evaluated=uses("eval_weights"),
        changes_at_task_end=uses("end_task", "eval_weights"),
        splits_gradient=uses("gradients"),
        distils=type(method.teacher) is not Teacher,
        logs=uses("log"),
        fits_heads=any(n.state_per_model for n in needs),
        memory_passes=sum(n.memory_pass for n in needs),
    )


def parts_with(method: Method, hook: str) -> list[Part]:
    """Return the parts to call this hook on."""
    return [part for part in method.parts if has_hook(part, hook)]


def has_hook(part: Part, hook: str) -> bool:
    """Tell whether the part overrides the hook. A field of that name is a hyperparameter."""
    overrides = inspect.getattr_static(part, hook) is not getattr(Part, hook)
    return overrides and all(field.name != hook for field in dataclasses.fields(type(part)))


def needs_of(part: Part) -> Needs:
    needs = getattr(part, "needs", None)
    return needs if isinstance(needs, Needs) else Needs()
