"""What a hook gave back, checked while it is traced, so that the error can name the hook."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl.errors import InputError
from jaxcl.methods.arguments import Terms
from jaxcl.methods.base import Part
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


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "shape", None) == ()


def _wrong(part: Part, hook: str, wanted: str, value: Any) -> InputError:
    shapes = jax.tree.map(lambda a: list(jnp.shape(a)) if hasattr(a, "shape") else a, value)
    gave = "an array" if hasattr(value, "shape") else repr(shapes)[:200]
    return InputError(f"{type(part).__name__}.{hook} must return {wanted}, and gave {gave}.")
