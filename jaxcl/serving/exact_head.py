"""`random_lda` in NumPy's float64, as a learner keeps it. Nothing here changes its arguments.

float64 is what lets rows be taken out again exactly, and NumPy answers one row in a fraction of
the time that a dispatch takes. The state has the inverse of Σ, so no step has to solve for it.
"""

from typing import NamedTuple

import numpy as np

from jaxcl.errors import InputError
from jaxcl.methods.parts.streaming_heads import RandomLDA, Scatter, lift_for, random_features

_BLOCK = 256  # Rows of one update, which costs their cube.
_PENDING = 1 / 16  # Of the size. Writing the inverse costs as much as reading it for many rows.
_NONE = 1e-9  # The share of a class's weight that is taken for rounding.
_EXACT_UP_TO = 1e12  # Of peak² / the weight that remains, with which the inverse's error grows.


class Fit(NamedTuple):
    """Its field names are a stored format. Σ⁻¹ = inverse − leftᵀ right."""

    projection: np.ndarray  # [features + 1, size] float32
    lift: np.ndarray
    counts: np.ndarray  # [classes] The sum of each one's weights.
    means: np.ndarray  # [classes, size]
    solved: np.ndarray  # [classes, size] means Σ⁻¹
    inverse: np.ndarray  # [size, size]
    left: np.ndarray  # [rows, size]
    right: np.ndarray
    step: np.ndarray
    # In half-lives, below 1. Old rows do not fade within it: new ones weigh 2 ** age instead.
    age: np.ndarray
    peak: np.ndarray = np.array(0.0)  # The largest sum of weights that rows were taken out of.

    @property
    def seen(self) -> np.ndarray:
        return self.counts > 0


def empty(part: RandomLDA, features: int, columns: int, seed: int) -> Fit:
    """Start with no class. `columns` is the squared length that the features usually have."""
    size = part.size_for(features)
    projection = np.random.default_rng(seed).normal(0, (2 / size) ** 0.5, (features + 1, size))
    inverse = np.diag(np.full(size, 1 / part.ridge))
    return _fit(projection, lift_for(columns), np.zeros(0), np.zeros((0, size)), inverse, 0)


def from_run(own: Scatter, classes: int, step: int) -> Fit:
    """Go on from the part's state, of which the first `classes` are in use."""
    counts, means = (np.array(each[:classes], float) for each in own.classes)
    root = np.array(own.root, float)
    projection = np.asarray(own.projection)
    return _fit(projection, lift_for(len(projection) - 1), counts, means, root @ root.T, step)


def added(fit: Fit, features: np.ndarray, units: np.ndarray, weights: np.ndarray) -> Fit:
    """Add [rows, features]."""
    for start in range(0, len(units), _BLOCK):
        rows = slice(start, start + _BLOCK)
        h = random_features(features[rows].astype(float), fit.projection, fit.lift)
        fit = _with_points(fit, h, units[rows], weights[rows])
    return fit


def removed(fit: Fit, features: np.ndarray, units: np.ndarray, weights: np.ndarray) -> Fit:
    """Take out rows that were added with these weights."""
    peak = max(float(fit.peak), fit.counts.sum())
    rest = fit.counts.sum() - weights.sum()
    if peak**2 > _EXACT_UP_TO * (1 + rest):
        raise InputError(
            f"Of a total weight of {peak:.3g}, only {abs(rest):.3g} would remain, and rounding "
            "would swamp that. Nothing was forgotten. Teach a new Learner the other rows."
        )
    # Each row could be read back from `left`.
    return _folded(added(fit._replace(peak=np.array(peak)), features, units, -weights))


