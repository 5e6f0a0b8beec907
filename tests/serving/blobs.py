"""Well-separated classes and one tiny learner, so that these tests share their programs."""

import numpy as np

from jaxcl import Learner
from tests.support import tiny


def blobs(classes, rows, seed=0):
    """So many rows in all, of these classes in turn."""
    y = np.resize(classes, rows)
    return (8 * np.eye(6)[y] + np.random.default_rng(seed).normal(size=(rows, 6))).astype("f4"), y


PROBE = blobs(range(6), 300, seed=100)
TEST = blobs(range(4), 400, seed=101)


def learner(**options):
    return Learner(PROBE[0], 6, "er", tiny(), **{"probe": PROBE} | options)


def taught(**options):
    """One that knows the first four classes well."""
    own = learner(**options)
    own.observe(*blobs(range(4), 800))
    return own


def swapped(seed=1):
    x, y = blobs(range(4), 512, seed)
    return x, (y + 1) % 4


def accuracy(model):
    return (model.predict(TEST[0]) == TEST[1]).mean()
