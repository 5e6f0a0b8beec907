"""Read named arrays: from Python, an .npz, or .npy files that stay mapped.

A DataFrame's features are matched to the training data's by column name, whatever their order.
"""

import dataclasses
import functools
import itertools
import math
import re
import warnings
import zipfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxcl.data.dataset import Dataset, Origin
from jaxcl.data.files import check_memory, reading
from jaxcl.data.inputs import Lazy
from jaxcl.data.readers import assembly, pickles, splits
from jaxcl.data.settings import Data
from jaxcl.errors import InputError, some

_FIELDS = {
    **dict.fromkeys(("x", "images", "features"), "x"),
    **dict.fromkeys(("y", "label", "labels"), "y"),
    **{name + plural: name for name in ("group", "domain", "task") for plural in ("", "s")},
}
_TOO_LARGE = "If that is right, unzip it into a folder, whose .npy files are read as needed."
ColumnNames = tuple[str, ...] | None


def locate_archive(path: Path, data: Data) -> Origin:
    def read() -> Dataset:
        with reading(path), zipfile.ZipFile(path) as archive:
            members = {member.filename.removesuffix(".npy"): member for member in archive.filelist}

            def get(name: str) -> np.ndarray:
                member = members[name]
                check_memory(f"{name} of {path}", member.file_size, _TOO_LARGE)
                with archive.open(member) as file:
                    if read_header(name, file, member.file_size)[2].hasobject:  # As pandas gives.
                        return np.asarray(pickles.load(file))
                    file.seek(0)
                    return np.lib.format.read_array(file)

            return load(str(path), members, get, data)

    return Origin(path, [path], read)


def locate_folder(folder: Path, kept: Sequence[Path], data: Data) -> Origin | None:
    files = {f.stem: f for f in kept if f.parent == folder and f.suffix.lower() == ".npy"}
    if not any(meaning(name) for name in files):
        return None

    def get(name: str) -> np.ndarray:
        path = files[name]
        with reading(path), path.open("rb") as file:
            if read_header(name, file, path.stat().st_size)[2].hasobject:
                return np.asarray(pickles.load(file))
            return np.load(path, mmap_mode="r")

    read = functools.partial(load, str(folder), files, get, data)
    return Origin(folder, list(files.values()), read, mapped=True)


def read_header(name: str, file: IO[bytes], size: int) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return an .npy file's shape, Fortran order and dtype, checked against its size."""
    npy = np.lib.format
    version = npy.read_magic(file)
    read = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
    shape, fortran, dtype = read(file)
    claimed = math.prod(shape) * dtype.itemsize
    held = size - file.tell()
    if claimed != held and not dtype.hasobject:
        raise ValueError(f"{name} claims {claimed:,} bytes of shape {shape}, and has {held:,}")
    return shape, fortran, dtype


def load(source: str, names: Collection[str], get: Callable[[str], Any], data: Data) -> Dataset:
    """Make a data set of arrays. `get` fetches one of `names`, and only if it is used."""
    keys = _keys(source, names)

    def place(key: str) -> str:
        return f"{keys[key]} of {source}"

    values = {key: get(name) for key, name in keys.items()}
    arrays = {key: as_array(place(key), value) for key, value in values.items()}
    features = column_names(values["x_train"])
    tested = column_names(values.get("x_test"))
    if tested:
        arrays["x_test"] = reorder_columns(arrays["x_test"], tested, features, place("x_test"))
    given = {key[2:]: array for key, array in arrays.items() if key.startswith("x_")}
    if len({array.dtype.kind == "f" for array in given.values()}) > 1:
        raise InputError(
            f"In {source}, the training inputs are {given['train'].dtype} and the test inputs "
            f"{given['test'].dtype}, so their scales may differ. Give both the same type."
        )
    dtype = np.uint8 if all(a.dtype in (np.uint8, bool) for a in given.values()) else np.float32
    x = {s: inputs(place(f"x_{s}"), a, np.dtype(dtype), data.channels) for s, a in given.items()}
    dataset = assembly.assemble(source, x, arrays, place)
    unused = [str(name) for name in names if name not in keys.values()]
    doubted = list(filter(splits.suggests_split, unused))
    for column, name in enumerate(features or ()):
        if splits.suggests_split(name) and len(set(given["train"][:, column])) <= splits.MOST_FOLDS:
            doubted.append(name)
    signs = tuple(f"{name} may hold one: give its rows as x_test and y_test." for name in doubted)
    dataset = dataclasses.replace(dataset, feature_names=features or (), signs=signs)
    if unused:
        return dataset.with_notes(f"In {source}, these are not used: {', '.join(unused)}.")
    return dataset


def meaning(name: str) -> tuple[str, str] | None:
    """Return the field and the split of a name such as x_train, Y_test, train_images or groups."""
    words = re.split(r"[_-]", re.sub(r"(?<=[a-z])([XY])$", r"_\1", name).lower())
    readings = [words, words[::-1]] if len(words) == 2 else [[name.lower(), "train"]]
    for field, split in readings:
        if field in _FIELDS and split in (*splits.TRAIN_NAMES, *splits.TEST_NAMES):
            return _FIELDS[field], "train" if split in splits.TRAIN_NAMES else split
    return None