def faded_and_added(
    fit: Fit,
    features: np.ndarray,
    units: np.ndarray,
    weights: np.ndarray,
    rate: float,
    ridge: float,
) -> Fit:
    """Add rows in their order, while each halves the weight of all before it `rate` times."""
    ages = fit.age + rate * np.arange(1, len(units) + 1)
    # Halving costs the cube of the size, so it is done once for many rows, and before the last.
    whole = np.floor(ages[-1])
    if whole:
        fit = _scaled(fit, 0.5 ** min(whole, 60), ridge)
    fit = added(fit, features, units, weights * 2 ** np.maximum(ages - whole, -60))
    return fit._replace(age=np.array(ages[-1] - whole))


def merged(fit: Fit, unit: int, into: int) -> Fit:
    """Give one class's rows to another, as one heavy row at its mean. Its unit is then unused."""
    return _with_points(fit, fit.means[[unit]], np.array([into]), fit.counts[[unit]])


def without(fit: Fit, unit: int) -> Fit:
    """Delete a class, so that the later ones move up. Its scatter stays in Σ."""
    counts, means, solved = (np.delete(a, unit, 0) for a in (fit.counts, fit.means, fit.solved))
    return _folded(fit._replace(counts=counts, means=means, solved=solved))


def with_classes(fit: Fit, classes: int) -> Fit:
    """Append classes that have no rows, up to so many in all."""
    more = classes - len(fit.counts)
    if more <= 0:
        return fit
    means, solved = (np.pad(a, [(0, more), (0, 0)]) for a in (fit.means, fit.solved))
    return fit._replace(counts=np.pad(fit.counts, (0, more)), means=means, solved=solved)


def _with_points(fit: Fit, h: np.ndarray, units: np.ndarray, weights: np.ndarray) -> Fit:
    """Update the means and S as Chan et al. do, and the inverse by Woodbury's identity."""
    members = (units == np.arange(len(fit.counts))[:, None]) * weights  # [classes, rows]
    counts = fit.counts + members.sum(1)
    remains = counts > _NONE * fit.counts
    shifts = members / np.where(remains, counts, np.inf)[:, None]
    offsets = h - fit.means[units]
    gain = np.diag(weights) - members.T @ shifts  # S gains offsetsᵀ gain offsets.

    left = offsets @ fit.inverse - offsets @ fit.left.T @ fit.right
    right = np.linalg.solve(np.eye(len(h)) + gain @ (left @ offsets.T), gain) @ left
    means = (fit.means + shifts @ offsets) * remains[:, None]
    solved = (fit.solved + shifts @ left) * remains[:, None] - means @ left.T @ right
    fit = fit._replace(counts=counts * remains, means=means, solved=solved)
    fit = fit._replace(left=np.vstack([fit.left, left]), right=np.vstack([fit.right, right]))
    return _folded(fit) if len(fit.left) > _PENDING * len(fit.inverse) else fit


def _folded(fit: Fit) -> Fit:
    inverse = fit.left.T @ -fit.right
    inverse += fit.inverse
    return fit._replace(inverse=inverse, left=fit.left[:0].copy(), right=fit.left[:0].copy())


def _scaled(fit: Fit, factor: float, ridge: float) -> Fit:
    """Multiply all weights by `factor`: Σ becomes factor Σ + (1 − factor) λI."""
    fit = _folded(fit)
    mixed = (1 - factor) * ridge * fit.inverse
    mixed[np.diag_indices_from(mixed)] += factor
    inverse = np.linalg.solve(mixed, fit.inverse)
    # A class that has faded for a thousand half-lives is still a class.
    counts = np.maximum(fit.counts * factor, 1e-30 * fit.seen)
    return fit._replace(counts=counts, solved=fit.means @ inverse, inverse=inverse)


def _fit(
    projection: np.ndarray,
    lift: float,
    counts: np.ndarray,
    means: np.ndarray,
    inverse: np.ndarray,
    step: int,
) -> Fit:
    none = np.zeros((0, len(inverse)))
    fixed = projection.astype(np.float32), np.array(lift, np.float32)
    solved = means @ inverse
    return Fit(*fixed, counts, means, solved, inverse, none, none, np.array(step), np.array(0.0))
