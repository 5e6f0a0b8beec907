"""The UCI handwritten digits, which ship with the package. `digits.txt` has their credit."""

from pathlib import Path

import numpy as np

from jaxcl.data.dataset import Dataset, Split, rank_in_class


def load() -> Dataset:
    """Every fifth image of each class is a test image."""
    table = np.loadtxt(Path(__file__).with_name("digits.csv.gz"), np.uint8, delimiter=",")
    rows = Split(table[:, :-1].reshape(-1, 8, 8, 1), table[:, -1].astype(np.int32))
    is_test = rank_in_class(rows.y) % 5 == 4
    return Dataset(rows.take(~is_test), rows.take(is_test), tuple("0123456789"))