def _keys(source: str, names: Collection[str]) -> dict[str, str]:
    """Map "x_train" and the like to the names that the arrays really have."""
    found: dict[tuple[str, str], str] = {}
    for name in names:
        key = meaning(str(name))
        if key and found.setdefault(key, name) != name:
            raise InputError(f"{source} is ambiguous: it has both {found[key]} and {name}.")
    given = {split for field, split in found if field == "y"}
    given |= {split for field, split in found if field == "x"} - set(splits.RARE_TEST_NAMES)
    roles = {split: role for role, split in splits.choose(given).items()}
    for split, field in itertools.product(roles, "xy"):
        if (field, split) not in found:
            has = ", ".join(map(str, names)) or "nothing"
            raise InputError(
                f"{source} has no {field}_{split}, only: {has}. "
                "It needs x_train and y_train, and may have x_test with y_test."
            )
    keys = {f"{f}_{roles[s]}": name for (f, s), name in found.items() if s in roles}
    keys.pop("task_test", None)  # Only training has tasks.
    return keys


def as_array(where: str, value: Any, may_be_empty: bool = False) -> np.ndarray:
    try:
        array = np.asarray(value)
        if array.dtype.kind == "U" and isinstance(value, list | tuple):
            array = np.array(value, object)  # Or a NaN among names would become the name "nan".
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{where} is not an array: {error}") from error
    if np.ma.is_masked(value):
        raise InputError(f"{where} has masked values. Fill them in.")
    if not array.ndim and may_be_empty:
        raise InputError(f"{where} is one value, and should have one for each row: [{value!r}].")
    if not array.ndim or not (array.size or may_be_empty):
        raise InputError(f"{where} is empty: its shape is {array.shape}.")
    return array


def inputs(where: str, array: np.ndarray, dtype: np.dtype, channels: str | None) -> Lazy:
    """Return [rows, ...] with channels last. Examples are converted and checked when read."""
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        remedy = " Convert it with .astype(float)." if array.dtype == object else ""
        raise InputError(
            f"{where} holds {array.dtype} values, and should hold real numbers.{remedy}"
        )
    if array.ndim > 4:
        raise InputError(f"{where} has shape {array.shape}: its rows are not images or vectors.")
    if array.ndim in (1, 3):
        array = array[..., None]
    elif array.ndim == 4 and (channels or _channels(where, array.shape)) == "first":
        array = array.transpose(0, 2, 3, 1)

    def read(rows: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            block = array[rows].astype(dtype, copy=False)
        if dtype.kind == "f" and not np.isfinite(block).all():
            row = rows[np.isfinite(block).reshape(len(rows), -1).all(1).argmin()]
            what = "NaN" if np.isnan(array[row]).any() else "a value that is infinite in float32"
            raise InputError(f"{where} has {what} in row {row}. Fill in a finite number.")
        return block

    return Lazy(read, np.arange(len(array)), array.shape[1:], dtype)


def _channels(where: str, shape: tuple[int, ...]) -> str:
    """Tell "first" or "last" by an axis of 1, 3 or 4 and by square sides, which must agree."""
    _, a, b, c = shape
    hints = [(a in (1, 3, 4), c in (1, 3, 4)), (b == c, a == b)]
    votes = {"first" if first else "last" for first, last in hints if first != last}
    if len(votes) != 1:
        raise InputError(
            f"{where} has shape {shape}, which is ambiguous: its channels could come first or "
            "last. With rows on the first axis, set data.channels to first or last."
        )
    return votes.pop()


def column_names(x: Any) -> ColumnNames:
    """Return the column names of a pandas, Polars or Arrow table, or None for an array."""
    return tuple(map(str, getattr(x, "column_names", getattr(x, "columns", ())))) or None


def reorder_columns(
    array: np.ndarray, given: ColumnNames, wanted: ColumnNames, where: str
) -> np.ndarray:
    """Reorder the columns of array[rows, features] from the `given` names to the `wanted` ones."""
    if given is None or given == wanted:
        return array
    place = {name: i for i, name in enumerate(given)}
    known = set(wanted or ())
    if known.isdisjoint(given) and are_unnamed(given):
        return array
    if wanted is None or (known.isdisjoint(given) and are_unnamed(wanted)):
        warnings.warn(
            f"{where} has named columns, and the first data had none, so they are taken in the "
            "order that they have.",
            stacklevel=1,
        )
        return array
    missing = [n for n in wanted if n not in place]
    extra = [n for n in given if n not in known]
    if missing or extra:
        faults = [f"lacks {some(missing)}"] if missing else []
        faults += [f"has {some(extra)} besides"] if extra else []
        remedy = "" if missing else " Drop any that are no features, such as the label."
        raise InputError(
            f"{where} must have the columns of the first data, but {' and '.join(faults)}.{remedy}"
        )
    if len(place) < max(len(given), len(wanted)):
        raise InputError(
            f"{where} differs from the first data in its columns, and some have the same name, so "
            "they cannot be matched. Give each its own."
        )
    return array[:, [place[name] for name in wanted]]


def are_unnamed(names: ColumnNames) -> bool:
    """Tell whether there are none, or 0, 1, 2 and so on, as pandas calls an array's columns."""
    return all(name == str(place) for place, name in enumerate(names or ()))
