"""Which hooks a method's parts have, and what those ask of the code around the step."""

import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxcl.methods.base import Needs, Part
from jaxcl.methods.method import Method
from jaxcl.methods.teachers import Teacher

HOOKS = [name for name, member in vars(Part).items() if callable(member) and name[0] != "_"]
# Parts were written before the other hooks had their names, and may have helpers of those names.
_RESERVED = "params init choose loss gradients log after_step note end_task".split()  # noqa: SIM905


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
    """Call a hook only on these. In another part, its name may be a field's or a helper's."""
    return [part for part in method.parts if has_hook(type(part), hook)]


def needs_of(part: Part) -> Needs:
    needs = getattr(part, "needs", None)
    return needs if isinstance(needs, Needs) else Needs()


def has_hook(kind: Any, name: str) -> bool:
    """Whether this class of parts overrides the hook. docs/extending.md gives the rule."""
    if getattr(kind, name, None) is vars(Part)[name] or name in kind.__dataclass_fields__:
        return False
    member = inspect.getattr_static(kind, name)
    return name in _RESERVED or (is_method(member) and _is_hook(kind, name, member))


@functools.lru_cache(maxsize=1024)
def _is_hook(kind: type, name: str, member: Any) -> bool:
    usual = vars(Part)[name]
    given, wanted = inspect.signature(member), list(inspect.signature(usual).parameters)
    try:
        given.bind(*wanted)
    except TypeError:
        return False
    return list(given.parameters) == wanted or inherits_hook(kind, name) or not calls(kind, name)


def is_method(member: Any) -> bool:
    """A plain function, or a wrapper of one such as `jax.jit` makes."""
    return not isinstance(member, staticmethod | classmethod) and inspect.isfunction(
        inspect.unwrap(member)
    )


def inherits_hook(kind: type, name: str) -> bool:
    return any(issubclass(base, Part) and has_hook(base, name) for base in kind.__bases__)


def calls(kind: type, name: str) -> bool:
    """Whether the class's other methods read this attribute."""
    members = (m for each in kind.__mro__ for key, m in vars(each).items() if key != name)
    functions = (inspect.unwrap(member) for member in members if callable(member))
    return any(name in _names_in(f.__code__) for f in functions if inspect.isfunction(f))


def _names_in(code: Any) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
