"""The head of `stable`: fitted in closed form, so that it neither lags nor favours new classes."""

import dataclasses
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from pydantic import Field

from jaxcl.methods import Context, Ema, Head, Needs, Part, Setup, Update, Weights, bounds, unit


class ClassMoments(NamedTuple):
    """Running moments of one model's unit features."""

    means: Array  # [classes, features]
    counts: Array  # [classes] The rows that each mean stands for.
    covariance: Array  # [features, features] Within classes.


class Discriminant(Part):
    """A head like LDA's: the class whose mean is nearest in angle, centred and whitened.

        score_c = (f − g)ᵀ Σ⁻¹ d_c / sqrt(d_cᵀ Σ⁻¹ d_c)      d_c = μ_c − g      g = mean_c μ_c

    Stored rows are overfitted, so the means of old classes lie further out than their test rows.
    Distance would count that against them, and an angle does not.

    Attributes:
        shrinkage: Of Σ, towards a multiple of I.
        window: The most earlier examples that a running mean stands for.
        momentum: Of Σ, for each step.
        share: Lower that so that Σ spans at most this share of the steps so far. Early features
            vary the most, and would otherwise fill Σ long after the network has left them behind.
    """

    needs = Needs(state_per_model=True)
    shrinkage: Annotated[float, Field(ge=0.001, le=1)] = 0.5  # With less, float32 fails.
    window: bounds.Ceiling = 45.0
    momentum: bounds.Fraction = 0.95
    share: bounds.Positive | None = dataclasses.field(default=None, kw_only=True)

    def init(self, setup: Setup) -> ClassMoments:
        """Start the class means, their counts and Σ at zero."""
        size = setup.feature_count("Discriminant")
        means = jnp.zeros((setup.classes, size))
        return ClassMoments(means, jnp.zeros(setup.classes), jnp.zeros((size, size)))

    @jax.default_matmul_precision("highest")
    def after_step(self, update: Update, own: ClassMoments) -> ClassMoments:
        """Update the means and Σ from the step's features."""
        forward = update.forward
        assert update.features is not None
        f = jnp.where(forward.valid[:, None], unit(update.features), 0)
        member = jax.nn.one_hot(forward.y, len(own.counts)) * forward.valid[:, None]
        # Replayed rows where a class has any, so that all classes are judged from the same kind.
        replayed = member * forward.replayed[:, None]
        used = jnp.where(replayed.any(0), replayed, member)
        earlier = jnp.minimum(own.counts, self.window)
        counts = earlier + used.sum(0)
        sums = earlier[:, None] * own.means + used.T @ f
        means = sums / jnp.where(counts > 0, counts, 1)[:, None]
        residuals = f - member @ means
        batch = residuals.T @ residuals / jnp.maximum(forward.valid.sum(), 1)
        momentum = Ema(self.momentum, warmup_steps=0, share=self.share).momentum_at(forward.step)
        return ClassMoments(means, counts, batch + momentum * (own.covariance - batch))

    @jax.default_matmul_precision("highest")
    def eval_weights(self, context: Context, weights: Weights, own: ClassMoments) -> Weights:
        """Solve for the head, over the classes that have a mean."""
        present = own.counts > 0
        size = len(own.covariance)
        centre = own.means.sum(0) / jnp.maximum(present.sum(), 1)
        d = (own.means - centre).T
        ridge = self.shrinkage * jnp.trace(own.covariance) / size + 1e-12
        sigma = (1 - self.shrinkage) * own.covariance + ridge * jnp.eye(size)
        w = jax.scipy.linalg.solve(sigma, d, assume_a="pos")
        kernel = w * jax.lax.rsqrt((d * w).sum(0) + 1e-12)
        return weights.with_head(Head(kernel, -centre @ kernel).only(present))
