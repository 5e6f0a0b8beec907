"""What a hook gave back, checked while it is traced, so that the error can name the hook."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl.core.state import Batch, Weights
from jaxcl.errors import InputError
from jaxcl.methods.arguments import Admission, Terms
from jaxcl.methods.base import Part
from jaxcl.methods.task import Task
from jaxcl.streams.stream import Batches
from jaxcl.utils.pytree import Tree, named


def loss(part: Part, value: Any) -> list[Array]:
    if not isinstance(value, Terms) or not all(map(_is_number, vars(value).values())):
        raise _wrong(part, "loss", "Terms(plasticity, stability), each one number", value)
    return [value.plasticity, value.stability]


def log(part: Part, value: Any) -> dict[str, Array]:
    if not isinstance(value, dict) or not all(map(_is_number, value.values())):
        raise _wrong(part, "log", "a dict in which each value is one number", value)
    return {f"{part.name}.{key}": jnp.float32(number) for key, number in value.items()}


def gradients(part: Part, value: Any, given: Tree) -> Terms:
    if not isinstance(value, Terms) or named(value).keys() != named(given).keys():
        raise _wrong(part, "gradients", "Terms of two trees like those that it is given", value)
    return value


def choice(part: Part, value: Any, count: int) -> tuple[Array, Array]:
    if not isinstance(value, tuple | list) or list(map(jnp.shape, value)) != [(count,)] * 2:
        raise _wrong(part, "choose", f"the slots and their mask, each of shape ({count},)", value)
    return value[0], value[1]


def batch(part: Part, value: Any, given: Batch) -> Batch:
    rows = given.y.shape
    if not (
        isinstance(value, Batch)
        and value.x.shape == given.x.shape
        and value.replayed is not None
        and set(_shapes((value.y, value.valid, value.replayed, value.weight)).values()) == {rows}
    ):
        raise _wrong(part, "transform_batch", "batch.replace(...), with the same shapes", value)
    return value


def gradient_and_state(part: Part, value: Any, given: Tree) -> tuple[Tree, Tree]:
    if not (isinstance(value, tuple) and len(value) == 2 and _shapes(value[0]) == _shapes(given)):
        raise _wrong(part, "transform_gradient", "a gradient of the same shapes, and own", value)
    return value


def weights(part: Part, hook: str, value: Any, given: Weights) -> Weights:
    if not (isinstance(value, Weights) and _shapes(given).items() <= _shapes(value).items()):
        raise _wrong(part, hook, "Weights with the shapes of those that it is given", value)
    return value


def admission(part: Part, value: Any, rows: int) -> Admission:
    if not (isinstance(value, Admission) and list(_shapes(value).values()) == [(rows,)]):
        raise _wrong(part, "admit", f"Admission(rank=) or (slots=), of shape ({rows},)", value)
    return value


def rows(part: Part, value: Any, task: Task) -> np.ndarray:
    given = np.asarray(value)
    is_list = given.ndim == 1 and given.size and given.dtype.kind in "iu"
    if not (is_list and 0 <= given.min() <= given.max() < len(task.y)):
        raise _wrong(part, "task_rows", "the numbers of one or more rows of the data", value)
    return given


def batches(part: Part, value: Any, task: Task) -> Batches:
    """A device would silently take the nearest row or slot for one that does not exist."""
    if isinstance(value, Batches):
        tables = jax.tree.leaves(vars(value))
        alike = {np.shape(a) for a in tables} == {(max(1, len(value.index)), task.batch_size)}
        slots_exist = value.slot is None or np.max(value.slot, initial=-1) < len(task.stored)
        if alike and slots_exist and 0 <= np.min(value.index) <= np.max(value.index) < len(task.y):
            index, slot = jax.tree.map(lambda a: a.astype(np.int32), (value.index, value.slot))
            return Batches(index, value.valid.astype(bool), slot)
    wanted = f"Batches of [steps, {task.batch_size}], with rows of the data and slots in use"
    raise _wrong(part, "task_batches", wanted, vars(value) if isinstance(value, Batches) else value)


def _shapes(tree: Tree) -> dict[str, tuple[int, ...]]:
    return {name: jnp.shape(leaf) for name, leaf in named(tree).items()}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "shape", None) == ()


def _wrong(part: Part, hook: str, wanted: str, value: Any) -> InputError:
    shapes = jax.tree.map(lambda a: list(jnp.shape(a)) if hasattr(a, "shape") else a, value)
    gave = "an array" if hasattr(value, "shape") else repr(shapes)[:200]
    return InputError(f"{type(part).__name__}.{hook} must return {wanted}, and gave {gave}.")
