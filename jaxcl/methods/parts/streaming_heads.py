"""Heads that are fitted in closed form, one batch at a time, with no memory and no boundaries.

On fixed features each equals its solution for all the examples so far, in whatever order and
batches they came. So nothing is forgotten, and there is no gap.
"""

import math
from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve, solve_triangular
from pydantic import Field

from jaxcl.methods import Context, Head, Part, Setup, Update, Weights, bounds, static, unit

exactly = jax.default_matmul_precision("highest")  # An accelerator's default would spoil them.
Regulariser = Annotated[float, Field(ge=0.01, le=1e9)]  # With less, float32 fails.
AnyArray = Any  # JAX's, or NumPy's for a `Learner`, which fits `RandomLDA` in float64.


class Means(NamedTuple):
    counts: Array  # [classes]
    means: Array  # [classes, features]


class LinearHead(Head):
    def logits(self, features: Array) -> Array:
        return features @ self.kernel + self.bias


class StreamingMeans(Part):
    """The class whose mean feature is nearest.

    Attributes:
        distance: "euclidean", or "cosine" as in SimpleCIL (Zhou et al., 2024), which misses a class
            that lies at the origin.
    """

    name = "means"
    distance: Literal["cosine", "euclidean"] = static(default="euclidean")

    def init(self, setup: Setup) -> Means:
        """Start with no class's mean."""
        return _no_means(setup)

    @exactly
    def after_step(self, update: Update, own: Means) -> Means:
        """Move the means."""
        return _added(own, update, _features(update))[0]

    def eval_weights(self, context: Context, weights: Weights, own: Means) -> Weights:
        """Make the means the head."""
        head = Head(unit(own.means).T, jnp.zeros(len(own.means)))
        if self.distance == "euclidean":
            head = LinearHead(own.means.T, -jnp.square(own.means).sum(1) / 2)
        return weights.with_head(head.only(own.counts > 0))


class Pooled(NamedTuple):
    classes: Means
    root: Array  # [features, features] root rootᵀ = (S + λI)⁻¹


class StreamingLDA(Part):
    """Linear discriminant analysis (Hayes and Kanan, 2020), with S the scatter within classes:

        z_c = fᵀ (S + λI)⁻¹ μ_c − ½ μ_cᵀ (S + λI)⁻¹ μ_c        λ = prior · features

    A fixed λ, where the paper's grows with the examples, lets the inverse be updated.

    Attributes:
        prior: The examples of unit variance, for each feature, that S starts from.
    """

    name = "lda"
    prior: Regulariser = 1.0

    def init(self, setup: Setup) -> Pooled:
        """Start with S = 0."""
        size = setup.feature_count("slda")
        return Pooled(_no_means(setup), jnp.eye(size) * lax.rsqrt(jnp.float32(self.prior * size)))

    @exactly
    def after_step(self, update: Update, own: Pooled) -> Pooled:
        """Move the means, and add the batch to S."""
        classes, deviations = _added(own.classes, update, _features(update))
        return Pooled(classes, _with_rows(own.root, deviations)[0])

    @exactly
    def eval_weights(self, context: Context, weights: Weights, own: Pooled) -> Weights:
        """Make the discriminant the head, scaled so that its logits are log-probabilities."""
        counts, means = own.classes
        # About the overall mean, which shifts all logits alike and spares their digits.
        centre = counts @ means / jnp.maximum(counts.sum(), 1)
        examples = counts.sum() + self.prior * len(centre)
        kernel = own.root @ ((means - centre) @ own.root).T * examples
        bias = -((means + centre).T * kernel).sum(0) / 2
        return weights.with_head(LinearHead(kernel, bias).only(counts > 0))


class RandomHead(Head):
    projection: Array  # [features, size]

    def logits(self, features: Array) -> Array:
        return _projected(features, self.projection) @ self.kernel + self.bias


class Ridge(NamedTuple):
    projection: Array  # [features, size] R
    root: Array  # [size, size] root rootᵀ = (HᵀH + λI)⁻¹
    solution: Array  # [size, classes]
    counts: Array  # [classes]


