"""A trained model that predicts from raw inputs, and the calibration of its probabilities."""

import functools
import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxcl.core.state import HEAD, Head, Weights
from jaxcl.data.readers.arrays import ColumnNames
from jaxcl.errors import InputError
from jaxcl.evaluation.accuracy import block_size, masked
from jaxcl.kernels import Program, tuned
from jaxcl.methods.parts.streaming_heads import AngleHead
from jaxcl.prepare.blueprint import Blueprint
from jaxcl.prepare.latent_cache import encode
from jaxcl.serving.inputs import checked_inputs
from jaxcl.serving.labelling import LabelType, label_array
from jaxcl.serving.readers import Reader
from jaxcl.utils import code_version
from jaxcl.utils.pytree import Node, static

FEWEST_TO_CALIBRATE = 20

_BLOCK = 64
_HEAD_BLOCK = 1024
_SINGLY = 4  # So few rows are quicker one by one than padded to a block.
_MASKED = -1e19  # Classes that a model rules out have logits below this.
_REACH = 20.0  # A temperature is sought within e to the ± this, times the logits' usual spread.
_HALVINGS = 32


class Trained(Node):
    """All that a prediction needs. Its leaves' names are those of an exported model's tensors."""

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
    # `version` keys the program, as blueprints are equal before and after an edit to a network.
    with code_version.scope(version):
        return tuned(Trained.logits)(trained, x)


def _by_jax(trained: Trained, x: np.ndarray) -> Array:
    return _logits(trained.blueprint.network.version, trained, x)


def _by_numpy(blueprint: Blueprint, frozen: Weights | None, head: AngleHead, x: np.ndarray) -> Any:
    # In float64, so that a row's logits do not depend on its place in the batch.
    features: Any = head_features(blueprint, encoded(blueprint, frozen, x)).astype(float)
    pieces = range(0, len(features), _HEAD_BLOCK)
    return np.vstack([head.logits(features[i : i + _HEAD_BLOCK]) for i in pieces], dtype=np.float32)


def head_features(blueprint: Blueprint, x: np.ndarray) -> np.ndarray:
    """Return the [rows, features] that a linear network makes of inputs past any encoder."""
    network = blueprint.network
    floats: Any = x.astype(np.float32)
    resized = np.asarray(network.resize.apply(floats)) if network.resize else floats
    return network.standardised(resized).reshape(len(x), -1)


class Manner(NamedTuple):
    """How a model takes its inputs and gives its answers."""

    columns: ColumnNames = None
    reader: Reader = None
    label_type: LabelType = None
    temperature: float | None = None
    threshold: float | None = None  # An input whose best logit is lower is unlike any class.


class Predictor:
    """A trained model, as `jaxcl.load_model` returns it. It never changes, so threads may share it.

    Its methods take what its learner did. It can be pickled.

    Attributes:
        class_names: The classes, as text and in the order of `logits`.
    """

    def __init__(
        self,
        function: Callable[[np.ndarray], Any],
        shape: tuple[int, ...],
        dtype: str,
        class_names: Sequence[str],
        block: int | None = _BLOCK,
        columns: Sequence[str] | None = None,
        _manner: Manner | None = None,
    ):
        self.class_names = tuple(class_names)
        self._function = functools.partial(_in_fixed_blocks, function, block) if block else function
        self._shape = shape
        self._dtype = dtype
        self._manner = _manner or Manner(None if columns is None else tuple(columns))

    def logits(self, x: Any) -> np.ndarray:
        """Return `[rows, classes]` logits. A class not yet trained on has -1e20 or less."""
        if self._manner.reader:
            x = self._manner.reader.features(x, "x")
        else:
            x = checked_inputs(x, self._shape, self._dtype, self._manner.columns)
        if not len(x):
            return np.zeros((0, len(self.class_names)), np.float32)
        return self._function(x)[:, : len(self.class_names)]

    def predict(self, x: Any, unknown: Any = None) -> np.ndarray:
        """Return `[rows]` labels, in the type that they were given in.

        Args:
            x: The inputs.
            unknown: The label for inputs whose best logit is below that of 95% of the probe.
        """
        if unknown is not None and self._manner.threshold is None:
            raise InputError(
                "unknown needs a head that is fitted by angle, as that of steady, stable or "
                f"random_lda is, and {FEWEST_TO_CALIBRATE} probe rows of its classes."
            )
        logits = self.logits(x)
        labels = label_array(self.class_names, self._manner.label_type)[logits.argmax(-1)]
        if unknown is None:
            return labels
        is_alike = np.asarray(unknown).dtype.kind == labels.dtype.kind
        labels = labels.astype(np.result_type(labels, np.asarray(unknown)) if is_alike else object)
        labels[logits.max(1) < self._manner.threshold] = unknown
        return labels

    def predict_proba(self, x: Any) -> np.ndarray:
        """Return `[rows, classes]` softmax(logits / T), with T fitted on the learner's probe.

        A model that had no probe has T = 1, and warns that it is not calibrated.
        """
        logits = self.logits(x)
        if self._manner.temperature is None and len(self.class_names) > 1:
            warnings.warn(
                "These probabilities are not calibrated, as the model had no probe rows of its "
                "classes. Learner, Learner.load and Learner.from_run take them as probe=.",
                stacklevel=2,
            )
        return probabilities(logits, self._manner.temperature or 1.0)

    def __repr__(self) -> str:
        return f"<jaxcl.Predictor: {len(self.class_names)} classes, {self._dtype}{self._shape}>"


