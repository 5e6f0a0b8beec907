"""The typed experiment. The annotations carry the bounds that `checks` holds each value to."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from jaxcl.core.augmentation import Augmentation
from jaxcl.core.optimizer import Optimizer
from jaxcl.data.settings import Data
from jaxcl.errors import unknown
from jaxcl.methods.method import Method
from jaxcl.methods.recipes import BUILT_IN
from jaxcl.streams.cells import ProbeSource
from jaxcl.streams.settings import Stream
from jaxcl.utils.bounds import Ceiling, Count, PositiveCount


def _path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model:
    name: str = "mlp"
    width: Annotated[int, Field(ge=1, le=2**16)] | None = None  # Units, or first-stage channels.
    mask_unseen: bool = True
    weights: Annotated[str, BeforeValidator(_path), Field(min_length=1)] | None = None
    latent_layer: Count | None = None  # The last frozen one. Its output is cached and replayed.
    network: Callable[..., Any] | None = None  # Builds a Flax module of the user's own.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Memory:
    size: Count = 1000
    batch_size: PositiveCount | None = None  # Replayed rows per step. None follows the stream's.
    policy: Literal["class_balanced", "reservoir"] = "class_balanced"
    dtype: Literal["float32", "bfloat16", "uint8"] = "float32"  # Of inputs that are floats.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluation:
    every: Count = 1  # Task ends are always evaluated; 0 leaves only those.
    dense_steps: PositiveCount | None = None  # Of each task. After them the gaps keep doubling.
    ema: bool = False
    task_incremental: bool = False  # Predict among the classes of an example's own task.
    probe_per_class: PositiveCount | None = None  # None is 5% of a class, and at least 20.
    probe: ProbeSource = "held_out"
    test_every: Count = 1  # Tasks between evaluations of the test set. The last always has one.
    gradients: bool = False  # Record the plasticity and stability gradients' norms and cosine.
    logits: bool = False  # Record histograms of old and new classes' logits at task ends.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Compute:
    dtype: Literal["float32", "bfloat16"] = "float32"
    # JAX's names. Only "highest" means the same arithmetic on CPU, GPU and TPU.
    matmul_precision: Literal["highest", "high", "default"] = "highest"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Checkpoint:
    every_seconds: Ceiling = 600.0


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
    augmentation: Augmentation = Augmentation()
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
