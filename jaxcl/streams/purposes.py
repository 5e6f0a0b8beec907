"""A random generator for each choice that a stream makes, so that adding one changes no other."""

import enum

import numpy as np


class StreamPurpose(enum.IntEnum):
    PROBE = 0
    ORDER = 1
    CLASSES = 2
    VISITS = 3
    DEALING = 4
    PIXELS = 5
    KEPT = 6
    CUTS = 7
    POOL = 8


def generator(seed: int, purpose: StreamPurpose, *more: int) -> np.random.Generator:
    return np.random.default_rng([seed, purpose, *more])
