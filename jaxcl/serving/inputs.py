"""Inputs and labels from outside, checked and converted as the readers convert a data set's."""

import contextlib
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from jaxcl.data import labels
from jaxcl.data.files import reading
from jaxcl.data.inputs import Inputs
from jaxcl.data.readers import arrays
from jaxcl.data.readers.arrays import ColumnNames, column_names, reorder_columns
from jaxcl.data.readers.images import decoding
from jaxcl.errors import InputError
from jaxcl.prepare.blueprint import Blueprint
from jaxcl.serving.labelling import is_number
from jaxcl.serving.ledger import keys_of
from jaxcl.serving.readers import Reader, Sentences, checked_sentences

_IMAGE_TYPES = str, os.PathLike, Image.Image
_INT32 = -(2**31), 2**31 - 1
_HEAVIEST = 10**6
_FURTHEST = 1000  # Standard deviations.


def sample_rows(sample: Any, channels: str | None) -> Inputs:
    """Convert a learner's sample to [rows, ...] bytes or float32, with channels last."""
    array = arrays.as_array("sample", sample)
    dtype = np.dtype(np.uint8 if array.dtype in (np.uint8, bool) else np.float32)
    x = arrays.inputs("sample", array, dtype, channels)
    if channels == "first" and x.shape == array.shape and array.ndim == 4:
        raise InputError(
            f"In batches of shape {array.shape}, nothing tells the channels. Pass them last."
        )
    return x


def sample_images(
    files: Sequence[decoding.File], image_size: int | None, side: int | None
) -> np.ndarray:
    """Decode a sample's images to bytes of one shape. `side` is what a pretrained network takes."""
    sizes = set(map(decoding.size_as_seen, files)) if _are_loaded(files) else set()
    if len(sizes) == 1:  # As good as an array, which is kept however large it is.
        side = max(*sizes.pop())
    shape, notes = decoding.common_shape(files, image_size, side)
    for note in notes:
        warnings.warn(note, stacklevel=1)
    return decoding.decode_lazily(files, shape)[:]


def checked_inputs(
    x: Any, shape: tuple[int, ...], dtype: str, columns: ColumnNames, where: str = "x"
) -> np.ndarray:
    """Convert a batch to [rows, *shape] of `dtype`, or say how it differs from that."""
    files = image_files(x, where)
    if files and dtype == "uint8" and len(shape) == 3 and shape[-1] in (1, 3):
        return decoding.decode_lazily(files, decoding.Shape(*shape))[:]
    if files and not _are_loaded(files):  # NumPy reads PIL images, and their shape may fit.
        raise InputError(
            f"{where} has text or paths, and the model takes {dtype} rows of shape {shape}, "
            "not grey or RGB images of bytes. Pass an array, prepared as its first data was."
        )
    array = arrays.as_array(where, x, may_be_empty=True)
    if array.dtype == object and column_names(x):  # As where numbers stand beside switches.
        with contextlib.suppress(TypeError, ValueError):
            array = array.astype(float)
    if not len(array):
        return np.zeros((0, *shape), dtype)
    array = reorder_columns(array, column_names(x), columns, where)
    channels_first = len(shape) == 3 and array.shape[1:] == (shape[2], *shape[:2]) != shape
    exact = np.dtype(np.float64 if dtype == "int32" else np.float32)
    inputs = arrays.inputs(where, array, exact, "first" if channels_first else "last")
    if inputs.shape[1:] != shape:
        hint = " For a single example, pass x[None]." if array.shape in (shape, shape[:-1]) else ""
        wanted = ", ".join(map(str, ("rows", *shape)))
        raise InputError(f"{where} has shape {array.shape}, and the model takes ({wanted}).{hint}")
    values = inputs[:]
    if dtype == "uint8" and (values != values.clip(0, 255).round()).any():
        raise InputError(
            f"The model takes bytes, whole numbers from 0 to 255, and {where} has others, from "
            f"{values.min():.4g} to {values.max():.4g}. Pass the images unscaled."
        )
    wrong = values[values != values.clip(*_INT32).round()] if dtype == "int32" else []
    if len(wrong):
        raise InputError(f"The model takes ids that fit int32, and {where} has {wrong[0]:.12g}.")
    return values.astype(dtype)


def image_files(x: Any, where: str) -> list[decoding.File] | None:
    """Return the paths and PIL images that `x` lists, or None for anything else, such as pixels."""
    if isinstance(x, _IMAGE_TYPES):
        raise InputError(f"{where} is one image or path. Pass a list, with one for each row.")
    is_column = getattr(x, "ndim", 0) == 1 and getattr(x.dtype, "kind", "") in ("O", "U", "T")
    items = list(x) if is_column or isinstance(x, list | tuple) else []
    if not any(isinstance(item, _IMAGE_TYPES) for item in items):
        return None
    if all(isinstance(item, Image.Image) and item.mode == "F" for item in items):
        return None  # The readers take no floats, and NumPy does.
    return [_image_file(item, f"Row {row} of {where}") for row, item in enumerate(items)]


def _are_loaded(files: Sequence[decoding.File]) -> bool:
    return all(isinstance(file, decoding.Loaded) for file in files)


def _image_file(item: Any, where: str) -> decoding.File:
    if isinstance(item, Image.Image):
        with reading(where):
            item.load()  # Now, since threads must not share an open file.
        return decoding.Loaded(where, item)
    if not isinstance(item, str | os.PathLike):
        raise InputError(
            f"{where} is of type {type(item).__name__}, and other rows are paths or PIL images."
        )
    return Path(os.path.expanduser(item))


