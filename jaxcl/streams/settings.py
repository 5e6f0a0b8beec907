"""The `stream` section of a config."""

import dataclasses
import json
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator

from jaxcl.errors import InputError
from jaxcl.utils import bounds
from jaxcl.utils.bounds import Count, Fraction, PositiveCount, Steps


def _items(value: Any, separator: str = ",") -> list[Any]:
    if isinstance(value, str) and value.startswith("["):
        value = json.loads(value)
    elif isinstance(value, str):
        value = [item.strip() for item in value.split(separator) if item.strip()]
    listed = isinstance(value, Iterable) and not isinstance(value, Mapping | set)
    items = list(value) if listed else []
    if not items:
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
Scenario = Literal["classes", "si_blurry", "domains", "rotated", "permuted", "task_ids", "arrival"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stream:
    """How the data is divided into tasks and mini-batches: the `stream` section of a config.

    A field that the scenario does not use is refused, except `tasks`, which lists and the data's
    own ids overrule. All methods get the same tasks for one seed.

    Attributes:
        tasks: The number of tasks.
        epochs: Epochs per task or, if `online`, passes over each mini-batch.
        first_task_epochs: Epochs of the first task, if they differ from `epochs`.
        batch_size: New examples per step. For AR1*, new and replayed examples together.
        drop_last: Leave out a task's last mini-batch if it is short, unless it is the only one.
        online: Whether the stream is task-free: the learner is told nothing about tasks.
        scenario: What sets one task apart from the next. `"classes"` is class-incremental.
            `"si_blurry"` is too, with blurry tasks of random sizes (Moon et al., 2023).
            `"domains"` (the data's own), `"rotated"` and `"permuted"` are domain-incremental.
            `"task_ids"` follows the data's task ids, and `"arrival"` the order of its examples.
        class_order: `"natural"`, `"shuffled"` (each seed has its own), or a list of classes.
        first_task_classes: The number of classes in a larger first task.
        classes_per_task: The number of classes in each task, as in `(4, 3, 3)`, or one number for
            all. With `first_task_classes`, in the tasks after the first.
        task_classes: The classes of every task, as in `[[0, 1], [2, 3]]` or `"0,1/2,3"`. It takes
            the place of `class_order`, `first_task_classes`, `classes_per_task` and `visits`.
        visits: The number of equal parts in which each class arrives.
        domain_order: `"natural"`, `"shuffled"` or a list of domains.
        rotation: Degrees, anticlockwise, from one `"rotated"` task to the next.
        blur: The share of each task's examples that arrive in the other tasks instead. In
            `"si_blurry"`, the share of the blurry classes' examples that is pooled and dealt back
            to all tasks. It must be set there, and the published value is 0.1.
        disjoint: The share of the classes that `"si_blurry"` keeps within one task each. The
            others are blurry.
        run: Which order of tasks to use, of data that is published in several. CORe50 has ten.
    """

    tasks: Annotated[int, Field(ge=1, le=bounds.TASKS)] = 5
    epochs: Steps = 10
    first_task_epochs: Steps | None = None
    batch_size: PositiveCount = 128
    drop_last: bool = False
    online: bool = False
    scenario: Scenario = "classes"
    class_order: Order = "natural"
    first_task_classes: PositiveCount | None = None
    classes_per_task: Counts | None = None
    task_classes: Lists | None = None
    visits: Annotated[int, Field(ge=1, le=10_000)] = 1
    domain_order: Order = "natural"
    rotation: Annotated[float, Field(ge=-1e6, le=1e6)] = 9.0
    blur: Fraction = 0.0
    disjoint: Annotated[float, Field(ge=0, le=1)] = 0.5
    run: Count = 0

    @property
    def by_domain(self) -> bool:
        """Tell whether each task is a domain."""
        return self.scenario in ("domains", "rotated", "permuted")

    @property
    def given(self) -> bool:
        """Tell whether the data itself says which task each example is in."""
        return self.scenario in ("task_ids", "arrival")

    @property
    def shuffled(self) -> bool:
        """Tell whether each seed has its own order of classes or domains."""
        return self.scenario == "si_blurry" or "shuffled" in (self.class_order, self.domain_order)


_CUTS = "class_order", "first_task_classes", "classes_per_task", "visits"
_USED_BY = {
    **dict.fromkeys((*_CUTS, "task_classes"), ("classes",)),
    "domain_order": ("domains", "rotated", "permuted"),
    "rotation": ("rotated",),
    "run": ("task_ids",),
    "blur": ("classes", "si_blurry", "domains", "rotated", "permuted"),
    "disjoint": ("si_blurry",),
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
        if name in _CUTS and "task_classes" in changed:
            raise InputError(
                f"stream.task_classes leaves nothing for stream.{name} to say. Set one."
            )
    if stream.online and stream.first_task_epochs:
        raise InputError(
            "stream.first_task_epochs needs task boundaries, and an online stream has none. "
            "Set it to None."
        )
