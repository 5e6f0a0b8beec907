"""Check a user's inputs, labels and ids, and make them a data set with a test set."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxcl.data import holdout, labels
from jaxcl.data.dataset import Dataset, Origin, Split
from jaxcl.data.inputs import Inputs
from jaxcl.data.readers.images import decoding
from jaxcl.data.settings import Reading
from jaxcl.errors import InputError


def assemble_images(
    place: Path,
    files: Mapping[str, Sequence[decoding.File]],
    columns: Mapping[str, np.ndarray],
    data: Reading,
) -> Dataset:
    """Do as `assemble` does, with each split's image files for its inputs."""
    every = [file for images in files.values() for file in images]
    shape, notes = decoding.common_shape(every, data.image_size, data.network_side)
    x = {split: decoding.decode_lazily(images, shape) for split, images in files.items()}
    return assemble(str(place), x, columns).with_notes(*notes)


def assemble(
    source: str,
    x: Mapping[str, Inputs],
    columns: Mapping[str, np.ndarray],
    where: Callable[[str], str] | None = None,
) -> Dataset:
    """Make a data set of `x`, with "train" and maybe "test", and columns such as "y_train".

    `where` names such an entry for a message. With no "test", the result's `test` is its `train`,
    until `read_with_test_set` splits one off.
    """
    where = where or (lambda key: f"{key} of {source}")
    fields: dict[str, dict[str, np.ndarray]] = {split: {} for split in x}
    names: dict[str, tuple[str, ...]] = {}
    for field in Split._fields[1:]:
        keys = {split: f"{field}_{split}" for split in x if f"{field}_{split}" in columns}
        given = {where(key): columns[key] for key in keys.values()}
        names[field], numbers = labels.encode(given, whole=field == "y")
        for (split, key), column in zip(keys.items(), numbers, strict=True):
            if len(column) != len(x[split]):
                raise InputError(
                    f"{where(key)} has {len(column):,} values for the {len(x[split]):,} rows of "
                    f"{where(f'x_{split}')}."
                )
            fields[split][field] = column
    if len(names["y"]) < 2:
        raise InputError(f"{source} has only the class {names['y'][0]!r}, and needs two or more.")
    splits = {split: Split(x[split], **fields[split]) for split in x}
    train = splits["train"]
    dataset = Dataset(train, splits.get("test", train), names["y"], names["domain"])
    if "test" in splits and train.group is not None and dataset.test.group is not None:
        shared = [names["group"][i] for i in np.intersect1d(train.group, dataset.test.group)]
        if shared:
            raise InputError(
                f"In {source}, group {shared[0]!r} has both training and test rows. "
                "Move it to one side, or give no test set, and one is split off by group."
            )
    return dataset


def read_with_test_set(origin: Origin, split: str | None) -> Dataset:
    """Split a test set off if none is read, and nothing suggests one. `split` is `data.split`."""
    dataset = origin.read()
    source = str(origin.place)
    has_one = dataset.test is not dataset.train
    if split and has_one == (split == "random"):
        reason = "it has a test set of its own" if has_one else "that sets no test examples apart"
        raise InputError(f"data.split={split} does not fit {source}: {reason}. Leave it unset.")
    if has_one:
        return dataset
    signs = *dataset.signs, *origin.signs
    if signs and not split:
        raise InputError(
            f"{source} shows signs of a split or of groups that jaxcl has not read. {signs[0]} To "
            "split off a fifth of each class instead, set data.split=random."
        )
    return _split_off(dataset, source)


def _split_off(dataset: Dataset, source: str) -> Dataset:
    """Hold out a test set: a fifth of each class and, if possible, of each class in each domain."""
    whole = dataset.train
    sizes = np.bincount(whole.y)
    if sizes.min() < 6:
        raise InputError(
            f"In {source}, class {dataset.class_names[sizes.argmin()]!r} has {sizes.min()} "
            f"{dataset.noun}, too few to split: it needs 6, for training, the probe and a test set."
        )
    by_domain = [] if whole.domain is None else [whole.domain * dataset.classes + whole.y]
    for strata in *by_domain, whole.y:
        is_test = _fifth(strata, whole.group)
        tested = np.bincount(whole.y[is_test], minlength=dataset.classes)
        if tested.all():
            break
    else:
        raise InputError(
            f"In {source}, class {dataset.class_names[tested.argmin()]!r} has too few groups to "
            "split: it needs 3 that can go separate ways, to training, the probe and a test set."
        )
    how = "in whole groups" if whole.group is not None else "a fifth of each class"
    dataset = dataclasses.replace(dataset, train=whole.take(~is_test), test=whole.take(is_test))
    return dataset.with_notes(
        f"{source} has no test set, so {is_test.sum():,} of its {len(is_test):,} {dataset.noun} "
        f"were split off as one, {how}. Every run gets the same."
    )


def _fifth(strata: np.ndarray, group: np.ndarray | None) -> np.ndarray:
    wanted = np.bincount(strata) // 5
    if group is not None:
        return holdout.whole_groups(strata, group, wanted, keep=2)
    random = np.random.default_rng(0)
    chosen = np.zeros(len(strata), bool)
    for rows, count in zip(holdout.members(strata, len(wanted)), wanted, strict=True):
        chosen[random.permutation(rows)[:count]] = True
    return chosen
