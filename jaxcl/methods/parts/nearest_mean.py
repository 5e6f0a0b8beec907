"""The nearest-class-mean head of iCaRL (Rebuffi et al., 2017). It changes no training."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl.core.state import Head, Weights, unit
from jaxcl.evaluation.accuracy import block_size
from jaxcl.methods.arguments import Context, Setup, Update
from jaxcl.methods.base import Part


class NearestMean(Part):
    """The class whose stored rows' mean of unit features is nearest in angle.

    A class with no stored row, as that of the task in hand may be, takes its mean from the latest
    step that trained on it. The part keeps those, in each evaluated model's own features.
    """

    name = "class_means"
    _own_per_model = True

    def init(self, setup: Setup) -> Array:
        return jnp.zeros((setup.classes, setup.feature_count("nearest_mean")), jnp.float32)

    def after_step(self, update: Update, own: Array) -> Array:
        forward = update.forward
        assert update.features is not None
        return _or(_sums(update.features, forward.y, forward.valid, len(own)), own)

    def head(self, context: Context, weights: Weights, own: Array) -> Head:
        memory = context.memory
        assert memory is not None
        block = block_size(context.network, len(memory.group))

        def add_block(i: Array, sums: Array) -> Array:
            slots = i * block + jnp.arange(block)
            rows = context.stored(slots, slots < memory.size)
            features = context.predict(weights, rows.x).features
            assert features is not None
            return sums + _sums(features, rows.y, rows.valid, len(own))

        sums = lax.fori_loop(0, -(-memory.size // block), add_block, jnp.zeros_like(own))
        means = unit(_or(sums, own))
        return Head(means.T, jnp.zeros(len(means))).only(means.any(-1))


def _sums(features: Array, y: Array, valid: Array, classes: int) -> Array:
    return jax.ops.segment_sum(jnp.where(valid[:, None], unit(features), 0), y, classes)


def _or(sums: Array, fallback: Array) -> Array:
    return jnp.where(sums.any(-1, keepdims=True), sums, fallback)
