"""Get an Avalanche strategy's predictions from its own `eval`, without a trace on its run."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks import CLExperience, CLScenario, CLStream
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.training.plugins import EvaluationPlugin
from torch.utils.data import DataLoader, Dataset

from jaxcl.errors import InputError
from jaxcl.monitor import undo
from jaxcl.monitor.avalanche import AvalanchePlugin

_RECORDERS = EvaluationPlugin, AvalanchePlugin
_DATA = CLScenario, CLStream, CLExperience, AvalancheDataset, Dataset, DataLoader


def predict(
    strategy: Any, experiences: Sequence[Any], batches: list[list[Any]] | None = None
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each experience's true and predicted labels, as Avalanche's accuracy would see them.

    `batches` keeps each experience's mini-batches, so that the next call need not load them.
    """
    listener = _Listener(batches)
    with undo.same_random_numbers(strategy.device), undo.undone(strategy, _DATA + _RECORDERS):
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