def predictor_for(trained: Trained, class_names: Sequence[str], manner: Manner) -> Predictor:
    blueprint = trained.blueprint
    about = blueprint.shape, blueprint.dtype, class_names
    head = trained.weights.params.get(HEAD)
    if isinstance(head, AngleHead) and blueprint.model.tuning == "head":
        head = jax.tree.map(np.asarray, head)
        function = functools.partial(_by_numpy, blueprint, trained.frozen, head)
        return Predictor(function, *about, None, _manner=manner)
    block = block_size(blueprint.encoder or blueprint.network, _BLOCK)
    return Predictor(functools.partial(_by_jax, trained), *about, block, _manner=manner)


def encoded(blueprint: Blueprint, frozen: Weights | None, x: np.ndarray) -> np.ndarray:
    """Pass [rows, ...] inputs through the frozen layers, if any come before the trained ones."""
    if not (blueprint.encoder and len(x)):
        return x
    function = functools.partial(encode, blueprint.encoder, frozen)
    return _in_fixed_blocks(function, block_size(blueprint.encoder, _BLOCK), x)


def _in_fixed_blocks(function: Callable[..., Any], block: int, x: np.ndarray) -> np.ndarray:
    """Compute `function(x)` by calls of only two sizes, so that it compiles at most twice."""
    rest = len(x) % block
    in_blocks = len(x) - rest if rest <= _SINGLY else len(x)
    blocks = np.resize(np.arange(in_blocks), (math.ceil(in_blocks / block), block))
    with jax.enable_x64(False):
        results = [function(x[index]) for index in blocks]
        results += [function(row[None]) for row in x[in_blocks:]]
    return np.concatenate(results)[: len(x)]


def probabilities(logits: np.ndarray, temperature: float) -> np.ndarray:
    """Return the [rows, classes] softmax(logits / temperature), in float64."""
    scaled = logits.astype(np.float64) / temperature
    odds = np.exp(scaled - scaled.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)


def fit_threshold(trained: Trained, logits: np.ndarray, units: np.ndarray) -> float | None:
    """Find the best logit that 95% of the probe reaches, where that tells a distance."""
    by_angle = type(trained.weights.params.get(HEAD)) in (Head, AngleHead)
    if not by_angle or (units >= 0).sum() < FEWEST_TO_CALIBRATE:
        return None
    return float(np.quantile(logits[units >= 0].max(1), 0.05, method="lower"))


def fit_temperature(logits: np.ndarray, units: np.ndarray) -> float | None:
    """Find the temperature of least cross-entropy (Guo et al., 2017), or None if no row tells.

    `logits` is [rows, classes], and a true class of -1 in `units[rows]` leaves its row out. Of n
    rows, each gives 1 / (n + 2) of its label to its best wrong class, after Platt (1999). A probe
    with no mistake would otherwise make every prediction certain.
    """
    usable = (units >= 0) & np.isfinite(logits).all(1)
    usable &= logits[np.arange(len(units)), units] > _MASKED
    z = logits[usable].astype(np.float64)
    unmasked = (z > _MASKED).all(0)
    if not len(z) or unmasked.sum() < 2:
        return None
    z -= z.max(1, keepdims=True)
    is_label = np.arange(z.shape[1]) == units[usable, None]
    best_wrong = np.where(is_label, -np.inf, z).max(1)
    target = (z[is_label] + (best_wrong - z[is_label]) / (len(z) + 2)).mean()
    z = z[:, unmasked]

    # At the minimum, the expected logit equals the labels'. It falls as the temperature rises.
    log_temperature = np.log(-z.mean() or 1.0)
    for step in _REACH / 2 ** np.arange(1, _HALVINGS + 1):
        expected = (probabilities(z, np.exp(log_temperature)) * z).sum(1).mean()
        log_temperature += step if expected > target else -step
    return float(np.exp(log_temperature))
