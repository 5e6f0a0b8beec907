"""Choose the reader for a user's path, and account for every file that it does not read."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxcl.data.dataset import Origin
from jaxcl.data.files import drop_excluded, listing, matches, note_unused, relative_name, walk
from jaxcl.data.readers import arrays, splits
from jaxcl.data.readers.benchmarks import cifar, core50, mini_imagenet, mnist
from jaxcl.data.readers.images import decoding, folder_tree, folders
from jaxcl.data.readers.images.finder import ImageFinder
from jaxcl.data.readers.tables import examples
from jaxcl.data.settings import Reading
from jaxcl.errors import InputError

_LAYOUTS = (
    "jaxcl reads an .npz file, a folder with x_train.npy and y_train.npy, a folder of images for "
    "each class, a list of images, a CSV, JSON Lines or Parquet table, IDX files, or the files of "
    "CIFAR, Mini-ImageNet or CORe50."
)
_TEST_WORDS = {"split", *splits.TEST_NAMES}


def locate(path: Path, data: Reading) -> Origin:
    """Find the data. Whatever the reader, each file under a folder is read or named in a note."""
    files = list(walk(path))
    kept = drop_excluded(path, files, data.exclude)
    origin = _benchmark(path, data)
    if origin:
        if (set(files) - set(kept)).intersection(origin.files):
            raise InputError(f"data.exclude names files of the benchmark in {path}. Unset it.")
        origin = origin._replace(is_benchmark=True)
    else:
        origin = _folder(path, kept, data) if path.is_dir() else _file(path, data)
    _check_settings(path, files, data)
    unread = sorted(set(kept) - set(origin.files))
    signs = *origin.signs, *_signs_beside(path, data), *splits.signs_in_files(unread)
    if path.is_file():  # A list that was cut short still parses, so count the images it lacks.
        beside = {image.parent for image in filter(decoding.is_image, origin.files)}
        files = [f for own in sorted(beside) for f in listing(own)[1] if decoding.is_image(f)]
        path = Path(os.path.commonpath([path.parent, *beside]))
    return note_unused(origin._replace(signs=signs), path, files)


def _benchmark(path: Path, data: Reading) -> Origin | None:
    # CORe50's frames are of no use without the lists beside them.
    frames = path.name in ("core50_128x128", "core50_128x128.zip", "core50_imgs.npz")
    place = path.parent if frames and not core50.locate_lists(path) else path
    if core50.locate_lists(place):
        return core50.locate(place, data.image_size)
    is_named = "miniimagenet" in re.sub(r"[\W_]", "", path.name.lower())
    if (is_named and not data.layout) or (path / "mini-imagenet-cache-train.pkl").exists():
        return mini_imagenet.locate(path, data.image_size)
    return None


def _file(path: Path, data: Reading) -> Origin:
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return arrays.locate_archive(path, data)
    if examples.is_table(path):
        return examples.locate(path, {path: "train"}, data, ImageFinder(path.parent, data.exclude))
    found = cifar.CIFAR10.locate(path) or cifar.CIFAR100.locate(path)
    found = found or mnist.locate_among(path, [])
    if found:
        return found
    hint = " Unpack it first." if suffix in (".zip", ".tar", ".tgz", ".gz", ".7z") else ""
    hint += " Name its folder." if suffix == ".npy" else ""
    raise InputError(f"{path} is no kind of file that holds a data set.{hint} {_LAYOUTS}")


def _folder(folder: Path, files: Sequence[Path], data: Reading) -> Origin:
    images = list(filter(decoding.is_image, files))
    places = folder_tree.places(folder, images, data.layout) if images else []
    if places and data.layout:
        return folders.locate(folder, files, places, data)
    packed = {
        ".npy files": arrays.locate_folder(folder, files, data),
        "IDX files": mnist.locate_among(folder, files),
        "CIFAR-10": cifar.CIFAR10.locate(folder),
        "CIFAR-100": cifar.CIFAR100.locate(folder),
    }
    kept = set(files)
    found = {kind: origin for kind, origin in packed.items() if origin and origin.files[0] in kept}
    firsts = {kind: origin.files[0] for kind, origin in found.items()}
    tables = examples.by_split(folder, files)
    train = examples.read_table(tables["train"][0], data, head=True) if "train" in tables else None
    if train and train.label_columns() and not train.file_column():
        firsts["tables"] = train.path
    if len(places) > 1 and firsts:
        firsts["folders of images"] = images[-1]
    if len(firsts) > 1:
        tops = (relative_name(folder, file).split("/")[0] for file in firsts.values())
        raise InputError(
            f"The layout of {folder} is ambiguous: it has {' and '.join(firsts)}. Name the files "
            f"or folders that you do not mean, such as {' or '.join(tops)}, in data.exclude."
        )
    if found:
        return found.popitem()[1]
    # Lists for each split are the data, unless folders with classes in them are split too.
    has_lists = train and train.label_columns() and len(tables) > 1 and len(tables["train"]) == 1
    is_split = len({place.split for place in places if place.levels}) > 1
    if tables and (not places or firsts or (has_lists and (data.label_column or not is_split))):
        return examples.locate_in_folder(folder, files, tables, data)
    if places:
        return folders.locate(folder, files, places, data)
    inside = [f for f in files if f.parent == folder and f.suffix.lower() in (".npz", ".csv")]
    hint = f" Did you mean {inside[0]}?" if inside else ""
    raise InputError(f"{folder} holds no data set.{hint} {_LAYOUTS}")


def _signs_beside(path: Path, data: Reading) -> Iterator[str]:
    """Describe what lies beside the source and is named for its test set, as test.csv may be."""
    place = path.parent if splits.is_split(path.parent.name) else path
    inner, files = listing(place.parent)
    others = splits.data_files([*files, *listing(place.parent / "meta")[1]])
    if splits.named_in(place.stem) == "train":
        others += [own for own in inner if listing(own)[0] or (own / path.name).exists()]
    for other in others:
        is_its = set(splits.other_words(other.stem)) <= {*splits.words(place.stem), "split"}
        if other == path or not is_its or not set(splits.words(other.stem)) & _TEST_WORDS:
            continue
        are_tables = examples.is_table(path) and examples.is_table(other)
        if not (are_tables and examples.lacks_labels(other, path, data)):
            yield f"{other} lies beside it. Name their folder, with one named train, or join them."


def _check_settings(path: Path, files: Sequence[Path], data: Reading) -> None:
    """Refuse a setting that does nothing. A misspelt column would stay among the features."""
    if data.layout and not any(map(decoding.is_image, files)):
        raise InputError(f"data.layout is for folders of images, and {path} is none.")
    if not data.label_column and not data.exclude:
        return
    names = [relative_name(path, file) for file in files]
    has_labels = False
    for file in list(filter(examples.is_table, files or [path]))[:100]:
        with contextlib.suppress(InputError):  # Not every file with such a name is a table.
            table = examples.read_table(file, data, head=True)
            names += table.spelling
            has_labels |= bool(table.label_columns())
    if data.label_column and not has_labels:
        raise InputError(f"data.label_column={data.label_column}: {path} has no such column.")
    if path.is_file():  # A list's images are looked for in the folders beside it.
        names += [folder.name for folder in listing(path.parent)[0]]
    for pattern in data.exclude or ():
        if not any(matches(name, [pattern]) for name in names):
            raise InputError(f"data.exclude has {pattern}, which is no file or column of {path}.")
