"""Find what flatters an accuracy: a column that gives the label away, and repeated examples."""

import dataclasses

import numpy as np

from jaxcl.data.dataset import Dataset, row_hashes
from jaxcl.data.files import matches
from jaxcl.data.inputs import blocks
from jaxcl.data.settings import Arrays, Data
from jaxcl.errors import InputError

_RANGES = "each class has its own range of values"
_LEAST_CHANGES = 15  # Where chance gives fewer changes of label, having none means nothing.


def check_columns(dataset: Dataset, place: str, data: Data) -> None:
    """Refuse feature vectors of which one column alone tells the class."""
    total, width = dataset.train.x.shape
    count = min(max(4096, 20 * dataset.classes), max(64, 2**22 // width))
    rows = np.sort(np.random.default_rng(0).permutation(total)[:count])
    x = dataset.train.x[rows]
    distinct = np.sort(np.unique(row_hashes(x), return_index=True)[1])
    x = x[distinct]
    y = np.unique(dataset.train.y[rows][distinct], return_inverse=True)[1]
    names = dataset.feature_names or range(width)
    has_groups = dataset.train.group is not None
    found = {column: _leak(x[:, column], y, total, has_groups) for column in range(width)}
    measured = [column for column, how in found.items() if how == _RANGES]
    if measured and _are_apart(np.delete(x, measured, 1), y):
        found |= dict.fromkeys(measured, "")
    found = {c: how for c, how in found.items() if not matches(f"{names[c]}", data.trust)}
    leaking = [column for column, how in found.items() if how]
    if leaking:
        listed = ",".join(f"{names[column]}".replace(",", "?") for column in leaking)
        is_table = dataset.feature_names and not isinstance(data.source, Arrays)
        remove = f"set data.exclude={listed}" if is_table else "delete it"
        raise InputError(
            f"In {place}, the column {listed} gives the label away: {found[leaking[0]]}. If it is "
            f"an id, a counter or made from the label, {remove}. If it is a true feature, set "
            f"data.trust={listed}. If it says which rows belong together, make it the group."
        )


def _leak(values: np.ndarray, y: np.ndarray, total: int, has_groups: bool) -> str:
    """Say how a column tells the labels, or return "". It is a sample of `total` rows, in order.

    With the rows sorted by the column, the measure is how seldom the label changes from one row to
    the next, against how often it would by chance.
    """
    values = values.astype(np.float64)
    shares = np.bincount(y) / len(y)
    order = np.lexsort((np.random.default_rng(0).random(len(y)), values))
    changes = np.diff(y[order]) != 0
    tied = np.diff(values[order]) == 0
    if tied.all():
        return ""
    chance = 1 - np.square(shares).sum()
    seen, expected = np.array([changes.sum(), chance * len(y)]) - (len(shares) - 1)
    steps = np.diff(values)
    is_varied = tied.mean() < 0.5
    is_rounded = np.abs(values).min() > 2**24  # As float32 makes neighbouring time stamps equal.
    is_sorted = (is_varied or is_rounded) and ((steps >= 0).all() or (steps <= 0).all())
    is_dense = not (values % 1).any() and np.ptp(values) < 2 * total
    is_serial = is_dense and (is_rounded or not tied.any())
    if (is_sorted or is_serial) and len(y) >= 12 and seen < expected / 2:
        return "it numbers rows that were in the order of their classes"
    if expected < _LEAST_CHANGES:
        return ""
    if seen <= expected / 50:
        return _RANGES if (~tied).sum() >= 2 * len(shares) else "it is the label in another form"
    if is_varied:
        return ""
    # A subject's number does this, which is harmless once subjects are kept to one side.
    if not has_groups and changes[tied].mean() <= chance / 50:
        return "each of its values has one class"
    of_class = np.zeros(len(shares))
    of_class[y] = values
    return "each class has one of its values" if (of_class[y] == values).all() else ""


def _are_apart(x: np.ndarray, y: np.ndarray) -> bool:
    """Tell whether these columns separate the classes too, so that others give nothing away."""
    means = np.stack([x[y == label].mean(0) for label in range(y.max() + 1)])
    scale = (x - means[y]).std(0) + 1e-12
    means = (means - x.mean(0)) / scale
    x = (x - x.mean(0)) / scale
    nearest = (2 * x @ means.T - np.square(means).sum(1)).argmax(1)
    return not x.size or (nearest == y).mean() >= 0.985


def find_repeats(dataset: Dataset, place: str, data: Data) -> str | None:
    """Describe the examples that repeat a training example, unless they are too few to matter.

    They flatter the test set or, within the training set, the probe. Up to 1% stay, as published
    data has them. Over 10% are a mistake or are meant, and only the user knows which.
    """
    counts = {"test": dataset.summary.repeats_in_test, "training": dataset.summary.repeats_in_train}
    sizes = {"test": len(dataset.test.y), "training": len(dataset.train.y)}
    found = [f"{n:,} of {sizes[name]:,} {name} {dataset.noun}" for name, n in counts.items() if n]
    note = f"In {place}, {' and '.join(found)} repeat a training {dataset.noun[:-1]}."
    share = max(counts[name] / sizes[name] for name in counts)
    if share > 0.1 and not data.repeats:
        raise InputError(
            f"{note} Was a file copied under another's name? To leave the copies out, set "
            f"data.repeats=drop. If {dataset.noun} coincide by nature, set data.repeats=keep."
        )
    return note if share > (0 if data.repeats == "drop" else 0.01) else None


def without_repeats(dataset: Dataset, place: str) -> Dataset:
    trained, tested = (
        np.concatenate([row_hashes(block) for block in blocks(split.x)])
        for split in (dataset.train, dataset.test)
    )
    train = dataset.train.take(np.sort(np.unique(trained, return_index=True)[1]))
    test = dataset.test.take(~np.isin(tested, trained))
    distinct = dataclasses.replace(dataset, train=train, test=test)
    distinct.check(f"{place} without its repeats")
    return distinct
