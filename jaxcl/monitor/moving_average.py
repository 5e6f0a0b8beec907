"""An exponential moving average of the weights that a PyTorch model trains, in float32."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch


class MovingAverage:
    def __init__(self, model: Any, decay: float):
        self._trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._means = {name: p.detach().float().clone() for name, p in self._trained.items()}
        self._decay = decay

    def update(self) -> None:
        for name, mean in self._means.items():
            mean.lerp_(self._trained[name].detach().float(), 1 - self._decay)

    @contextlib.contextmanager
    def in_place_of_the_weights(self) -> Iterator[None]:
        own = {name: weight.data for name, weight in self._trained.items()}
        try:
            for name, weight in self._trained.items():
                weight.data = self._means[name].to(weight.dtype)
            yield
        finally:
            for name, weight in self._trained.items():
                weight.data = own[name]

    def save(self, file: Path) -> None:
        safetensors.torch.save_file({k: v.contiguous() for k, v in self._means.items()}, file)

    def load(self, file: Path) -> None:
        stored = safetensors.torch.load_file(file)
        for name, mean in self._means.items():
            mean.copy_(stored[name])
