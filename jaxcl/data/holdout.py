"""Choose examples to hold out of each stratum, for a test set or a validation set (the probe)."""

import numpy as np


def members(strata: np.ndarray, count: int) -> list[np.ndarray]:
    """List the indices of the examples in each of `count` strata, ascending."""
    ends = np.cumsum(np.bincount(strata, minlength=count))
    return np.split(np.argsort(strata, kind="stable"), ends[:-1])


def whole_groups(
    strata: np.ndarray, group: np.ndarray, wanted: np.ndarray, keep: int
) -> np.ndarray:
    """Return a mask [examples] of whole groups with about `wanted[s]` examples of stratum s.

    A stratum is left with at least `keep` groups, and so may get nothing. The choice is random, but
    always the same.
    """
    pairs, sizes = np.unique(group.astype(np.int64) * len(wanted) + strata, return_counts=True)
    pair_group, pair_stratum = np.divmod(pairs, len(wanted))
    starts = np.searchsorted(pair_group, np.arange(pair_group[-1] + 2))
    groups_left = np.bincount(pair_stratum, minlength=len(wanted))
    floor = np.where(wanted > 0, keep, 1)
    held = np.zeros_like(wanted)
    taken = np.zeros(len(starts) - 1, bool)

    def take_while_short(order: np.ndarray, least: np.ndarray, most: np.ndarray) -> None:
        for g in order[~taken[order]]:
            within, rows = (a[starts[g] : starts[g + 1]] for a in (pair_stratum, sizes))
            fits = (groups_left[within] > floor[within]) & (held[within] + rows <= most[within])
            if (held[within] < least[within]).any() and fits.all():
                taken[g] = True
                held[within] += rows
                groups_left[within] -= 1
                if (held >= least).all():
                    return

    order = np.random.default_rng(0).permutation(len(taken))
    take_while_short(order, wanted, np.where(wanted > 0, 1.5 * wanted, np.inf))
    # Strata whose other groups are too large for that get the smallest that they have.
    by_size = order[np.argsort(np.bincount(group)[order], kind="stable")]
    if (held < wanted / 2).any():
        take_while_short(by_size, wanted / 2, np.full(len(wanted), np.inf))
    return taken[group]
