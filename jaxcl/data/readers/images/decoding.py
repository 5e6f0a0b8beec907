"""Decode image files of any size and colour mode into arrays of one shape."""

import contextlib
import io
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from jaxcl.data.files import reading
from jaxcl.data.inputs import Inputs, Lazy
from jaxcl.errors import InputError

_EXTENSIONS = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"),
    "PNG": (".png",),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "TIFF": (".tif", ".tiff"),
    "WEBP": (".webp",),
    "PPM": (".ppm", ".pgm", ".pbm"),
}
SUFFIXES = tuple(suffix for suffixes in _EXTENSIONS.values() for suffix in suffixes)
_MOST_PIXELS = 150_000_000
_LARGEST_KEPT = 128  # Images of one size keep it if no side is longer.
_DEFAULT_SIDE = 64

T = TypeVar("T")


class Embedded(NamedTuple):
    """An image file that lies within another file."""

    where: str
    content: Callable[[], bytes]

    def __str__(self) -> str:
        return self.where


class Loaded(NamedTuple):
    """An image that is in memory already. It is never changed."""

    where: str
    image: Image.Image

    def __str__(self) -> str:
        return self.where


File = Path | Embedded | Loaded


class Shape(NamedTuple):
    height: int
    width: int
    channels: int  # 1 or 3


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def common_shape(
    files: Sequence[File], side: int | None, network_side: int | None = None
) -> tuple[Shape, list[str]]:
    """Choose one shape for all files from their headers, with notes on what that loses.

    `side` is `data.image_size`, and `network_side` the side that a pretrained network takes.
    """
    headers = np.array(_map_in_threads(_header, files))
    sizes = headers[:, :2]
    channels = int(headers[:, 2].max())
    deep = [file for file, header in zip(files, headers, strict=True) if header[3]]
    notes = _check_depth(deep) if deep else []
    are_alike = (sizes == sizes[0]).all()
    if not side and are_alike and sizes.max() <= max(_LARGEST_KEPT, network_side or 0):
        return Shape(int(sizes[0, 0]), int(sizes[0, 1]), channels), notes
    side = side or network_side
    if not side:
        side = min(_DEFAULT_SIDE, int(np.median(sizes.min(1))))
        why = f"are over {_LARGEST_KEPT} a side" if are_alike else "differ in size"
        notes.append(
            f"The images {why}, and were resized to {side} × {side}. data.image_size sets that."
        )
    return Shape(side, side, channels), notes


def _check_depth(deep: Sequence[File]) -> list[str]:
    """Refuse 16-bit images of which the top 8 bits would keep little, as of a 12-bit camera's."""
    for file in deep:
        with _open_image(file) as image:
            if np.asarray(image).max() >= 2**14:
                return [f"{len(deep):,} images such as {file} keep the top 8 of 16 bits."]
    raise InputError(
        f"Images such as {deep[0]} use less than a quarter of the range of their 16 bits, and "
        "only the top 8 would be kept. Scale them to that range, or save them as arrays."
    )


def size_as_seen(file: File) -> tuple[int, int]:
    """Return the height and the width, after any EXIF rotation."""
    return _header(file)[:2]


def decode_lazily(files: Sequence[File], shape: Shape, as_seen: bool = True) -> Lazy:
    """Return [files, *shape] bytes. `as_seen` applies EXIF rotation, and white behind alpha."""

    def decode(file: File) -> np.ndarray:
        with _open_image(file) as image:
            return _convert(_as_seen(image) if as_seen else image, shape)

    return _lazy(lambda rows: _map_in_threads(decode, [files[i] for i in rows]), len(files), shape)


def resize(x: Inputs, side: int) -> Inputs:
    """Apply `data.image_size` to inputs that are arrays already."""
    if x.shape[1:-1] == (side, side):
        return x
    if x.dtype != np.uint8 or len(x.shape) != 4 or x.shape[-1] not in (1, 3):
        raise InputError(
            f"data.image_size resizes grey or RGB images of bytes, and the data has {x.dtype} rows "
            f"of shape {x.shape[1:]}. Set it to None."
        )
    if side > max(1024, 4 * max(x.shape[1:3])):
        raise InputError(
            f"data.image_size is {side}, and the images are {x.shape[1]} × {x.shape[2]}. The limit "
            "is 1,024, or four times their side if that is more."
        )
    shape = Shape(side, side, x.shape[-1])
    return _lazy(lambda rows: [_convert(from_pixels(a), shape) for a in x[rows]], len(x), shape)


def from_pixels(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def _lazy(read: Callable[[np.ndarray], list[np.ndarray]], count: int, shape: Shape) -> Lazy:
    def read_rows(rows: np.ndarray) -> np.ndarray:
        return np.array(read(rows), np.uint8).reshape(len(rows), *shape)

    return Lazy(read_rows, np.arange(count), tuple(shape), np.dtype(np.uint8))


def _map_in_threads(function: Callable[[File], T], files: Sequence[File]) -> list[T]:
    """Map over batches of files, as one is too little work. Pillow releases the GIL."""

    def several(start: int) -> list[T]:
        return [function(file) for file in files[start : start + 32]]

    with warnings.catch_warnings(), ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        warnings.filterwarnings("ignore", module=r"PIL\.")  # On odd metadata; they name no file.
        return [each for chunk in pool.map(several, range(0, len(files), 32)) for each in chunk]


@contextlib.contextmanager
def _open_image(file: File) -> Iterator[Image.Image]:
    too_large = InputError(f"{file} claims over {_MOST_PIXELS:,} pixels, which is the limit.")
    with reading(str(file)):
        if isinstance(file, Loaded):
            yield file.image.copy()
            return
        try:
            content = file if isinstance(file, Path) else io.BytesIO(file.content())
            image = Image.open(content, formats=list(_EXTENSIONS))
        except Image.DecompressionBombError:
            raise too_large from None
        except UnidentifiedImageError:
            raise ValueError(f"it is none of {', '.join(_EXTENSIONS)}") from None
        with image:
            if image.width * image.height > _MOST_PIXELS:
                raise too_large
            yield image


def _header(file: File) -> tuple[int, int, int, bool]:
    """Return the height, the width, the channels, and whether pixels have over 8 bits."""
    with _open_image(file) as image:
        sideways = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        # A TIFF reports its size already turned.
        width, height = image.size[::-1] if sideways and image.format != "TIFF" else image.size
        channels = 1 if Image.getmodebase(image.mode) == "L" else 3
        return height, width, channels, image.mode.startswith("I")


def _as_seen(image: Image.Image) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these to white.
        levels = np.asarray(image)
        if image.mode == "F" or levels.min() < 0 or levels.max() > 65535:
            raise ValueError("its pixels are not of 8 or 16 bits. Save such data as an .npz")
        return Image.fromarray((levels >> 8).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _convert(image: Image.Image, shape: Shape) -> np.ndarray:
    image = image.convert("L" if shape.channels == 1 else "RGB")
    return np.asarray(image.resize((shape.width, shape.height), Image.Resampling.BILINEAR))
