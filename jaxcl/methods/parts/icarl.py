"""iCaRL (Rebuffi et al., 2017): its loss, what its memory keeps, and its nearest-mean head."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxcl import InputError
from jaxcl.methods import (
    Admission,
    Batch,
    Context,
    Forward,
    Head,
    Needs,
    Part,
    Setup,
    Terms,
    Update,
    Weights,
    unit,
)


class BinaryDistillation(Part):
    """A binary cross-entropy for each class seen, summed.

    The target is the label for this task's classes, and the teacher's sigmoid for the others.
    Rows are weighted as if the task and the memory were one data set.
    """

    name = "cross_entropy"
    needs = Needs(new_classes=True)  # One example of an old class would end its distillation.

    def init(self, setup: Setup) -> Array:
        """Start the task's count of each class, [classes], at zero."""
        return jnp.zeros(setup.classes, jnp.int32)

    def start_task(self, context: Context, counts: Array, own: Array) -> Array:
        """Keep the counts."""
        return counts

    def loss(self, forward: Forward, own: Array) -> Terms:
        """Return the task's classes' losses as plasticity, and the others as stability."""
        if forward.teacher_logits is None:
            raise InputError("iCaRL needs a teacher, as in Method(..., teacher=Snapshot()).")
        old = forward.known & (own == 0)
        labels = jax.nn.one_hot(forward.y, len(own))
        targets = jnp.where(old, jax.nn.sigmoid(forward.teacher_logits), labels)
        losses = optax.sigmoid_binary_cross_entropy(forward.logits, targets)
        stored = forward.context.used.sum()
        share = stored / jnp.maximum(stored + own.sum(), 1)

        def pooled(classes: Array) -> Array:
            sums = jnp.where(classes, losses, 0).sum(1)
            new = forward.weighted_mean(sums, ~forward.replayed)
            return (1 - share) * new + share * forward.weighted_mean(sums, forward.replayed)

        return Terms(pooled(forward.seen & ~old), pooled(old))


class Herding(Part):
    """Rank a class's examples so that the mean unit feature of the first k is near that of all."""

    needs = Needs(boundaries=True, new_classes=True)  # Ranks of two tasks do not compare.

    def admit(self, context: Context, rows: Batch, own: None) -> Admission:
        """Rank the task's examples."""

        def feature(x: Array) -> Array:
            return unit(context.predict(context.student, x[None]).features[0])  # type: ignore[index]

        features = jnp.where(rows.valid[:, None], lax.map(feature, rows.x, batch_size=50), 0)
        member = (rows.y[:, None] == jnp.arange(len(context.seen))) & rows.valid[:, None]
        means = member.T @ features / jnp.maximum(member.sum(0), 1)[:, None]

        def choose_in_each_class(k: Array, chosen: tuple[Array, Array]) -> tuple[Array, Array]:
            rank, sums = chosen
            distance = jnp.square((sums[rows.y] + features) / (k + 1) - means[rows.y]).sum(1)
            candidate = member & (rank >= k)[:, None]
            best = jnp.where(candidate, distance[:, None], jnp.inf).argmin(0)
            rank = rank.at[best].min(jnp.where(candidate.any(0), k, jnp.inf))
            return rank, sums + features[best]

        most = jnp.minimum(context.capacity, member.sum(0).max())
        unranked = jnp.full(len(rows.y), jnp.inf)
        rank, _ = lax.fori_loop(0, most, choose_in_each_class, (unranked, jnp.zeros_like(means)))
        return Admission(rank=rank)


class NearestMean(Part):
    """Predict the class whose stored rows' mean unit feature is nearest. Training is unchanged.

    A class with no stored row, as that of the task in hand may be, takes its mean from the latest
    step that trained on it. The part keeps those, in each evaluated model's own features.
    """

    name = "class_means"
    needs = Needs(state_per_model=True, memory_pass=True)

    def init(self, setup: Setup) -> Array:
        """Start the means to fall back on, [classes, features], at zero."""
        return jnp.zeros((setup.classes, setup.feature_count("nearest_mean")), jnp.float32)

    def after_step(self, update: Update, own: Array) -> Array:
        """Replace the means of the classes in this step."""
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
