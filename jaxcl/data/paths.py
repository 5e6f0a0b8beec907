"""Telling which layout a path of the user's has."""

import re
from pathlib import Path

from jaxcl.data import cifar, core50, image_folders, image_lists, mini_imagenet, mnist, numpy_files
from jaxcl.data.dataset import Origin
from jaxcl.data.files import first, listing
from jaxcl.data.settings import Data
from jaxcl.errors import InputError

_LAYOUTS = (
    "jaxcl reads an .npz file, a folder with x_train.npy and y_train.npy, a folder of images for "
    "each class, a CSV file that lists images, or the files of MNIST, CIFAR, "
    "Mini-ImageNet or CORe50."
)


def locate(path: Path, data: Data) -> Origin:
    # CORe50's frames are of no use without the lists beside them.
    frames = path.name in ("core50_128x128", "core50_128x128.zip", "core50_imgs.npz")
    place = path.parent if frames and not core50.lists.locate(path) else path
    if core50.lists.locate(place) and (origin := core50.locate(place, data.image_size)):
        return origin
    return _folder(path, data) if path.is_dir() else _file(path, data)


def _file(path: Path, data: Data) -> Origin:
    if (suffix := path.suffix.lower()) == ".npz":
        return numpy_files.locate_archive(path, data)
    if suffix in (".csv", ".tsv", ".txt"):
        return image_lists.locate(path, data.image_size)
    for edition in cifar.CIFAR10, cifar.CIFAR100:
        if path.name.startswith(edition.archive):
            return edition.locate_archive(path)
    hint = " Unpack it first." * bool(re.search(r"\.(zip|tar|tgz|gz|7z)$", suffix))
    hint += " Name its folder." * (suffix == ".npy")
    raise InputError(f"{path} is no kind of file that holds a data set.{hint} {_LAYOUTS}")


def _folder(folder: Path, data: Data) -> Origin:
    found = {
        ".npy files": numpy_files.locate_folder(folder, data),
        "IDX files": mnist.locate(folder) or mnist.locate(folder / "raw"),
        "CIFAR-10": cifar.CIFAR10.locate(folder),
        "CIFAR-100": cifar.CIFAR100.locate(folder),
        "Mini-ImageNet": mini_imagenet.locate_files(folder, data.image_size),
    }
    kinds = [kind for kind, origin in found.items() if origin]
    if not found["Mini-ImageNet"] and image_folders.holds_images(folder):
        kinds.append("folders of images")
    if len(kinds) > 1:
        raise InputError(
            f"The layout of {folder} is ambiguous: it has {' and '.join(kinds)}. "
            "Give the one that you mean a folder of its own."
        )
    origin = next(filter(None, found.values()), None)
    if origin := origin or image_folders.locate(folder, data.image_size):
        return origin
    inside = [file.name for file in listing(folder)[1] if file.suffix.lower() in (".npz", ".csv")]
    hint = f" Did you mean {first(folder, *inside)}?" if inside else ""
    raise InputError(f"{folder} holds no data set.{hint} {_LAYOUTS}")
