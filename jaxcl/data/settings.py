"""The `data` section of a config."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator

from jaxcl.bounds import PositiveCount


class Arrays:
    """A source that was passed from Python. Compared by identity, so that a config stays cheap."""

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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Data:
    source: Source = "digits"
    train_per_class: PositiveCount | None = None  # Keep the first so many of each class.
    classes: Annotated[int, Field(ge=2)] | None = None  # Keep the first so many classes.
    image_size: Annotated[int, Field(ge=1, le=4096)] | None = None  # The side of a square.
    channels: Literal["first", "last"] | None = None  # Of arrays whose shape does not tell.
