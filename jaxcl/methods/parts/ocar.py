"""Online curvature-aware replay (Urettini and Carta, 2025): a damped natural gradient, by K-FAC."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxcl.methods import (
    Forward,
    Part,
    Setup,
    bounds,
    layer_matrices,
    masked,
    static,
    with_layer_matrices,
)


class Kronecker(NamedTuple):
    """One layer's factors, and the Cholesky factors of their damped forms."""

    a: Array  # [inputs, inputs]
    g: Array  # [outputs, outputs]
    a_root: Array
    g_root: Array


class Fisher(NamedTuple):
    layers: dict[str, Kronecker]
    classes: Array  # How many had been seen at the latest refresh.


class Curvature(Part):
    """For each dense or convolutional layer, with inputs a and δ_c = ∇ log p_c at its outputs:

        A = mean_rows Σ_positions a aᵀ        G = mean_rows w Σ_c p_c mean_positions δ_c δ_cᵀ
        ∇W ← (A + π √τ I)⁻¹ ∇W (G + √τ / π I)⁻¹        π² = mean(diag A) / mean(diag G)

    w is 1 for a new row, and classes seen / `task_classes` for a replayed one. τ starts at the
    learning rate. A and G are moving averages, and a new class starts the head's G afresh.

    Attributes:
        newest: The weight of a refresh in the averages.
        growth: Of τ, for each update.
        task_classes: About how many classes arrive together.
        every: Updates between two refreshes. The authors refresh once a mini-batch.
        samples: Backward passes for an estimate of Σ_c, which is unbiased but costs accuracy.
            None is exact, at one a class.
    """

    newest: bounds.Fraction = 0.139
    growth: bounds.NonNegative = 3.7e-8
    task_classes: bounds.Positive = 5.0
    every: bounds.PositiveCount = static(default=3)
    samples: bounds.PositiveCount | None = static(default=None)

    def init(self, setup: Setup) -> Fisher:
        """Start with no curvature known."""
        matrices = layer_matrices(setup.student.params)
        layers = {name: Kronecker(*map(jnp.eye, w.shape * 2)) for name, w in matrices.items()}
        return Fisher(layers, jnp.zeros((), jnp.int32))

    def transform_gradient(
        self, gradient: Any, forward: Forward, own: Fisher
    ) -> tuple[Any, Fisher]:
        """Compute the natural gradient, after a refresh if one is due or a class is new."""
        due = (forward.step % self.every == 0) | (forward.seen.sum() > own.classes)
        own = lax.cond(due, lambda: self.refreshed(forward, own), lambda: own)
        natural = {}
        for name, matrix in layer_matrices(gradient).items():
            matrix = cho_solve((own.layers[name].a_root, True), matrix)
            natural[name] = cho_solve((own.layers[name].g_root, True), matrix.T).T
        return with_layer_matrices(gradient, natural), own

    def refreshed(self, forward: Forward, own: Fisher) -> Fisher:
        """Add this step's rows to the averages."""
        classes = forward.seen.sum(dtype=jnp.int32)
        layers = dict(own.layers)
        root = jnp.sqrt(forward.context.learning_rate + self.growth * forward.step)
        newest = jnp.where(own.classes == 0, 1, self.newest)
        for name, (a, g) in self.factors(forward).items():
            afresh = (name == "head") & (classes > own.classes)
            a = layers[name].a + newest * (a - layers[name].a)
            g = layers[name].g + jnp.where(afresh, 1, newest) * (g - layers[name].g)
            outputs = classes if name == "head" else len(g)  # The others are masked.
            pi = jnp.sqrt((a.diagonal().mean() + 1e-12) / (jnp.trace(g) / outputs + 1e-12))
            layers[name] = Kronecker(a, g, _damped_root(a, root * pi), _damped_root(g, root / pi))
        return Fisher(layers, classes)

    @jax.default_matmul_precision("highest")
    def factors(self, forward: Forward) -> dict[str, tuple[Array, Array]]:
        """Compute A and G of this step's rows, by layer."""
        context = forward.context
        valid = forward.valid
        inputs, gradients_for = context.layer_gradients(context.student, forward.x, valid)
        p = jax.nn.softmax(masked(forward.logits, forward.seen))
        weight = valid * jnp.where(forward.replayed, forward.seen.sum() / self.task_classes, 1)
        # Any s with E[s sᵀ] = I gives Σ_c p_c (e_c − p)(e_c − p)ᵀ. Signs have the least variance.
        if self.samples:
            signs = jax.random.rademacher(forward.key, (self.samples, *p.shape)) / self.samples**0.5
        else:
            signs = jnp.eye(p.shape[1])

        def add(sums: dict[str, Array], s: Array) -> tuple[dict[str, Array], None]:
            scaled = s * jnp.sqrt(weight[:, None] * p)
            deltas = gradients_for(scaled - scaled.sum(1, keepdims=True) * p)
            return {n: sums[n] + _gram(d, valid) / d.shape[1] for n, d in deltas.items()}, None

        matrices = layer_matrices(forward.params)
        zeros = {name: jnp.zeros((matrices[name].shape[1],) * 2) for name in inputs}
        g, _ = lax.scan(add, zeros, signs)
        return {name: (_gram(a, valid), g[name]) for name, a in inputs.items()}


def _gram(vectors: Array, valid: Array) -> Array:
    """Sum the outer products of `vectors[rows, positions]` over positions, for the mean row."""
    flat = jnp.where(valid[:, None, None], vectors, 0).reshape(-1, vectors.shape[-1])
    return flat.T @ flat / valid.sum()


def _damped_root(matrix: Array, damping: Array) -> Array:
    floor = 1e-7 * jnp.trace(matrix)  # With less, rounding could make it indefinite.
    return jnp.linalg.cholesky(matrix + jnp.maximum(damping, floor) * jnp.eye(len(matrix)))