class RandomRidge(Part):
    """RanPAC's head (McDonnell et al., 2023): ridge regression on random features.

        h = relu(f R / ‖f‖)        z = h (HᵀH + λI)⁻¹ HᵀY

    R is drawn so that ‖h‖ is about 1. λ then means the same for any features and any number of
    examples, so it is fixed beforehand, where the paper searches for it after each task.

    Attributes:
        size: The random features. The state has its square in floats.
        ridge: λ.
    """

    name = "ridge"
    size: bounds.PositiveCount = static(default=10_000)
    ridge: Regulariser = 0.3

    def init(self, setup: Setup) -> Ridge:
        """Draw R."""
        shape = setup.feature_count("ranpac"), self.size
        projection = jax.random.normal(setup.key, shape) * (2 / self.size) ** 0.5
        root = jnp.eye(self.size) * lax.rsqrt(jnp.float32(self.ridge))
        solution = jnp.zeros((self.size, setup.classes))
        return Ridge(projection, root, solution, jnp.zeros(setup.classes))

    @exactly
    def after_step(self, update: Update, own: Ridge) -> Ridge:
        """Make one step of recursive least squares."""
        h = _projected(_features(update), own.projection)
        targets = _members(update, own.counts)
        root, gain = _with_rows(own.root, h)
        solution = own.solution + gain @ (targets - h @ own.solution)
        return Ridge(own.projection, root, solution, own.counts + targets.sum(0))

    def eval_weights(self, context: Context, weights: Weights, own: Ridge) -> Weights:
        """Make the regression the head."""
        head = RandomHead(own.solution, jnp.zeros_like(own.counts), own.projection)
        return weights.with_head(head.only(own.counts > 0))


class AngleHead(Head):
    projection: Array  # [features + 1, size]
    lift: Array

    def logits(self, features: Array) -> Array:
        return random_features(features, self.projection, self.lift) @ self.kernel + self.bias


class Scatter(NamedTuple):
    projection: Array
    classes: Means
    root: Array  # [size, size] root rootᵀ = (S + λI)⁻¹


class RandomLDA(Part):
    """`Discriminant`'s rule on `RandomRidge`'s features, near to KLDA (Momeni et al., 2025).

        h = relu(unit([f, √features / 2]) R)        Σ = S + λI        d_c = μ_c − mean_c μ_c
        score_c = (h − mean_c μ_c)ᵀ Σ⁻¹ d_c / sqrt(d_cᵀ Σ⁻¹ d_c)

    S is the scatter within classes. A class counts the same however few examples it has. The
    appended number keeps the distance from the centre, which scaling to length 1 would lose.

    Attributes:
        size: The random features. None is 16 for each feature, from 1,000 to 5,000.
        ridge: λ.
    """

    name = "random_lda"
    size: bounds.PositiveCount | None = static(default=None)
    ridge: Regulariser = 0.3

    def size_for(self, features: int) -> int:
        """Count the random features for so many inputs."""
        return self.size or min(max(16 * features, 1000), 5000)

    def init(self, setup: Setup) -> Scatter:
        """Draw R, so that ‖h‖ is about 1."""
        features = setup.feature_count("random_lda")
        size = self.size_for(features)
        projection = jax.random.normal(setup.key, (features + 1, size)) * (2 / size) ** 0.5
        classes = Means(jnp.zeros(setup.classes), jnp.zeros((setup.classes, size)))
        return Scatter(projection, classes, jnp.eye(size) * lax.rsqrt(jnp.float32(self.ridge)))

    @exactly
    def after_step(self, update: Update, own: Scatter) -> Scatter:
        """Move the means, and add the batch to S."""
        assert update.features is not None
        h = random_features(update.features, own.projection, lift_for(len(own.projection) - 1))
        h = jnp.where(_is_new(update), h, 0)
        classes, deviations = _added(own.classes, update, h)
        return Scatter(own.projection, classes, _with_rows(own.root, deviations)[0])

    @exactly
    def eval_weights(self, context: Context, weights: Weights, own: Scatter) -> Weights:
        """Make the discriminant the head."""
        counts, means = own.classes
        kernel, bias = by_angle(counts, means, means @ own.root @ own.root.T)
        lift = jnp.float32(lift_for(len(own.projection) - 1))
        return weights.with_head(AngleHead(kernel, bias, own.projection, lift))


class MahalanobisHead(Head):
    """Its kernel is [classes, features, features], and whitens each class."""

    means: Array

    def logits(self, features: Array) -> Array:
        f = unit(features)

        def distances(c: Array) -> Array:
            def measured() -> Array:
                return jnp.square((f - self.means[c]) @ self.kernel[c]).sum(1)

            return lax.cond(self.bias[c] == 0, measured, lambda: jnp.zeros_like(f[:, 0]))

        return self.bias - lax.map(distances, jnp.arange(len(self.bias))).T


class Covariances(NamedTuple):
    classes: Means
    scatter: Array  # [classes, features, features]
    whitening: Array  # The same shape: whitening whiteningᵀ = C⁻¹


