"""Draw a data set as the network will get it, with a line of examples for each class."""

import numpy as np
from PIL import Image, ImageDraw

from jaxcl.data import holdout
from jaxcl.data.dataset import Dataset
from jaxcl.data.readers.images.decoding import from_pixels

MOST_CLASSES = 100
_EXAMPLES = 12
_TILE = 64  # Pixels.
_MARGIN = 140


def draw(dataset: Dataset) -> Image.Image:
    """Draw examples picked evenly through each class, so that its domains and groups show."""
    by_class = holdout.members(dataset.train.y, dataset.classes)[:MOST_CLASSES]
    lines = _as_bytes([dataset.train.x[_spread(rows)] for rows in by_class])
    step = _TILE + 2
    sheet = Image.new("RGB", (_MARGIN + _EXAMPLES * step, len(lines) * step), "white")
    for label, line in enumerate(lines):
        # Pillow's own font has no other script, so the number stands for the name.
        name = dataset.class_names[label]
        text = f"{label}: {name}" if name.isascii() and name != str(label) else str(label)
        ImageDraw.Draw(sheet).text((6, label * step + _TILE // 2 - 6), text[:22], "black")
        for column, pixels in enumerate(line):
            sheet.paste(_tile(pixels), (_MARGIN + column * step, label * step))
    return sheet


def _spread(rows: np.ndarray) -> np.ndarray:
    return rows[np.unique(np.linspace(0, len(rows) - 1, _EXAMPLES).astype(int))]


def _as_bytes(lines: list[np.ndarray]) -> list[np.ndarray]:
    """Stretch floats, and bytes of a small range, to 0-255. Keep at most three channels."""
    low = min(float(a.min()) for a in lines)
    high = max(float(a.max()) for a in lines)
    channels = 3 if lines[0].shape[-1] >= 3 else 1
    if lines[0].dtype == np.uint8 and high >= 64:
        return [line[..., :channels] for line in lines]
    return [((a[..., :channels] - low) * (255 / (high - low or 1))).astype(np.uint8) for a in lines]


def _tile(pixels: np.ndarray) -> Image.Image:
    scale = _TILE / max(pixels.shape[:2])
    height, width = (max(1, round(side * scale)) for side in pixels.shape[:2])
    how = Image.Resampling.NEAREST if scale >= 1 else Image.Resampling.BILINEAR
    return from_pixels(pixels).resize((width, height), how)
