"""A data set as a network's frozen layers see it. They run once per image, for all runs."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxcl.core.state import Weights
from jaxcl.data import cache
from jaxcl.data.dataset import Dataset
from jaxcl.data.inputs import Inputs, Lazy
from jaxcl.kernels import Program, tuned
from jaxcl.models.network import Network

_CPU_PIXELS = 2**17  # In a block, whose activations should stay in the cache.
_DEVICE_PIXELS = 2**22
_PIECE_ROWS = 128  # The most that a kill loses.
_BLOCKS_AT_ONCE = 2  # One takes the cores that the other's serial steps leave idle.


@functools.partial(Program, static_argnums=0)
def encode(network: Network, weights: Weights, x: jax.Array) -> jax.Array:
    return tuned(network.encode)(weights, x)


class Latents:
    """Nothing is computed until `compute` is called, or a row of `dataset` is read."""

    def __init__(self, images: Dataset, identity: list[Any], encoder: Network, weights: Weights):
        """Describe the latents. `identity` tells these images and this encoder from any others."""
        self.encoder = encoder
        self._weights = weights
        self._images = images
        self._key = [*identity, jax.default_backend()]
        precision = "highest" if jax.default_backend() == "cpu" else encoder.precision
        if (encoder.dtype, precision) != ("float32", "highest"):
            self._key += [encoder.dtype, precision]
        self._splits: Mapping[str, Inputs] = {}
        train = images.train._replace(x=self._lazy("train", self._read))
        test = images.test._replace(x=self._lazy("test", self._read))
        summary = images.summary._replace(mean=(0.0,), std=(1.0,))
        self.dataset = dataclasses.replace(images, train=train, test=test).with_summary(summary)

    def compute(self, report: Callable[[float], None] = lambda share: None) -> None:
        """Compute what the cache lacks. `report` is told the share that is done, and may raise."""
        if self._splits:
            return
        weights = jax.device_put(self._weights)
        pixels = _CPU_PIXELS if jax.default_backend() == "cpu" else _DEVICE_PIXELS
        # A power of two, so that it divides a piece of the cache. Fewer than 8 images would spend
        # much of their time reading the weights.
        fitting = pixels // math.prod(self.encoder.input_shape[:2])
        block = 1 << (max(8, min(_PIECE_ROWS, fitting)).bit_length() - 1)
        before = {"train": 0, "test": len(self._images.train.y)}
        total = len(self._images.train.y) + len(self._images.test.y)

        def encode_block(x: np.ndarray) -> np.ndarray:
            with jax.enable_x64(False):  # Each thread has its own setting.
                return np.asarray(encode(self.encoder, weights, x))

        def encode_rows(split: str, rows: np.ndarray) -> np.ndarray:
            x = getattr(self._images, split).x
            blocks = np.resize(rows, (math.ceil(len(rows) / block), block))
            pool = ThreadPoolExecutor(_BLOCKS_AT_ONCE)
            done = []
            try:
                futures = [pool.submit(encode_block, x[index]) for index in blocks]
                for index, future in zip(blocks, futures, strict=True):
                    report((before[split] + index[0]) / total)
                    done.append(future.result())
            finally:
                pool.shutdown(cancel_futures=True)
            return np.concatenate(done)[: len(rows)]

        splits = {split: self._lazy(split, encode_rows) for split in ("train", "test")}
        folder = cache.folder_for("latents", self._key)
        self._splits = cache.store("latents", folder, splits, _PIECE_ROWS, lambda: report(0))

    def _lazy(self, split: str, read: Callable[[str, np.ndarray], np.ndarray]) -> Lazy:
        rows = np.arange(len(getattr(self._images, split).y))
        shape = self.encoder.encoding_shape
        return Lazy(functools.partial(read, split), rows, shape, np.dtype(np.float32))

    def _read(self, split: str, rows: np.ndarray) -> np.ndarray:
        self.compute()
        return self._splits[split][rows]
