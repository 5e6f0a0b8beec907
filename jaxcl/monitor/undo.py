"""Undo whatever a block of PyTorch code does to an object, and to all that the object holds.

A deep copy would not do: it fails on generators and on tensors with a gradient's history, and a
layer's hooks would go on writing to the original.
"""

import collections
import contextlib
import functools
import random
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
import torch

from jaxcl.errors import InputError

Restore = Callable[[], object]

# Their objects are shared with other threads, so putting them back would damage them.
_SHARED = {"asyncio", "concurrent", "logging", "multiprocessing", "queue", "threading"}


@contextlib.contextmanager
def undone(root: Any, leave: tuple[type, ...]) -> Iterator[None]:
    """Put back `root`'s attributes, containers and arrays, at any depth. Skip types to `leave`."""
    held = _reachable(root, leave)
    restores = [restore for each in held for restore in _save(each)]
    try:
        for each in held:
            if isinstance(each, dict):
                _guard_iterators(each)
        yield
    finally:
        for restore in restores:
            restore()


@contextlib.contextmanager
def same_random_numbers(device: torch.device) -> Iterator[None]:
    """Put the global generators back. Even a DataLoader that does not shuffle draws a number."""
    python = random.getstate()
    numpy = np.random.get_state()
    on_cpu = device.type == "cpu"
    try:
        with torch.random.fork_rng(
            [] if on_cpu else [device], device_type="cuda" if on_cpu else device.type
        ):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _reachable(root: Any, leave: tuple[type, ...]) -> list[Any]:
    found: dict[int, Any] = {}
    waiting = [root]
    while waiting:
        each = waiting.pop()
        if id(each) in found or _is_left(type(each), leave):  # type: ignore[arg-type]
            continue
        found[id(each)] = each
        if isinstance(each, dict):
            waiting += each.values()
        elif isinstance(each, (list, tuple, set, collections.deque)):
            waiting += each
        if type(each).__dictoffset__:
            waiting.append(vars(each))
    return list(found.values())


@functools.lru_cache(maxsize=1024)
def _is_left(kind: type, leave: tuple[type, ...]) -> bool:
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    # Not `issubclass`, which some of Avalanche's protocols refuse.
    left = {int, float, str, types.NoneType, type, types.ModuleType, *leave}
    writes = hasattr(kind, "flush") and hasattr(kind, "close")  # A file, or a logger's writer.
    return writes or bool(packages & _SHARED or left.intersection(kind.__mro__))


def _save(thing: Any) -> Iterator[Restore]:
    """Yield what puts back the thing itself. What it holds is saved apart."""
    if isinstance(thing, (torch.nn.Module, torch.nn.Parameter)):  # A lazy one changes its class.
        yield functools.partial(object.__setattr__, thing, "__class__", type(thing))
    if isinstance(thing, dict):
        yield _save_dict(thing)
    elif isinstance(thing, (list, set, collections.deque)):
        yield _save_items(thing)
    elif isinstance(thing, torch.Tensor) and thing.layout == torch.strided and not thing.is_meta:
        yield _save_tensor(thing)
    elif isinstance(thing, np.ndarray) and thing.flags.writeable and type(thing) is np.ndarray:
        yield functools.partial(np.copyto, thing, thing.copy())
    elif isinstance(thing, (torch.Generator, np.random.RandomState)):
        yield functools.partial(thing.set_state, thing.get_state())
    elif isinstance(thing, np.random.Generator):
        yield functools.partial(setattr, thing.bit_generator, "state", thing.bit_generator.state)
    elif type(thing) is random.Random:
        yield functools.partial(thing.setstate, thing.getstate())


def _save_dict(mapping: dict[Any, Any]) -> Restore:
    before = dict(mapping)

    def restore() -> None:
        if _differ(mapping, before) or _differ(mapping.values(), before.values()):
            mapping.clear()
            mapping.update(before)

    return restore


def _save_items(items: Any) -> Restore:
    before = list(items)

    def restore() -> None:
        if _differ(items, before):
            items.clear()
            (items.update if isinstance(items, set) else items.extend)(before)

    return restore


def _save_tensor(tensor: torch.Tensor) -> Restore:
    data = tensor.data  # Writing to this does not invalidate a graph that the tensor is in.
    values = data.clone()
    gradient = tensor.grad if tensor.is_leaf else None
    trained = tensor.requires_grad

    def restore() -> None:
        if not torch.equal(data, values):
            data.copy_(values)
        tensor.data = data
        if tensor.is_leaf:
            tensor.requires_grad = trained
            tensor.grad = gradient

    return restore


def _differ(now: Any, before: Any) -> bool:
    return list(map(id, now)) != list(map(id, before))


def _guard_iterators(mapping: dict[Any, Any]) -> None:
    for name, value in mapping.items():
        if hasattr(type(value), "__next__") and not _is_left(type(value), ()):  # type: ignore[arg-type]
            mapping[name] = _Guard(name)


class _Guard:
    """Stands in for an iterator, which could not be wound back."""

    def __init__(self, name: Any):
        self._name = name

    def __iter__(self) -> "_Guard":
        return self

    def __next__(self) -> NoReturn:
        raise InputError(
            f"This strategy cannot be monitored: its evaluation draws from the iterator "
            f"{self._name!r}, and so would change its training."
        )
