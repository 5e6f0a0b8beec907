"""Get an Avalanche strategy's predictions from its own `eval`, and undo all else that this does.

A deep copy of the strategy would not do: it fails on generators and on tensors with a gradient's
history, and a layer's hooks would go on writing to the original.
"""

import collections
import contextlib
import copy
import functools
import itertools
import random
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from avalanche.benchmarks import CLExperience, CLScenario, CLStream
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.training.plugins import EvaluationPlugin
from torch.utils.data import DataLoader, Dataset

from jaxcl.errors import InputError
from jaxcl.monitor.avalanche import AvalanchePlugin
from jaxcl.monitor.generators import same_random_numbers

Restore = Callable[[], object]

_RECORDERS = EvaluationPlugin, AvalanchePlugin
_DATA = CLScenario, CLStream, CLExperience, AvalancheDataset, Dataset, DataLoader
_LEFT_ALONE = {int, float, str, types.NoneType, type, types.ModuleType, *_DATA, *_RECORDERS}
# Their objects are shared with other threads, so putting them back would damage them.
_SHARED = {"asyncio", "concurrent", "logging", "multiprocessing", "queue", "threading"}


def predict(
    strategy: Any, experiences: Sequence[Any], batches: list[list[Any]] | None = None
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each experience's [rows] true and predicted labels, as Avalanche's accuracy sees them.

    `batches` keeps each experience's mini-batches, so that the next call need not load them.
    """
    listener = _Listener(batches)
    with same_random_numbers(strategy.device), _undone(strategy):
        # A plugin may change the outputs as late as just before the evaluator's turn.
        plugins = [listener if each is strategy.evaluator else each for each in strategy.plugins]
        strategy.plugins = [each for each in plugins if not isinstance(each, _RECORDERS)]
        strategy.criterion = functools.partial(_loss_if_any, strategy.criterion, strategy.device)
        # This comes too late to change a prediction, and is where plugins write checkpoints.
        strategy._after_eval = lambda **_: None
        strategy.eval(experiences)
    return [(_joined(true), _joined(predicted)) for true, predicted in listener.heard]


class _Listener:
    """A plugin that takes the evaluator's place."""

    def __init__(self, batches: list[list[Any]] | None):
        self._batches = batches
        self.heard: list[tuple[list[torch.Tensor], list[torch.Tensor]]] = []

    def before_eval_exp(self, strategy: Any, **_: Any) -> None:
        if self._batches is not None:
            if len(self._batches) == len(self.heard):
                self._batches.append(list(strategy.dataloader))
            # A model may change its input in place.
            strategy.dataloader = copy.deepcopy(self._batches[len(self.heard)])
        self.heard.append(([], []))

    def after_eval_iteration(self, strategy: Any, **_: Any) -> None:
        output = strategy.mb_output
        shape = tuple(output.shape) if isinstance(output, torch.Tensor) else ()
        if len(shape) not in (1, 2) or shape[0] != len(strategy.mb_y):
            found = f"of shape {shape}" if shape else f"a {type(output).__name__}"
            raise InputError(
                f"{type(strategy).__name__} cannot be monitored: in evaluation its mb_output is "
                f"{found}, and not a label or a row of class scores for each example."
            )
        true, predicted = self.heard[-1]
        true.append(strategy.mb_y.clone())
        predicted.append(output.argmax(1) if len(shape) == 2 else output.clone())


def _loss_if_any(criterion: Callable[[], Any], device: torch.device) -> Any:
    """Run the criterion, as it may change the outputs. Its loss is not needed, so it may fail."""
    try:
        return criterion()
    except Exception:
        return torch.zeros(1, device=device)


def _joined(labels: list[torch.Tensor]) -> np.ndarray:
    return torch.cat(labels).cpu().numpy() if labels else np.zeros(0, np.int64)


@contextlib.contextmanager
def _undone(root: Any) -> Iterator[None]:
    """Put back `root`'s attributes, containers and arrays, at any depth."""
    held = _reachable(root)
    restores = [restore for each in held for restore in _save(each)]
    try:
        for mapping in (each for each in held if isinstance(each, dict)):
            for name, value in mapping.items():
                if hasattr(type(value), "__next__") and not _is_left_alone(type(value)):  # type: ignore[arg-type]
                    mapping[name] = map(_refuse_to_draw, itertools.repeat(name))
        yield
    finally:
        for restore in restores:
            restore()


def _reachable(root: Any) -> list[Any]:
    found: dict[int, Any] = {}
    waiting = [root]
    while waiting:
        each = waiting.pop()
        if id(each) in found or _is_left_alone(type(each)):  # type: ignore[arg-type]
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
def _is_left_alone(kind: type) -> bool:
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    writes = hasattr(kind, "flush") and hasattr(kind, "close")  # A file, or a logger's writer.
    # Not `issubclass`, which some of Avalanche's protocols refuse.
    return writes or bool(packages & _SHARED or _LEFT_ALONE.intersection(kind.__mro__))


def _save(thing: Any) -> Iterator[Restore]:
    """Yield what puts back the thing itself. What it holds is saved apart."""
    if isinstance(thing, (torch.nn.Module, torch.nn.Parameter)):  # A lazy one changes its class.
        yield functools.partial(object.__setattr__, thing, "__class__", type(thing))
    if isinstance(thing, (dict, list, set, collections.deque)):
        before = dict(thing) if isinstance(thing, dict) else list(thing)
        yield functools.partial(_refill, thing, before)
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


def _refill(container: Any, before: Any) -> None:
    if _ids(container) != _ids(before):
        container.clear()
        (container.update if isinstance(container, (dict, set)) else container.extend)(before)


def _ids(items: Any) -> list[int]:
    return list(map(id, [*items, *items.values()] if isinstance(items, dict) else items))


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


def _refuse_to_draw(name: Any) -> NoReturn:
    """Stand in for the next item of an iterator, which could not be wound back."""
    raise InputError(
        f"This strategy cannot be monitored: its evaluation draws from the iterator "
        f"{name!r}, and so would change its training."
    )
