"""Keep an evaluation from changing the random numbers that PyTorch's training draws."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch


@contextlib.contextmanager
def same_random_numbers(device: torch.device) -> Iterator[None]:
    """Put the global generators back. Even a DataLoader that does not shuffle draws a number."""
    devices = [] if device.type == "cpu" else [device]
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
            yield
