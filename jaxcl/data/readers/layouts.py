"""Detect the layout of a user's path, and choose its reader."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from jaxcl.data.dataset import Origin
from jaxcl.data.readers import inventory, numpy_files
from jaxcl.data.readers.benchmarks import cifar, core50, mini_imagenet, mnist
from jaxcl.data.readers.images import decoding, image_folders, image_lists, lists_beside
from jaxcl.data.readers.images.folder_levels import two_readings
from jaxcl.data.readers.tables import csv_files, parquet, table_columns, table_files
from jaxcl.data.settings import Data
from jaxcl.errors import InputError

_LAYOUTS = (
    "jaxcl reads an .npz file, a folder with x_train.npy and y_train.npy, a folder of images for "
    "each class, a list of images, a CSV or Parquet table, IDX files, or the files of CIFAR, "
    "Mini-ImageNet or CORe50."
)


def locate(path: Path, data: Data) -> Origin:
    """Whatever the reader, each file under a folder is either read or named in a note."""
    # CORe50's frames are of no use without the lists beside them.
    frames = path.name in ("core50_128x128", "core50_128x128.zip", "core50_imgs.npz")
    place = path.parent if frames and not core50.lists.locate(path) else path
    origin = core50.locate(place, data.image_size) if core50.lists.locate(place) else None
    files = list(inventory.walk(path))
    if path.is_dir():
        origin = origin or _folder(path, inventory.drop_excluded(path, files, data.exclude), data)
    origin = origin or _file(path, data)
    _check_settings(path, files, origin, data)
    return inventory.note_unused(origin, path, files)


def _file(path: Path, data: Data) -> Origin:
    if (suffix := path.suffix.lower()) == ".npz":
        return numpy_files.locate_archive(path, data)
    if table_files.is_table(path):
        return table_files.locate_file(path, data)
    for version in cifar.CIFAR10, cifar.CIFAR100:
        if path.name.startswith(version.archive):
            return version.locate_archive(path)
    if origin := mnist.locate_by_file(path):
        return origin
    hint = " Unpack it first." if suffix in (".zip", ".tar", ".tgz", ".gz", ".7z") else ""
    hint += " Name its folder." if suffix == ".npy" else ""
    raise InputError(f"{path} is no kind of file that holds a data set.{hint} {_LAYOUTS}")


def _folder(folder: Path, files: Sequence[Path], data: Data) -> Origin:
    if data.layout and any(map(decoding.is_image, files)):
        return image_folders.read(folder, files, data).origin
    found = {
        ".npy files": numpy_files.locate_folder(folder, files, data),
        "IDX files": mnist.locate_among(folder, files),
        "CIFAR-10": cifar.CIFAR10.locate(folder),
        "CIFAR-100": cifar.CIFAR100.locate(folder),
        "Mini-ImageNet": mini_imagenet.recognise(folder, files, data),
    }
    kept = set(files)
    packed = {kind: origin for kind, origin in found.items() if origin and origin.files[0] in kept}
    firsts = {kind: origin.files[0] for kind, origin in packed.items()}
    picture = next((f for f in files if decoding.is_image(f) and f.parent != folder), None)
    if picture and "Mini-ImageNet" not in packed:
        firsts["folders of images"] = picture
    if len(firsts) > 1:
        tops = (f"{inventory.relative_name(folder, f).split('/')[0]}" for f in firsts.values())
        raise InputError(
            f"The layout of {folder} is ambiguous: it has {' and '.join(firsts)}. Name the files "
            f"or folders that you do not mean, such as {' or '.join(tops)}, in data.exclude."
        )
    return next(iter(packed.values()), None) or _tables_or_images(folder, files, data)


def _tables_or_images(folder: Path, files: Sequence[Path], data: Data) -> Origin:
    """Where both could be the data, choose the one that has the user's split."""
    reading, failure = None, None
    if picture := next(filter(decoding.is_image, files), None):
        try:
            reading = image_folders.read(folder, files, data)
        except lists_beside.Contradiction:
            raise
        except InputError as error:
            failure = error
    if reading and reading.own_test_set:
        return reading.origin
    rest = [file for file in files if not (picture and table_files.names_images(file, data))]
    if splits := table_files.by_split(folder, rest, data):
        table = next(iter(splits.values()))[0]
        if reading and picture and not image_lists.is_list(table, data):
            raise two_readings(
                folder,
                f"tables such as {table.name} are the data: set data.exclude=*{picture.suffix}",
                "its folders of images are: set data.layout=class",
            )
        return table_files.locate(folder, files, splits, data)
    if reading:
        return reading.origin
    if failure:
        raise failure
    table_files.check_training_table(folder, files, data)
    inside = [f for f in files if f.parent == folder and f.suffix.lower() in (".npz", ".csv")]
    inside.sort(key=lambda file: "train" not in file.name.lower())
    hint = f" Did you mean {inside[0]}?" if inside else ""
    raise InputError(f"{folder} holds no data set.{hint} {_LAYOUTS}")


def _check_settings(path: Path, files: Sequence[Path], origin: Origin, data: Data) -> None:
    """Refuse a setting that does nothing. A misspelt column would stay among the features."""
    if data.layout and not any(map(decoding.is_image, files)):
        raise InputError(f"data.layout is for folders of images, and {path} is none.")
    if not data.label_column and not data.exclude:
        return
    names = [inventory.relative_name(path, file) for file in files]
    read = [file for file in origin.files if table_files.is_table(file)][:1]
    # Excluding its column of splits may be what leaves a list beside folders unused.
    beside = [file for file in files if table_files.is_table(file) and path in file.parents[:2]]
    for table in read + [f for f in beside if f.parent == path or f.suffix != ".txt"]:
        with contextlib.suppress(InputError):  # Not every file with such a name is a table.
            names += _columns(table, data)
    if data.label_column and table_columns.label_names(data)[0] not in names:
        raise InputError(
            f"data.label_column is {data.label_column}, and {path} has no such column."
        )
    for pattern in data.exclude or ():
        if not any(inventory.matches(name, [pattern]) for name in names):
            raise InputError(f"data.exclude has {pattern}, which is no file or column of {path}.")


def _columns(table: Path, data: Data) -> list[str]:
    if csv_files.is_parquet(table):
        return list(parquet.schema(table).spelling)
    header = csv_files.any_header(table, table_columns.label_names(data))
    if header:
        return header.names
    return ["label"] if image_lists.is_list(table, data) else []
