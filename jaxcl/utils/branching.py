"""Control flow that does not stall a GPU.

There the host runs each branch and loop, and must first fetch its condition: the device drains
its queue, and stands idle until the host has filled it again. A CPU and a TPU branch for free.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

import jax
import optax
from jax import Array, lax

from jaxcl.utils.pytree import Tree

_KEPT = contextvars.ContextVar("kept", default=False)


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """Trace every branch as one, for a program that is only read."""
    token = _KEPT.set(True)
    try:
        yield
    finally:
        _KEPT.reset(token)


def stalls() -> bool:
    """Tell whether a traced condition or trip count makes the device wait for the host."""
    return jax.default_backend() == "gpu" and not _KEPT.get()


def cond(condition: Array | bool, work: Callable[[], Tree], otherwise: Callable[[], Tree]) -> Tree:
    """Do as `lax.cond`, for `work` that is cheap or mostly due. A GPU computes both sides."""
    if stalls():
        return optax.tree.where(condition, work(), otherwise())
    return lax.cond(condition, work, otherwise)
