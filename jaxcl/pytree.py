"""Frozen dataclasses that JAX can trace, and the bounds that their fields may declare."""

import dataclasses
from typing import Annotated, Any, Self, dataclass_transform

import jax
from pydantic import Field

Tree = Any

Count = Annotated[int, Field(ge=0, lt=2**31)]
PositiveCount = Annotated[int, Field(ge=1, lt=2**31)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Momentum = Annotated[float, Field(ge=0, lt=1)]


def size_in_bytes(tree: Tree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Declare a field that shapes the compiled program, and so is not a leaf."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field, static))
class Node:
    """Subclasses are frozen dataclasses and pytrees.

    Every field that is not `static` is traced, so a float can change, or differ between the runs
    of one program, without a new compilation.
    """

    def __init_subclass__(cls, kw_only: bool = False) -> None:
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, kw_only=kw_only)(cls))

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]
