"""What stays fixed while a learner trains: its settings, and the keys that its seed gives."""

import enum
import zlib
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl.core.augmentation import Augmentation
from jaxcl.core.optimizer import Optimizer
from jaxcl.core.quantization import Quantization
from jaxcl.evaluation.accuracy import Scoring
from jaxcl.methods.base import Method, Part
from jaxcl.models.network import Network
from jaxcl.utils.pytree import Node, static


class Run(Node):
    """Runs that differ only in leaves share a program."""

    seed: Array | int
    method: Method
    optimizer: Optimizer
    network: Network = static()
    memory_size: int = static()
    replay_rows: int = static()  # At most `memory_size`. With 0 there is no memory.
    class_balanced: bool = static(default=True)
    online: bool = static(default=False)
    mask_unseen: bool = static(default=True)
    evaluate_ema: bool = static(default=False)
    log_gradients: bool = static(default=False)
    augmentation: Augmentation = static(default=Augmentation())
    scoring: Scoring = Scoring()
    quantization: Quantization = static(default=Quantization())
    version: Hashable = static(default=None)  # Of all the user's code in it.

    @property
    def counts_tasks(self) -> bool:
        varies = self.optimizer.later_learning_rate is not None or self.optimizer.reset == "once"
        return not self.online and (varies or self.method.uses("start_task", "admit"))

    @property
    def stores_each_step(self) -> bool:
        return self.online or self.method.stores_each_step

    @property
    def stored_rows(self) -> int:
        """The slots of the memory, if there is one."""
        return self.memory_size if self.replay_rows else 0

    @property
    def models(self) -> tuple[str, ...]:
        """Those that are evaluated."""
        return ("ema",) if self.method.serve_ema else ("student", "ema")[: 1 + self.evaluate_ema]


class Purpose(enum.IntEnum):
    WEIGHTS = 0
    DRAW = 1
    OFFER = 2
    AUGMENT = 3
    DROPOUT = 4
    SETUP = 5
    HOOKS = 6
    NOISE = 7


def key_for(seed: Array | int, purpose: Purpose, step: Array | int | None = 0) -> Array:
    """No key is carried along, so resuming is exact and methods agree on their random choices."""
    words = jnp.array([purpose, seed], jnp.uint32)
    key = jax.random.wrap_key_data(words, impl="threefry2x32")
    return key if step is None else jax.random.fold_in(key, step)


def key_of(part: Part, key: Array) -> Array:
    """By its name, so that adding a part changes no other's random numbers."""
    return jax.random.fold_in(key, zlib.crc32(part.name.encode()) >> 1)
