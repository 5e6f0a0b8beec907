"""The typed experiment. The annotations carry the bounds that `checks` holds each value to."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from jaxcl.errors import unknown
from jaxcl.methods.base import Method
from jaxcl.methods.recipes import BUILT_IN
from jaxcl.optimizer import Optimizer
from jaxcl.pytree import Count, Positive, PositiveCount


@dataclasses.dataclass(frozen=True, kw_only=True)
class Data:
    source: str = "digits"
    train_per_class: PositiveCount | None = None  # Keep the first so many of each class.
    classes: Annotated[int, Field(ge=2)] | None = None  # Keep the first so many classes.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stream:
    tasks: PositiveCount = 5
    epochs: PositiveCount = 10  # Per task; online, passes over each mini-batch.
    batch_size: PositiveCount = 128  # New rows per step.
    online: bool = False  # Boundary-free: the learner is told nothing about tasks.
    class_order: Literal["natural", "shuffled"] = "natural"  # Shuffled: each seed has its own.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model:
    name: str = "mlp"
    width: Annotated[int, Field(ge=1, le=2**16)] | None = None  # Units, or first-stage channels.
    mask_unseen: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class Memory:
    size: Count = 1000
    batch_size: PositiveCount | None = None  # Replayed rows per step. None follows the stream's.
    policy: Literal["class_balanced", "reservoir"] = "class_balanced"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluation:
    every: Count = 1  # Task ends are always evaluated; 0 leaves only those.
    ema: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Compute:
    dtype: Literal["float32", "bfloat16"] = "float32"
    # JAX's names. Only "highest" means the same arithmetic on CPU, GPU and TPU.
    matmul_precision: Literal["highest", "high", "default"] = "highest"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Checkpoint:
    every_seconds: Positive = 600.0


@dataclasses.dataclass(frozen=True)
class Axis:
    """One dimension of a sweep's grid. Several fields on one axis vary together.

    Axis({"optimizer.learning_rate": (0.01, 0.1)}, methods=("er",))
    Axis({"memory.size": (500, 1000), "stream.batch_size": (32, 64)})
    """

    values: Mapping[str, Sequence[Any]]
    methods: Sequence[str] | None = dataclasses.field(default=None, kw_only=True)  # None is all.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """An experiment. Each of `methods` is run with each of `seeds`, at each point of `sweep`."""

    data: Data = Data()
    stream: Stream = Stream()
    model: Model = Model()
    memory: Memory = Memory()
    optimizer: Optimizer = Optimizer()
    evaluation: Evaluation = Evaluation()
    compute: Compute = Compute()
    checkpoint: Checkpoint = Checkpoint()
    seeds: tuple[Count, ...] = (0,)
    methods: tuple[str, ...] = ("er", "er_ed")
    # Methods of the experiment's own, and built-in ones with other settings.
    recipes: Mapping[str, Method] = dataclasses.field(default_factory=dict)
    sweep: Sequence[Axis] = ()


def method_named(recipes: Mapping[str, Method], name: str) -> Method:
    if name in recipes:
        return recipes[name]
    if name in BUILT_IN:
        return BUILT_IN[name]()
    raise unknown("method", name, {**BUILT_IN, **recipes})
