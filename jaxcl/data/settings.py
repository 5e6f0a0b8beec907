"""The `data` section of a config."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator

from jaxcl.utils.bounds import PositiveCount


class Arrays:
    """A dict of arrays as `data.source`. Compared by identity, so comparing configs stays cheap."""

    def __init__(self, arrays: Mapping[str, Any]):
        self.arrays = dict(arrays)

    def __repr__(self) -> str:
        return "arrays"


def _source(value: Any) -> str | Arrays:
    if isinstance(value, Mapping):
        return Arrays(value)
    if isinstance(value, os.PathLike):  # Path("mnist") is a folder, not the benchmark.
        path = os.fsdecode(value)
        return path if os.path.dirname(path) or "." in path else os.path.join(os.curdir, path)
    if isinstance(value, Arrays) or (isinstance(value, str) and value):
        return value
    raise ValueError('it should be a name, a path, or a dict such as {"x_train": x, "y_train": y}')


Source = Annotated[str | os.PathLike[str] | Mapping[str, Any] | Arrays, PlainValidator(_source)]

_LEVELS = "class", "domain", "group", "task", "*"


def _layout(value: Any) -> str:
    """Check a `data.layout`. A level `split` is dropped, since splits are found by name."""
    given = value.lower().strip("/").split("/") if isinstance(value, str) else []
    levels = [level for level in given if level != "split"]
    named = [level for level in levels if level != "*"]
    if "class" not in named or len(set(named)) < len(named) or not set(levels) <= set(_LEVELS):
        raise ValueError(
            "it should name the levels of folders, as domain/class does. It needs class, and may "
            "have domain, group, task, and * for a level that means nothing"
        )
    return "/".join(levels)


def _patterns(value: Any) -> tuple[str, ...]:
    items = str(value).split(",") if isinstance(value, str | int) else value
    if not isinstance(items, list | tuple) or not all(isinstance(i, str | int) for i in items):
        raise ValueError("it should be a list of names, such as masks,*.txt")
    return tuple(filter(None, (str(item).strip() for item in items)))


def _split(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"random|names|.+=.+", value):
        raise ValueError("it should be random, names, or a column and its value, as in fold=0")
    return value


def _encoding(value: Any) -> str:
    try:
        "".encode(str(value))
    except LookupError:
        raise ValueError("it should be the name of an encoding, such as cp1252 or gbk") from None
    return str(value)


Layout = Annotated[str, PlainValidator(_layout)]
Patterns = Annotated[str | Sequence[str], PlainValidator(_patterns)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Data:
    """Which data set to read, and how: the `data` section of a config.

    The classes, the input shape and the normalisation follow from the data.

    Attributes:
        source: A benchmark's name such as `"cifar10"`, `"tfds:NAME"`, a path or a bucket's URL,
            or a dict of arrays such as `{"x_train": x, "y_train": y}`. `x` is
            `[examples, height, width, channels]` or `[examples, features]`, and `y` `[examples]`.
        train_per_class: Keep so many training examples of each class, taking from its domains
            and tasks in turn. The probe (the validation set) comes out of these.
        sample: Which those are: the `"first"`, or a `"random"` choice that is the same for every
            run. By default, a benchmark's are the first and your own data's are random.
        classes: Keep the first so many classes.
        image_size: Resize images to a square with this side, in pixels.
        channels: `"first"` or `"last"`: the channel axis of arrays whose shape does not tell.
        layout: What each level of image folders is, as in `"domain/class"`. The levels are
            `class`, `domain`, `group`, `task`, and `*` for one that means nothing.
        label_column: The column that has the classes, in a table or a list of images: its name,
            or its number from 0, with -1 for the last.
        text_column: The column that has each row's sentence. By default it is the only column
            besides the labels and ids, if that has text.
        encoder: What embeds sentences: a BERT or MPNet of sentence-transformers, by its name on
            Hugging Face or its folder. By default sentence-transformers/all-MiniLM-L6-v2.
        header: Whether a table's first row names its columns. By default it does, unless
            `label_column` is a number.
        decimal: `"point"` or `"comma"`: a table's decimal mark, where the other marks thousands.
        encoding: That of a CSV file, by Python's name for it, such as `"cp1251"`. By default it is
            UTF-8 or UTF-16, or Windows-1252 where only names depend on that.
        split: Where the test set comes from, if the source leaves that in doubt: `"random"`,
            `"names"` for the words train and test in the images' paths, or `"COLUMN=VALUE"`.
        repeats: `"drop"` or `"keep"` the examples that repeat a training example, however many.
        trust: What was refused as a likely mistake, and is right: columns that are features, by
            name or number, `masks`, `scales`, or `labels` such as NA. It is a list, like `exclude`.
        exclude: Folders, files and columns that are not to be read, as a list or as in
            `"masks,*.bmp"`.
    """

    source: Source = "digits"
    train_per_class: PositiveCount | None = None
    classes: Annotated[int, Field(ge=2)] | None = None
    image_size: Annotated[int, Field(ge=1, le=4096)] | None = None
    channels: Literal["first", "last"] | None = None
    layout: Layout | None = None
    label_column: Annotated[str, BeforeValidator(str)] | None = None
    text_column: str | None = None
    encoder: Annotated[str, BeforeValidator(str)] | None = None
    exclude: Patterns | None = None
    header: bool | None = None
    decimal: Literal["point", "comma"] | None = None
    encoding: Annotated[str, PlainValidator(_encoding)] | None = None
    split: Annotated[str, PlainValidator(_split)] | None = None
    repeats: Literal["drop", "keep"] | None = None
    trust: Patterns | None = None
    sample: Literal["first", "random"] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading(Data):
    """All that a reader is told: `Data`, and the side in pixels that a pretrained network takes."""

    network_side: int | None = None
