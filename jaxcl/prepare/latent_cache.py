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
from jaxcl.kernels import tuned
from jaxcl.kernels.compiler import Program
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
        """`identity` tells these images and this encoder from any others."""
        self.encoder, self._weights, self._images = encoder, weights, images
        self._key, self._shape = [*identity, jax.default_backend()], encoder.encoding_shape
        self._splits: Mapping[str, Inputs] = {}
        train, test = (
            getattr(images, split)._replace(
                x=self._lazy(split, functools.partial(self._read, split))
            )
            for split in ("train", "test")
        )
        summary = images.summary._replace(mean=(0.0,), std=(1.0,))
        self.dataset = dataclasses.replace(images, train=train, test=test).with_summary(summary)

    def compute(self, report: Callable[[float], None] = lambda share: None) -> None:
        """Unless the cache has them. `report` is told the share that is done, and may raise."""
        if self._splits:
            return
        weights, train, test = jax.device_put(self._weights), self._images.train, self._images.test
        pixels = _CPU_PIXELS if jax.default_backend() == "cpu" else _DEVICE_PIXELS
        # A power of two, so that it divides a piece of the cache. Fewer than 8 images would spend
        # much of their time reading the weights.
        fitting = pixels // math.prod(self.encoder.input_shape[:2])
        block = 1 << (max(8, min(_PIECE_ROWS, fitting)).bit_length() - 1)

        def encoded_block(x: np.ndarray) -> np.ndarray:
            with jax.enable_x64(False):  # Each thread has its own setting.
                return np.asarray(encode(self.encoder, weights, x))

        def encoded(x: Inputs, before: int, rows: np.ndarray) -> np.ndarray:
            done, blocks = [], np.resize(rows, (-(-len(rows) // block), block))
            pool = ThreadPoolExecutor(_BLOCKS_AT_ONCE)
            try:
                futures = [pool.submit(encoded_block, x[index]) for index in blocks]
                for index, future in zip(blocks, futures, strict=True):
                    report((before + index[0]) / (len(train.y) + len(test.y)))
                    done.append(future.result())
            finally:
                pool.shutdown(cancel_futures=True)
            return np.concatenate(done)[: len(rows)]

        splits = {
            "train": self._lazy("train", functools.partial(encoded, train.x, 0)),
            "test": self._lazy("test", functools.partial(encoded, test.x, len(train.y))),
        }
        folder = cache.folder_for("latents", self._key)
        self._splits = cache.store("latents", folder, splits, _PIECE_ROWS, lambda: report(0))

    def _lazy(self, split: str, read: Callable[[np.ndarray], np.ndarray]) -> Lazy:
        rows = np.arange(len(getattr(self._images, split).y))
        return Lazy(read, rows, self._shape, np.dtype(np.float32))

    def _read(self, split: str, rows: np.ndarray) -> np.ndarray:
        self.compute()
        return self._splits[split][rows]
