"""Which rows of the stream go to a learner's probe.

Every fifth row of a class is due. Wrong labels in the probe would vouch for a model that has learnt
them, so a due row is taken only if the served model agreed with half of the four before it. Asking
about the row itself would fill the probe with easy rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_EVERY = 5


class Tally(NamedTuple):
    """For each class. Counting across calls makes the choice independent of their sizes.

    The field names are a stored format.
    """

    arrived: Sequence[int] = ()  # Its rows so far.
    agreed: Sequence[int] = ()  # Of those since the last due one.


def held_out(
    units: np.ndarray, agrees: np.ndarray, tally: Tally, room: np.ndarray
) -> tuple[np.ndarray, Tally]:
    """[rows] Those of a batch that go to the probe, and the tally after it.

    `agrees[rows]` is whether the served model gave each its label, and `room[classes]` is how many
    more the probe wants.
    """
    arrived, agreed = (list(own) + [0] * (len(room) - len(own)) for own in tally)
    held, room = np.zeros(len(units), bool), room.copy()
    for row, unit in enumerate(units):
        arrived[unit] += 1
        if arrived[unit] % _EVERY:
            agreed[unit] += int(agrees[row])
        else:
            held[row] = room[unit] > 0 and agreed[unit] >= _EVERY // 2
            room[unit] -= held[row]
            agreed[unit] = 0
    return held, Tally(tuple(arrived), tuple(agreed))
