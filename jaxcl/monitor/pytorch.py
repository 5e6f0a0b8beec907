"""Evaluate an Avalanche model without a trace on its run. Only the plugin imports this, on use."""

import contextlib
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks import CLExperience, CLStream
from avalanche.models import avalanche_forward
from torch.utils.data import DataLoader

from jaxcl.errors import InputError

Batch = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # Inputs, labels and task labels.


@contextlib.contextmanager
def same_random_numbers(device: torch.device) -> Iterator[None]:
    """Put the global generators back. Even a DataLoader that does not shuffle draws a number."""
    python, numpy = random.getstate(), np.random.get_state()
    on_cpu = device.type == "cpu"
    try:
        with torch.random.fork_rng(
            [] if on_cpu else [device], device_type="cuda" if on_cpu else device.type
        ):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextlib.contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Within, the model is in evaluation mode. After, each layer has its mode and buffers back."""
    modes = [(layer, layer.training) for layer in model.modules()]
    buffers = [
        (layer, name, buffer, buffer.clone())
        for layer in model.modules()
        for name, buffer in layer.named_buffers(recurse=False)
    ]
    # Not `eval()`: a layer may override that, as LoRA's do to merge weights, which rounds them.
    for layer, _ in modes:
        layer.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for layer, mode in modes:
            layer.training = mode
        for layer, name, buffer, before in buffers:
            setattr(layer, name, buffer)
            if not torch.equal(buffer, before):
                buffer.data = before


def predict(strategy: Any, batches: Iterable[Batch]) -> np.ndarray:
    """[rows] The labels that the strategy's model gives."""
    model, device = strategy.model, strategy.device
    with same_random_numbers(device), evaluating(model):
        # A model may change its input in place, and the probe's is used again.
        labels = [
            avalanche_forward(model, x.to(device, copy=True), task.to(device)).argmax(1)
            for x, _, task in batches
        ]
    return torch.cat(labels).cpu().numpy()


def datasets(source: Any, what: str) -> list[Any]:
    """Those of a stream's experiences, or else the one that `source` is."""
    if isinstance(source, CLExperience):
        return [source.dataset]
    if not isinstance(source, CLStream | list | tuple):
        return [source]
    experiences = list(source)
    if not experiences or not all(isinstance(each, CLExperience) for each in experiences):
        raise InputError(
            f"{what} must be a stream of experiences or a dataset, such as TensorDataset(x, y)."
        )
    return [experience.dataset for experience in experiences]


def load(dataset: Any, batch_size: int, rows: Sequence[int] | None = None) -> Iterator[Batch]:
    """The batches of these rows, with the transforms for evaluation."""
    dataset = dataset.eval() if hasattr(dataset, "eval") else dataset
    collate = getattr(dataset, "collate_fn", None)
    for x, y, *others in DataLoader(dataset, batch_size, sampler=rows, collate_fn=collate):
        yield x, y, others[-1] if others else torch.zeros_like(y)


def rebatched(batches: Sequence[Batch], chosen: np.ndarray, batch_size: int) -> list[Batch]:
    """The `chosen` rows of all the batches."""
    mask = torch.from_numpy(chosen)
    columns = (torch.cat(column)[mask].split(batch_size) for column in zip(*batches, strict=True))
    return list(zip(*columns, strict=True))