class Labelled(NamedTuple):
    """Examples with named classes. A class's unit is its place in a learner's head."""

    x: np.ndarray  # [rows, ...]
    y: np.ndarray  # [rows] Places among `names`.
    names: tuple[str, ...]
    keys: np.ndarray  # [rows] Hashes of the inputs, before any encoder.
    weights: np.ndarray | None = None  # [rows] For training.

    @classmethod
    def of(cls, x: np.ndarray, y: np.ndarray, names: Sequence[str]) -> "Labelled":
        return cls(x, y, tuple(names), keys_of(row.tobytes() for row in x))

    def renamed(self, old: str, new: str) -> "Labelled":
        names = [new if name == old else name for name in self.names]
        distinct = tuple(dict.fromkeys(names))
        return self._replace(y=units_of(names, distinct)[self.y], names=distinct)

    def units(self, class_names: Sequence[str]) -> np.ndarray:
        """Return the [rows] places of the labels among `class_names`, or -1."""
        return units_of(self.names, class_names)[self.y]

    def only(self, mask: np.ndarray) -> "Labelled":
        """Keep the rows of a [rows] mask, and only their names."""
        present, y = np.unique(self.y[mask], return_inverse=True)
        names = tuple(self.names[i] for i in present)
        weights = None if self.weights is None else self.weights[mask]
        return Labelled(self.x[mask], y.astype(np.int32), names, self.keys[mask], weights)

    def without(self, keys: np.ndarray) -> "Labelled":
        return self.only(~np.isin(self.keys, keys))

    def joined(self, other: "Labelled") -> "Labelled":
        """Append the other's rows to these."""
        if not (len(self.y) and len(other.y)):
            return other if len(other.y) else self
        names = tuple(dict.fromkeys(self.names + other.names))
        y = np.append(self.y, other.units(names))
        return Labelled(np.vstack([self.x, other.x]), y, names, np.append(self.keys, other.keys))


NO_ROWS = Labelled.of(np.zeros(0), np.zeros(0, np.int32), ())


def checked_batch(
    x: Any, y: Any, blueprint: Blueprint, reader: Reader, columns: ColumnNames, is_probe: bool
) -> Labelled:
    """Convert inputs and their [rows] labels, which are for the probe or else for training."""
    whose = "the probe's " if is_probe else ""
    texts = None
    if isinstance(reader, Sentences):
        texts = checked_sentences(x, f"{whose}x")
        x = reader.encoder.features(texts)
    elif reader:
        x = reader.named(columns).features(x, f"{whose}x")
    else:
        x = checked_inputs(x, blueprint.shape, blueprint.dtype, columns, f"{whose}x")
    y = arrays.as_array(f"{whose}y", y, may_be_empty=True)
    if y.shape not in ((len(x),), (len(x), 1)):
        raise InputError(
            f"{whose}y has shape {y.shape}, and needs a label for each of {len(x)} rows."
        )
    names, (places,) = labels.encode({f"{whose}y": y}, whole=True)
    if blueprint.dtype == "float32" and not (is_probe or blueprint.clip):
        # One finite step on an outlier wrecks the weights, and the memory would replay it.
        distance = np.abs(x - np.array(blueprint.mean)) / blueprint.std
        if distance.max(initial=0) > _FURTHEST:
            place = np.unravel_index(distance.argmax(), x.shape)
            raise InputError(
                f"x has {x[place]:.4g} in row {place[0]}, which is {distance.max():.3g} standard "
                "deviations from the mean of the first data. Drop or clip it."
            )
    if texts:  # An embedding's last bits depend on the sentences beside it.
        return Labelled(x, places, names, keys_of(text.encode() for text in texts))
    return Labelled.of(x, places, names)


def weighted(rows: Labelled, sample_weight: Any) -> Labelled:
    """Give the rows their weights, and drop those that have none."""
    weights = arrays.as_array("sample_weight", sample_weight, may_be_empty=True)
    is_numeric = weights.dtype.kind in "biuf" and weights.shape == rows.y.shape
    if not (is_numeric and ((weights >= 0) & (weights <= _HEAVIEST)).all()):
        raise InputError(
            f"sample_weight must have a number from 0 to {_HEAVIEST:,} for each of {len(rows.y)} "
            "rows. A row without one weighs 1."
        )
    weights = weights.astype(np.float32)
    return rows._replace(weights=weights).only(weights > 0)


def new_classes(known: Sequence[str], batch: Labelled, y: Any, room: int) -> tuple[str, ...]:
    """Return the classes that a batch brings, if they fit. `y` is its labels as they were given."""
    new = tuple(name for name in batch.names if name not in known)
    if not new:  # As for most batches, which then need not look at each known name.
        return new
    words = [name for name in known if not is_number(name)]
    new_words = [name for name in new if not is_number(name)]
    is_first_word = known and new_words and not words
    if words and np.asarray(y).dtype.kind in "iuf":
        raise InputError(
            f"y has numbers, and the classes so far have names such as {words[0]!r}. "
            "For places among them, pass np.array(learner.class_names)[y]."
        )
    if is_first_word and np.asarray(y).dtype.kind == "b":
        raise InputError("y has True and False, and the classes so far are numbers.")
    if len(known) + len(new) > room:
        raise InputError(
            f"The class {new[room - len(known)]!r} is one too many: the learner has room for "
            f"{room}. Call make_room, or give Learner.load or from_run more as classes=."
        )
    if is_first_word:
        warnings.warn(
            f"The classes so far are numbers, and {new_words[0]!r} is a name. It becomes a class "
            "of its own.",
            stacklevel=1,
        )
    return new


def units_of(names: Sequence[str], class_names: Sequence[str]) -> np.ndarray:
    """Return the [names] places of `names` among `class_names`, or -1."""
    place = {name: unit for unit, name in enumerate(class_names)}
    return np.array([place.get(name, -1) for name in names], np.int32)
