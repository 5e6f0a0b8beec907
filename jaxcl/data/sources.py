"""The data sets that `data.source` can name."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import platformdirs

from jaxcl.data import cifar, digits, mini_imagenet, mnist
from jaxcl.data.dataset import Dataset
from jaxcl.data.files import MissingFile
from jaxcl.errors import InputError


class Source(NamedTuple):
    read: Callable[[Path, int | None], Dataset]  # From its folder and the classes that are needed.
    how_to_get: str


SOURCES = {
    "digits": Source(lambda *_: digits.load(), ""),
    "mnist": Source(
        lambda folder, _: mnist.load(folder),
        "Download train-images-idx3-ubyte.gz, train-labels-idx1-ubyte.gz, "
        "t10k-images-idx3-ubyte.gz and t10k-labels-idx1-ubyte.gz from "
        "https://storage.googleapis.com/cvdf-datasets/mnist/ into {folder}",
    ),
    "cifar10": Source(
        lambda folder, _: cifar.load_cifar10(folder),
        "Download https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz "
        "and unpack it in {folder}",
    ),
    "cifar100": Source(
        lambda folder, _: cifar.load_cifar100(folder),
        "Download https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz "
        "and unpack it in {folder}",
    ),
    "mini_imagenet": Source(
        mini_imagenet.load,
        "The images are ImageNet's, and need its licence (https://image-net.org); "
        "https://github.com/yaoyao-liu/mini-imagenet-tools has the CSV files and cuts the set. "
        "Put train.csv, val.csv, test.csv and one flat folder images/ in {folder}",
    ),
}


def load(
    source: str,
    data_dir: str | os.PathLike[str] | None = None,
    classes: int | None = None,
    train_per_class: int | None = None,
) -> Dataset:
    root = data_dir or os.environ.get("JAXCL_DATA_DIR") or platformdirs.user_cache_dir("jaxcl")
    folder = Path(os.path.expanduser(root)).absolute() / source
    try:
        dataset = SOURCES[source].read(folder, classes)
    except MissingFile as error:
        advice = SOURCES[source].how_to_get.format(folder=folder)
        raise InputError(
            f"Data for {source} is missing. {error}\n{advice}, or point --data-dir or "
            f"JAXCL_DATA_DIR at the folder that holds {source}/."
        ) from None
    dataset = dataset.subset(classes, train_per_class)
    dataset.check(str(folder))
    return dataset