class ClassCovariances(Part):
    """FeCAM (Goswami et al., 2023): the Mahalanobis distance to each class, of unit features.

        S = Σ_c + γ mean(diag Σ_c) I        C_ij = S_ij / sqrt(S_ii S_jj)
        z_c = −(f − μ_c)ᵀ C⁻¹ (f − μ_c)

    An example changes all of C, so each step factors it anew for the classes that it has. A
    class of one example has C = γ / (1 + γ) I, as others have where their examples do not vary.
    With I, it would seem nearer to everything.

    Attributes:
        shrinkage: γ.
    """

    name = "covariances"
    shrinkage: Regulariser = 1.0

    def init(self, setup: Setup) -> Covariances:
        """Start with no class's covariance."""
        size = setup.feature_count("fecam")
        return Covariances(_no_means(setup), *jnp.zeros((2, setup.classes, size, size)))

    @exactly
    def after_step(self, update: Update, own: Covariances) -> Covariances:
        """Update the classes of the batch."""
        classes, deviations = _added(own.classes, update, unit(_features(update)))
        members = _members(update, classes.counts)
        identity = jnp.eye(deviations.shape[1])
        (present,) = jnp.nonzero(members.any(0), size=len(classes.counts))

        def update_class(i: Array, tables: tuple[Array, Array]) -> tuple[Array, Array]:
            scatter, whitening = tables
            c = present[i]
            rows = deviations * members[:, c, None]
            scatter = scatter.at[c].add(rows.T @ rows)
            s = scatter[c]
            variance = s.diagonal().mean()
            s += (self.shrinkage * variance + 1e-12) * identity
            scale = lax.rsqrt(s.diagonal())
            share = jnp.where(variance > 1e-12, 1, self.shrinkage / (1 + self.shrinkage))
            lower = jnp.linalg.cholesky(share * s * scale * scale[:, None])
            return scatter, whitening.at[c].set(solve_triangular(lower, identity, lower=True).T)

        return Covariances(classes, *lax.fori_loop(0, members.any(0).sum(), update_class, own[1:]))

    def eval_weights(self, context: Context, weights: Weights, own: Covariances) -> Weights:
        """Make the distances the head."""
        counts, means = own.classes
        head = MahalanobisHead(own.whitening, jnp.zeros_like(counts), means)
        return weights.with_head(head.only(counts > 0))


def lift_for(features: int) -> float:
    """Return half the length of so many standardised features."""
    return math.sqrt(features) / 2


def random_features(features: AnyArray, projection: AnyArray, lift: AnyArray) -> AnyArray:
    """Turn [rows, features] into [rows, size]."""
    length = ((features * features).sum(1, keepdims=True) + lift * lift) ** 0.5
    return (features @ projection[:-1] + lift * projection[-1]).clip(0) / length


def by_angle(counts: AnyArray, means: AnyArray, solved: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return a head's kernel and bias. `means` is [classes, size], and `solved` is means Σ⁻¹."""
    present = counts > 0
    shares = present / present.sum().clip(1)
    centre = shares @ means
    directions = solved - shares @ solved
    lengths = (((means - centre) * directions).sum(1).clip(0) + 1e-12) ** 0.5
    # One factor for all classes, which makes the scores about as large as LDA's logits.
    kernel = directions.T * (present * counts.sum() * (shares @ lengths) / lengths)
    return kernel, -centre @ kernel - 1e20 * ~present


def _no_means(setup: Setup) -> Means:
    size = setup.feature_count("A streaming head")
    return Means(jnp.zeros(setup.classes), jnp.zeros((setup.classes, size)))


def _features(update: Update) -> Array:
    """Return [rows, features], with zeros for padding and for rows that were counted before."""
    assert update.features is not None
    return jnp.where(_is_new(update), update.features, 0)


def _members(update: Update, counts: Array) -> Array:
    """Return one-hot labels, [rows, classes], with zeros where `_features` has them."""
    return jax.nn.one_hot(update.forward.y, len(counts)) * _is_new(update)


def _projected(features: Array, projection: Array) -> Array:
    return jax.nn.relu(unit(features) @ projection)


def _added(before: Means, update: Update, features: Array) -> tuple[Means, Array]:
    """Return the new means, and rows whose outer products the scatter within classes gains.

    This is Welford's update for each example in turn, all at once.
    """
    members = _members(update, before.counts)
    offsets = features - members @ before.means
    earlier = jnp.tril(members @ members.T, -1)
    count = (members @ before.counts + earlier.sum(1))[:, None]
    deviations = offsets - earlier @ offsets / jnp.maximum(count, 1)
    deviations *= jnp.sqrt(count / (count + 1))
    counts = before.counts + members.sum(0)
    means = before.means + members.T @ offsets / jnp.maximum(counts, 1)[:, None]
    return Means(counts, means), deviations


def _with_rows(root: Array, rows: Array) -> tuple[Array, Array]:
    """Turn a square root of P into one of P′ = (P⁻¹ + rowsᵀ rows)⁻¹, and give P′ rowsᵀ too.

    This is Woodbury's identity in square-root form (Andrews, 1968). Updating P itself would lose
    twice the digits, and in float32 its positive definiteness.
    """
    f = rows @ root
    identity = jnp.eye(len(rows))
    lower = jnp.linalg.cholesky(identity + f @ f.T)
    u = root @ f.T
    inner = solve_triangular(lower.T, solve_triangular(lower + identity, identity, lower=True))
    return root - u @ (inner @ f), u @ cho_solve((lower, True), identity)


def _is_new(update: Update) -> Array:
    return (update.forward.valid & ~update.forward.replayed)[:, None]
