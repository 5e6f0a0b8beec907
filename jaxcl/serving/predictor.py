"""A trained model that predicts from raw inputs."""

import functools
import re
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxcl.core.state import Weights
from jaxcl.data.column_names import Names
from jaxcl.evaluation.accuracy import block_size, masked
from jaxcl.kernels import tuned
from jaxcl.kernels.compiler import Program
from jaxcl.prepare.blueprint import Blueprint
from jaxcl.serving.calibration import probabilities
from jaxcl.serving.inputs import rows
from jaxcl.utils import code_version
from jaxcl.utils.pytree import Node, static

_BLOCK = 64
_SINGLY = 4  # So few rows are quicker one by one than padded to a block.


class Trained(Node):
    """The names of its leaves are those of an exported model's tensors."""

    blueprint: Blueprint = static()
    frozen: Weights | None  # Of the blueprint's encoder.
    weights: Weights
    active: Array  # [classes] Those that may be predicted.

    def logits(self, x: Array) -> Array:
        if self.frozen is not None and self.blueprint.encoder is not None:
            x = self.blueprint.encoder.encode(self.frozen, x)
        return masked(self.blueprint.network.predict(self.weights, x), self.active)


@functools.partial(Program, static_argnums=0)
def _logits(version: Hashable, trained: Trained, x: Array) -> Array:
    """Blueprints are equal before and after an edit to the user's network."""
    with code_version.scope(version):
        return tuned(Trained.logits)(trained, x)


class Predictor:
    """What `jaxcl.load_model` returns. It never changes, so threads may share it.

    Its methods take an array, a DataFrame, or a list of paths or PIL images.

    Attributes:
        class_names: The classes, as text and in the order of `logits`.
    """

    def __init__(
        self,
        function: Callable[[np.ndarray], Any],
        shape: tuple[int, ...],
        dtype: str,
        class_names: Sequence[str],
        block: int = _BLOCK,
        columns: Sequence[str] | None = None,
        _temperature: float | None = None,
    ):
        self._function, self._shape, self._dtype, self._block = function, shape, dtype, block
        self.class_names = tuple(class_names)
        self._columns = None if columns is None else tuple(columns)
        self._temperature = _temperature

    def logits(self, x: Any) -> np.ndarray:
        """[rows, class_names] A class that has not been trained on has -1e30."""
        x = rows(x, self._shape, self._dtype, self._columns)
        if not len(x):
            return np.zeros((0, len(self.class_names)), np.float32)
        return in_fixed_blocks(self._function, x, self._block)[:, : len(self.class_names)]

    def predict(self, x: Any) -> np.ndarray:
        """[rows] The names of the classes: as numbers if all are whole numbers, or else as text."""
        names = np.array(self.class_names)
        return (names.astype(np.int64) if are_numbers(names) else names)[self.logits(x).argmax(-1)]

    def predict_proba(self, x: Any) -> np.ndarray:
        """[rows, class_names] softmax(logits / T), with T fitted on the learner's probe.

        A model that had no probe has T = 1, and warns that it is not calibrated.
        """
        logits = self.logits(x)
        if self._temperature is None and len(self.class_names) > 1:
            warnings.warn(
                "These probabilities are not calibrated, as the model had no probe rows of its "
                "classes. Learner, Learner.load and Learner.from_run take them as probe=.",
                stacklevel=2,
            )
        return probabilities(logits, self._temperature or 1.0)

    def __repr__(self) -> str:
        return f"<jaxcl.Predictor: {len(self.class_names)} classes, {self._dtype}{self._shape}>"


def serving(
    trained: Trained, class_names: Sequence[str], columns: Names, temperature: float | None = None
) -> Predictor:
    blueprint = trained.blueprint
    block = block_size(blueprint.encoder or blueprint.network, _BLOCK)
    function = functools.partial(_logits, blueprint.network.version, trained)
    return Predictor(
        function, blueprint.shape, blueprint.dtype, class_names, block, columns, temperature
    )


def are_numbers(names: Any) -> bool:
    return all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in names)


def in_fixed_blocks(function: Callable[[np.ndarray], Any], x: np.ndarray, block: int) -> np.ndarray:
    """`function(x)` from calls of only two sizes, so that it compiles at most twice."""
    singly = len(x) % block * (len(x) % block <= _SINGLY)
    whole = np.resize(np.arange(len(x) - singly), (-(-(len(x) - singly) // block), block))
    with jax.enable_x64(False):
        done = [function(x[index]) for index in whole]
        done += [function(row[None]) for row in x[len(x) - singly :]]
    return np.concatenate(done)[: len(x)]
