"""The typed experiment. The annotations carry the bounds that `checks` holds each value to."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from jaxcl.core.augmentation import Augmentation
from jaxcl.core.optimizer import Optimizer
from jaxcl.data.settings import Data
from jaxcl.errors import unknown
from jaxcl.methods.method import Method
from jaxcl.methods.recipes import BUILT_IN
from jaxcl.models.settings import Model
from jaxcl.streams.cells import ProbeSource
from jaxcl.streams.settings import Stream
from jaxcl.utils.bounds import Ceiling, Count, PositiveCount


@dataclasses.dataclass(frozen=True, kw_only=True)
class Memory:
    """The replay buffer.

    Attributes:
        size: Its capacity, in examples. 0 turns replay off.
        batch_size: Replayed examples per step. None follows `stream.batch_size`.
        policy: Whether each class gets an equal share, or all examples an equal chance.
        dtype: How inputs that are floats are stored.
        per_class: Keep this many examples of each class, in place of `size` in all.
    """

    size: Count = 1000
    batch_size: PositiveCount | None = None
    policy: Literal["class_balanced", "reservoir"] = "class_balanced"
    dtype: Literal["float32", "bfloat16", "uint8"] = "float32"
    per_class: PositiveCount | None = None

    def capacity(self, classes: int) -> int:
        """Return the most examples that the buffer holds, of data with so many classes."""
        return self.per_class * classes if self.per_class else self.size


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluation:
    """When and how the model is scored. The probe is the validation set.

    Attributes:
        every: Steps between evaluations of the probe. Task ends always have one; 0 leaves those.
        dense_steps: Evaluate so many steps of each task, and after them keep doubling the gaps.
        last_pass_only: Evaluate a mini-batch only after its last pass or repeat. `every` and
            `dense_steps` then count mini-batches.
        ema: Also evaluate the exponential moving average of the weights.
        task_incremental: Predict only among the classes of an example's own task.
        probe_per_class: The probe's examples of each class. None is 5%, and at least 20.
        probe: Where the probe comes from.
        test_every: Tasks between evaluations of the test set. The last always has one.
        gradients: Record the norms of the plasticity and stability gradients, and their cosine.
        logits: Record histograms of old and new classes' logits at task ends.
        loss: Record the probe's cross-entropy too, whenever its accuracy is.
    """

    every: Count = 1
    dense_steps: PositiveCount | None = None
    last_pass_only: bool = False
    ema: bool = False
    task_incremental: bool = False
    probe_per_class: PositiveCount | None = None
    probe: ProbeSource = "held_out"
    test_every: Count = 1
    gradients: bool = False
    logits: bool = False
    loss: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Compute:
    """The arithmetic.

    Attributes:
        dtype: Of the network's passes: "float32" or "bfloat16". What is stored stays float32.
        matmul_precision: "default" is what the device is built for: TensorFloat-32 on a GPU, and
            bfloat16 products on a TPU. "highest" is float32 on all, and "high" lies between. A
            CPU ignores it. Closed-form heads and Muon always have "highest".
        exact_encoder: Compute cached latents and features in float32 at "highest" all the same.
    """

    dtype: Literal["float32", "bfloat16"] = "float32"
    matmul_precision: Literal["highest", "high", "default"] = "default"
    exact_encoder: bool = False


def is_exact(dtype: str, devices: Iterable[str]) -> bool:
    """Tell whether this `Compute.dtype` on such devices leaves its other fields without effect."""
    return dtype == "float32" and set(devices) == {"cpu"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """Saving for a resumption.

    Attributes:
        every_seconds: The time between checkpoints.
    """

    every_seconds: Ceiling = 600.0


@dataclasses.dataclass(frozen=True)
class Axis:
    """One dimension of a sweep's grid. Several fields on one axis vary together.

        Axis({"optimizer.learning_rate": (0.01, 0.1)}, methods=("er",))
        Axis({"memory.size": (500, 1000), "stream.batch_size": (32, 64)})

    Attributes:
        values: The values of each field, by its path.
        methods: Those that it applies to. None is all.
    """

    values: Mapping[str, Sequence[Any]]
    methods: Sequence[str] | None = dataclasses.field(default=None, kw_only=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """An experiment. Each of `methods` is run with each of `seeds`, at each point of `sweep`.

    Its other fields are the sections, each of the class of its name.

    Attributes:
        seeds: One for each run.
        methods: Names: built-in ones, or those of `recipes`.
        recipes: Methods of the experiment's own, and built-in ones with other settings.
        sweep: The axes of a grid.
    """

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
    recipes: Mapping[str, Method] = dataclasses.field(default_factory=dict)
    sweep: Sequence[Axis] = ()


def method_named(recipes: Mapping[str, Method], name: str) -> Method:
    """Look a method up among a config's recipes, and then among the built-in ones."""
    if name in recipes:
        return recipes[name]
    if name in BUILT_IN:
        return BUILT_IN[name]()
    raise unknown("method", name, {**BUILT_IN, **recipes})
