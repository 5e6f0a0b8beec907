"""The nearest-class-mean head of iCaRL (Rebuffi et al., 2017). It changes no training."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl.methods import (
    Batch,
    Context,
    Head,
    Needs,
    Part,
    Setup,
    Update,
    Weights,
    unit,
)


class NearestMean(Part):
    """The class whose stored rows' mean of unit features is nearest in angle.

    A class with no stored row, as that of the task in hand may be, takes its mean from the latest
    step that trained on it. The part keeps those, in each evaluated model's own features.
    """

    name = "class_means"
    needs = Needs(state_per_model=True, memory_pass=True)

    def init(self, setup: Setup) -> Array:
        """[classes, features] The means to fall back on, at zero."""
        return jnp.zeros((setup.classes, setup.feature_count("nearest_mean")), jnp.float32)

    def after_step(self, update: Update, own: Array) -> Array:
        """Replace those of the classes in this step."""
        forward = update.forward
        return _or(_sums(update.features, forward.y, forward.valid, len(own)), own)

    def eval_weights(self, context: Context, weights: Weights, own: Array) -> Weights:
        """Run the network on the whole memory, and make a head of the class means."""

        def add(sums: Array, rows: Batch) -> Array:
            features = context.predict(weights, rows.x).features
            return sums + _sums(features, rows.y, rows.valid, len(own))

        means = unit(_or(context.fold_memory(add, jnp.zeros_like(own)), own))
        return weights.with_head(Head(means.T, jnp.zeros(len(means))).only(means.any(-1)))


def _sums(features: Any, y: Array, valid: Array, classes: int) -> Array:
    return jax.ops.segment_sum(jnp.where(valid[:, None], unit(features), 0), y, classes)


def _or(sums: Array, fallback: Array) -> Array:
    return jnp.where(sums.any(-1, keepdims=True), sums, fallback)
