"""Pytrees: naming and merging their leaves, and frozen dataclasses that JAX can trace."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, Self, dataclass_transform

import jax
import jax.numpy as jnp
from jax.tree_util import GetAttrKey, keystr

Tree = Any

SECOND = ".ema"  # Ends the key of what a part keeps for the second of two evaluated models.


def size_in_bytes(tree: Tree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def named(tree: Tree, separator: str = "-") -> dict[str, Any]:
    """Return the leaves by the names that they are stored under."""
    leaves = jax.tree.leaves_with_path(tree)
    return {keystr(path, simple=True, separator=separator): leaf for path, leaf in leaves}


def dotted(tree: Tree) -> dict[str, Any]:
    """Return the leaves by the names that a config and a file of weights give them."""
    return named(tree, ".")


def merged(tree: Tree, other: Tree) -> Tree:
    """Merge nested dicts. Where both have a leaf, `other` wins."""
    if not (isinstance(tree, dict) and isinstance(other, dict)):
        return other
    return tree | {key: merged(tree.get(key), child) for key, child in other.items()}


def layers_in(params: Tree, prefix: str = "") -> Iterator[tuple[str, Tree]]:
    """Yield the stored name and the parameters of each layer that has a kernel."""
    for key, child in params.items():
        if isinstance(child, dict) and "kernel" in child:
            yield f"{prefix}{key}", child
        elif isinstance(child, dict):
            yield from layers_in(child, f"{prefix}{key}-")


def all_finite(tree: Tree) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def static(*, default: Any = dataclasses.MISSING, kw_only: Any = dataclasses.MISSING) -> Any:
    """Declare a field that shapes the compiled program, and so is not a leaf."""
    return dataclasses.field(default=default, kw_only=kw_only, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field, static))
class Node:
    """Subclasses are frozen dataclasses and pytrees.

    Every field that is not `static` is traced, so a float can change, or differ between the runs
    of one program, without a new compilation.
    """

    def __init_subclass__(cls, kw_only: bool = False) -> None:
        _register(dataclasses.dataclass(frozen=True, kw_only=kw_only)(cls))

    def replace(self, **changes: Any) -> Self:
        """Return a copy with these fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


def _register(cls: type[Any]) -> None:
    """Register a dataclass as a pytree whose structure includes the class.

    `jax.tree_util.register_dataclass` holds two classes with the same fields to be equal. Whenever
    their hashes met in its cache, `jit` would then run one method's program for another.
    """
    fields = dataclasses.fields(cls)
    fixed = [field.name for field in fields if field.metadata.get("static")]
    traced = [field.name for field in fields if field.name not in fixed]
    keys = [GetAttrKey(name) for name in traced]

    def flatten(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(node, n) for n in traced], (cls, *(getattr(node, n) for n in fixed))

    def flatten_with_keys(node: Any) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        children, structure = flatten(node)
        return list(zip(keys, children, strict=True)), structure

    def unflatten(structure: tuple[Any, ...], children: Iterable[Any]) -> Any:
        return cls(**dict(zip(fixed + traced, [*structure[1:], *children], strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
