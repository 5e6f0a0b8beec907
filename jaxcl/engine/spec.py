"""What stays fixed while a learner trains: its method, network, settings and random keys."""

import enum
import functools
import zlib
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl.core.augmentation import Augmentation
from jaxcl.core.optimizer import Optimizer
from jaxcl.core.replay_buffer import Quantization
from jaxcl.core.state import FrozenParams, State, Weights
from jaxcl.evaluation.accuracy import Scoring
from jaxcl.methods.base import Part
from jaxcl.methods.method import Method, Traits
from jaxcl.models.network import Network
from jaxcl.utils import code_version
from jaxcl.utils.pytree import Node, static

Function = TypeVar("Function", bound=Callable[..., Any])


class Run(Node):
    """One method with one seed. Runs that differ only in leaves share a program."""

    seed: Array | int
    method: Method
    optimizer: Optimizer
    network: Network = static()
    memory_size: int = static()
    replay_rows: int = static()  # At most `memory_size`. With 0 there is no memory.
    class_balanced: bool = static(default=True)
    per_class: int | None = static(default=None)  # The most stored examples of one class.
    online: bool = static(default=False)
    mask_unseen: bool = static(default=True)
    evaluate_ema: bool = static(default=False)
    log_gradients: bool = static(default=False)
    augmentation: Augmentation = static(default=Augmentation())
    scoring: Scoring = Scoring()
    quantization: Quantization = static(default=Quantization())
    frozen: FrozenParams | None = None  # Of `network`. It is set only where the run is trained.
    version: Hashable = static(default=None)  # Of all the user's code in it.

    @functools.cached_property
    def traits(self) -> Traits:
        return Traits(self.method)

    @property
    def counts_tasks(self) -> bool:
        varies = self.optimizer.later_learning_rate is not None or self.optimizer.reset == "once"
        return not self.online and (varies or self.traits.counts_tasks)

    @property
    def stores_each_step(self) -> bool:
        return self.online or self.traits.stores_each_step

    @property
    def stored_rows(self) -> int:
        """Count the slots of the memory, which are 0 if nothing is replayed."""
        return self.memory_size if self.replay_rows else 0

    @property
    def models(self) -> tuple[str, ...]:
        """Name the fields of `State` that are evaluated."""
        if self.method.serve_ema:
            return ("ema",)
        return ("student", "ema") if self.evaluate_ema else ("student",)

    def with_frozen(self, weights: Weights) -> Weights:
        """Add the frozen parameters, without which the network cannot be called."""
        return weights.replace(frozen=self.frozen)

    def active_classes(self, state: State) -> Array:
        """Mark the units of the head, [classes], that take part in training and prediction."""
        return state.seen if self.mask_unseen else state.seen | True


def in_its_scope(function: Function) -> Function:
    """Give the hooks that `function` calls the run's precision, and its code's version."""

    @functools.wraps(function)
    def wrapped(run: Run, /, *args: Any, **kwargs: Any) -> Any:
        with code_version.scope(run.version), jax.default_matmul_precision(run.network.precision):
            return function(run, *args, **kwargs)

    return cast(Function, wrapped)


class KeyPurpose(enum.IntEnum):
    WEIGHTS = 0
    DRAW = 1
    OFFER = 2
    AUGMENT = 3
    DROPOUT = 4
    SETUP = 5
    HOOKS = 6
    NOISE = 7


def key_for(seed: Array | int, purpose: KeyPurpose, step: Array | int | None = 0) -> Array:
    """Derive a random key. None is carried along, so resuming is exact.

    Keys do not depend on the method, so all methods agree on their random choices.
    """
    words = jnp.array([purpose, seed], jnp.uint32)
    key = jax.random.wrap_key_data(words, impl="threefry2x32")
    return key if step is None else jax.random.fold_in(key, step)


def key_of(part: Part, key: Array) -> Array:
    """Derive a part's key from its name, so that adding a part changes no other's numbers."""
    return jax.random.fold_in(key, zlib.crc32(part.name.encode()) >> 1)
