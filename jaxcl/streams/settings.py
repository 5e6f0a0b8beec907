"""The `stream` section of a config."""

import dataclasses
import json
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator

from jaxcl.errors import InputError
from jaxcl.utils import limits
from jaxcl.utils.bounds import Count, Fraction, PositiveCount, Steps


def _items(value: Any, separator: str = ",") -> list[Any]:
    if isinstance(value, str) and value.startswith("["):
        value = json.loads(value)
    elif isinstance(value, str):
        value = [item.strip() for item in value.split(separator) if item.strip()]
    listed = isinstance(value, Iterable) and not isinstance(value, Mapping | set)
    if not (items := list(value) if listed else []):
        raise ValueError("it should be a list, and not empty")
    return items


def _names(value: Any) -> tuple[str, ...]:
    items = _items(value)
    if not all(isinstance(item, str | numbers.Integral) for item in items):
        raise ValueError("it should list names or whole numbers")
    return tuple(map(str, items))


def _order(value: Any) -> str | tuple[str, ...]:
    if not isinstance(value, str) or "," in value:
        return _names(value)
    if value not in ("natural", "shuffled"):
        raise ValueError("it should be 'natural', 'shuffled' or a list such as 3,1,2")
    return value


def _counts(value: Any) -> list[Any]:
    return [value] if isinstance(value, int) else _items(value)


def _tasks(value: Any) -> tuple[tuple[str, ...], ...]:
    return tuple(map(_names, _items(value, "/")))


Order = Annotated[str | Sequence[str | int], PlainValidator(_order)]
Lists = Annotated[str | Sequence[Sequence[str | int]], PlainValidator(_tasks)]
Counts = Annotated[tuple[PositiveCount, ...], BeforeValidator(_counts)]
Scenario = Literal["classes", "domains", "rotated", "permuted", "task_ids", "arrival"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stream:
    tasks: Annotated[int, Field(ge=1, le=limits.TASKS)] = 5
    epochs: Steps = 10  # Per task; online, passes over each mini-batch.
    first_task_epochs: Steps | None = None  # None is `epochs`.
    batch_size: PositiveCount = 128  # New rows per step.
    online: bool = False  # Boundary-free: the learner is told nothing about tasks.
    scenario: Scenario = "classes"  # What sets one task apart from the next.
    class_order: Order = "natural"  # Shuffled: each seed has its own.
    first_task_classes: PositiveCount | None = None
    classes_per_task: Counts | None = None  # For each task, or one for all; after any first.
    task_classes: Lists | None = None  # Each task's classes, in place of all the above.
    visits: Annotated[int, Field(ge=1, le=10_000)] = 1  # Parts in which each class arrives.
    domain_order: Order = "natural"
    rotation: Annotated[float, Field(ge=-1e6, le=1e6)] = 9.0  # Degrees from task to task.
    blur: Fraction = 0.0  # The share of each task's rows that arrive in the other tasks.
    run: Count = 0  # Of data that is published in several orders, as CORe50 is in ten.

    @property
    def by_domain(self) -> bool:
        return self.scenario in ("domains", "rotated", "permuted")

    @property
    def given(self) -> bool:
        """Whether the data says which task each row is in."""
        return self.scenario in ("task_ids", "arrival")

    @property
    def shuffled(self) -> bool:
        return "shuffled" in (self.class_order, self.domain_order)


_CUTS = "class_order", "first_task_classes", "classes_per_task", "visits"
_USED_BY = {
    **dict.fromkeys((*_CUTS, "task_classes"), ("classes",)),
    "domain_order": ("domains", "rotated", "permuted"),
    "rotation": ("rotated",),
    "run": ("task_ids",),
    "blur": ("classes", "domains", "rotated", "permuted"),
}


def check(stream: Stream) -> None:
    """Refuse a setting that would do nothing."""
    changed = [name for name in _USED_BY if getattr(stream, name) != getattr(Stream(), name)]
    for name in changed:
        if stream.scenario not in _USED_BY[name]:
            raise InputError(
                f"stream.{name} is for stream.scenario={' or '.join(_USED_BY[name])}, "
                f"and the scenario is {stream.scenario}."
            )
    if stream.online and stream.first_task_epochs:
        raise InputError(
            "stream.first_task_epochs needs task boundaries, and an online stream has none. "
            "Set it to None."
        )
    for other in _CUTS:
        if "task_classes" in changed and other in changed:
            raise InputError(
                f"stream.task_classes leaves nothing for stream.{other} to say. Set one."
            )
