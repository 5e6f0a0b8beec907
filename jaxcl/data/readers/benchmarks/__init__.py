"""The benchmarks that `data.source` knows by name: where to look for them, and to download them."""

# ruff: noqa: E501 (checksums)

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxcl.data import downloads
from jaxcl.data.dataset import Dataset, Origin, Split, rank_in_class
from jaxcl.data.downloads import Download
from jaxcl.data.readers.benchmarks import cifar, core50, mini_imagenet, mnist
from jaxcl.data.readers.images.finder import ImageFinder
from jaxcl.data.readers.tables import examples
from jaxcl.data.settings import Reading
from jaxcl.errors import InputError


class Benchmark(NamedTuple):
    locate: Callable[[Path, int | None], Origin | None]  # Given a folder and `data.image_size`.
    folders: tuple[str, ...]  # Under the data folder, besides its own name. Some are torchvision's.
    download: Download | None = None
    advice: str = ""  # On what to put in {folder}, where there is no download.


_MINI_IMAGENET = (
    "Its images are ImageNet's, and need that licence (https://image-net.org). Put one of these in "
    "{folder}: train.csv, val.csv and test.csv with images/; a folder for each class; the three "
    "mini-imagenet-cache-*.pkl; or the Parquet files of timm/mini-imagenet on Hugging Face"
)

_MNIST_HOSTS = (
    "https://storage.googleapis.com/cvdf-datasets/mnist/",
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
)
_MNIST = {
    "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
}
_FASHION_HOSTS = (
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
)
_FASHION = {
    "train-images-idx3-ubyte.gz": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
    "train-labels-idx1-ubyte.gz": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
    "t10k-images-idx3-ubyte.gz": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
    "t10k-labels-idx1-ubyte.gz": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
}
_FASHION_RAW = "fashion_mnist/raw", "fashion_mnist/FashionMNIST/raw", "FashionMNIST/raw"
_CIFAR_HOSTS = ("https://www.cs.toronto.edu/~kriz/",)
_CIFAR10 = "6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce"
_CIFAR100 = "85cd44d02ba6437773c5bbd22e183051d648de2e7d6b014e1ef29b855ba677a7"
_BANKING_HOSTS = (
    "https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/57ec275d8078af65b7731c2a98be812d844a6d6b/banking_data/",
)
_BANKING = {
    "train.csv": "b06e26ac675513959a63135f11b94ea7786ed02da65db93a5650d8838cbc664b",
    "test.csv": "d12d6e3bc4c3103966ae786dc435913c0c563dfa328f5a3646d0e62cfeeb474d",
}


def _banking77(folder: Path, _side: int | None) -> Origin | None:
    tables = {folder / name: name.removesuffix(".csv") for name in _BANKING}
    if not all(map(Path.is_file, tables)):
        return None
    return examples.locate(folder, tables, Reading(text_column="text"), ImageFinder(folder, None))


BENCHMARKS = {
    "mnist": Benchmark(
        lambda folder, _: mnist.locate(folder, mnist.DIGITS),
        ("mnist/raw", "mnist/MNIST/raw", "MNIST/raw", "MNIST"),
        Download(_MNIST_HOSTS, _MNIST, 12),
    ),
    "fashion_mnist": Benchmark(
        lambda folder, _: mnist.locate(folder, mnist.FASHION),
        (*_FASHION_RAW, "fashion-mnist"),
        Download(_FASHION_HOSTS, _FASHION, 31),
    ),
    "cifar10": Benchmark(
        lambda folder, _: cifar.CIFAR10.locate(folder),
        ("", "CIFAR10"),
        Download(_CIFAR_HOSTS, {"cifar-10-python.tar.gz": _CIFAR10}, 170),
    ),
    "cifar100": Benchmark(
        lambda folder, _: cifar.CIFAR100.locate(folder),
        ("", "CIFAR100"),
        Download(_CIFAR_HOSTS, {"cifar-100-python.tar.gz": _CIFAR100}, 169),
    ),
    "mini_imagenet": Benchmark(
        mini_imagenet.locate, ("mini-imagenet", "miniimagenet"), advice=_MINI_IMAGENET
    ),
    "core50": Benchmark(core50.locate, ("CORe50", ""), advice=core50.ADVICE),
    "banking77": Benchmark(_banking77, ("banking_data",), Download(_BANKING_HOSTS, _BANKING, 1)),
}


def digits() -> Dataset:
    """Read the bundled digits, credited in `digits.txt`. Every fifth of a class is tested."""
    table = np.loadtxt(Path(__file__).with_name("digits.csv.gz"), np.uint8, delimiter=",")
    rows = Split(table[:, :-1].reshape(-1, 8, 8, 1), table[:, -1].astype(np.int32))
    is_test = rank_in_class(rows.y) % 5 == 4
    return Dataset(rows.take(~is_test), rows.take(is_test), tuple("0123456789"))


def on_disk(name: str, root: Path, side: int | None = None) -> Origin | None:
    benchmark = BENCHMARKS[name]
    folders = [name, *benchmark.folders]
    if root.name.lower() == name:  # The data folder was named one level too deep.
        folders.append("")
    found = (benchmark.locate(root / folder, side) for folder in folders)
    return next(filter(None, found), None)


def locate(name: str, root: Path, side: int | None, shown: bool) -> Origin:
    """Find a local copy, or else download one."""
    download = BENCHMARKS[name].download
    folder = root / name
    failure = ""
    found = on_disk(name, root, side)
    advice = BENCHMARKS[name].advice.format(folder=folder)
    if download and not found:
        advice = f"Put {', '.join(download.sha256)} from {download.hosts[0]} in {folder}"
        try:
            downloads.fetch(download, folder, shown)
        except InputError as error:
            failure = f"{error}\n"
        found = on_disk(name, root, side)
    if found:
        return found
    raise InputError(
        f"{failure}Data for {name} is missing. Looked for it in {folder}.\n{advice}, "
        f"or point --data-dir or JAXCL_DATA_DIR at the folder that holds {name}/."
    )
