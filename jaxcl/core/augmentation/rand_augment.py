"""RandAugment, with torchvision's 14 operations and their magnitudes.

Each row has its own operation, so a switch would compute all 14 for every row. They are merged
into three kinds instead: an affine warp, a blend, and a lookup table for each channel.
"""

import enum
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl.core.augmentation import color


class Operation(enum.IntEnum):
    # Warps.
    IDENTITY = 0
    SHEAR_X = 1
    SHEAR_Y = 2
    TRANSLATE_X = 3
    TRANSLATE_Y = 4
    ROTATE = 5
    # Blends.
    BRIGHTNESS = 6
    COLOR = 7
    CONTRAST = 8
    SHARPNESS = 9
    # Lookup tables.
    POSTERIZE = 10
    SOLARIZE = 11
    AUTOCONTRAST = 12
    EQUALIZE = 13


def apply(key: Array, x: Array, count: int, magnitude: int) -> Array:
    """Put each uint8 image through `count` operations, drawn with replacement."""

    def step(x: Array, drawn: tuple[Array, Array]) -> tuple[Array, None]:
        return operate(x, *drawn, magnitude), None

    return lax.scan(step, x, draw_operations(key, count, len(x)))[0]


def apply_keeping_colors(key: Array, x: Array, count: int, magnitude: int) -> Array:
    """Put each image through `count` of the warps alone, and then hide a patch of it."""

    def step(x: Array, drawn: tuple[Array, Array]) -> tuple[Array, None]:
        operation, sign = (each[:, None, None, None] for each in drawn)
        return _take(x, *_sources(x, operation, sign, magnitude)), None

    warp_key, patch_key = jax.random.split(key)
    warps = draw_operations(warp_key, count, len(x), Operation.ROTATE + 1)
    return _cut_out(patch_key, lax.scan(step, x, warps)[0], magnitude)


def _cut_out(key: Array, x: Array, magnitude: int) -> Array:
    """Paint a random box in the image's mean colour. At magnitude 9 it has 0.4 of each side."""
    rows, height, width, _ = x.shape
    sides = jnp.array([height, width]).reshape(2, 1, 1, 1, 1)
    down, across = jax.random.randint(key, (2, rows, 1, 1, 1), 0, sides)
    reach = magnitude / 45
    in_rows = jnp.abs(jnp.arange(height)[:, None, None] - down) < reach * height
    in_columns = jnp.abs(jnp.arange(width)[:, None] - across) < reach * width
    mean = jnp.round(x.mean((1, 2), jnp.float32, keepdims=True)).astype(x.dtype)
    return jnp.where(in_rows & in_columns, mean, x)


def draw_operations(
    key: Array, count: int, rows: int, among: int = len(Operation)
) -> tuple[Array, Array]:
    """Draw operations, and signs of 1 or -1 for their directions: each `[count, rows]`."""
    drawn = jax.random.randint(key, (count, rows), 0, 2 * among, jnp.int32)
    return drawn // 2, 1 - 2 * (drawn % 2)


def operate(x: Array, operations: Array, signs: Array, magnitude: int) -> Array:
    """Apply one operation to each image, at a magnitude from 0 to 30."""
    operation = operations[:, None, None, None]
    sign = signs[:, None, None, None]
    return jnp.select(
        [operation <= Operation.ROTATE, operation <= Operation.SHARPNESS],
        [_warp(x, operation, sign, magnitude), _blend(x, operation, sign, magnitude)],
        _look_up(x, operation, magnitude),
    )


def _warp(x: Array, operation: Array, sign: Array, magnitude: int) -> Array:
    """Take the nearest pixel, or black from outside the image."""
    _, height, width, _ = x.shape
    source_x, source_y = _sources(x, operation, sign, magnitude)
    inside = (source_x >= 0) & (source_x < width) & (source_y >= 0) & (source_y < height)
    return jnp.where(inside, _take(x, source_x, source_y), 0)


def _sources(x: Array, operation: Array, sign: Array, magnitude: int) -> tuple[Array, Array]:
    """Find where each pixel of a warped image comes from: across and down, in pixels."""
    _, height, width, _ = x.shape

    def amount(of: Operation, size: float) -> Array:
        return jnp.where(operation == of, sign * jnp.float32(size), 0)

    shear = magnitude / 100
    reach = 150 / 331 * magnitude / 30
    angle = math.radians(magnitude)
    sine = amount(Operation.ROTATE, math.sin(angle))
    cosine = jnp.where(operation == Operation.ROTATE, jnp.float32(math.cos(angle)), 1)
    # Of the pixels' centres. A shear keeps the top left corner in place, and a rotation the middle.
    down = jnp.arange(height, dtype=jnp.float32)[:, None, None] + 0.5
    across = jnp.arange(width, dtype=jnp.float32)[:, None] + 0.5
    below = down - height / 2
    beside = across - width / 2
    source_x = width / 2 + cosine * beside - sine * below
    source_y = height / 2 + sine * beside + cosine * below
    source_x += amount(Operation.SHEAR_X, shear) * down
    source_y += amount(Operation.SHEAR_Y, shear) * across
    source_x -= amount(Operation.TRANSLATE_X, int(reach * width))
    source_y -= amount(Operation.TRANSLATE_Y, int(reach * height))
    return source_x, source_y


def _take(x: Array, source_x: Array, source_y: Array) -> Array:
    """Read the pixels at these places. Beyond the image, its edge goes on."""
    rows, height, width, channels = x.shape
    across = source_x.astype(jnp.int32).clip(0, width - 1)
    down = source_y.astype(jnp.int32).clip(0, height - 1)
    source = (down * width + across).reshape(rows, -1, 1)
    pixels = x.reshape(rows, height * width, channels)
    return jnp.take_along_axis(pixels, source, axis=1, mode="clip").reshape(x.shape)


def _blend(x: Array, operation: Array, sign: Array, magnitude: int) -> Array:
    """Move towards or away from a version of the image that lacks the operation's quality."""
    planes = color.to_planes(x)
    base = jnp.where(operation == Operation.COLOR, color.luma(planes), 0)  # Brightness has black.
    base = jnp.where(operation == Operation.CONTRAST, color.mean_luma(planes), base)
    base = jnp.where(operation == Operation.SHARPNESS, _smooth(planes), base)
    factor = 1 + sign * jnp.float32(0.9 * magnitude / 30)
    return color.to_bytes(color.blend(base, planes, factor))


def _smooth(planes: Array) -> Array:
    """Average each pixel, five times over, with its eight neighbours. The border stays."""
    if min(planes.shape[2:]) < 3:
        return planes
    sums = planes[:, :, :-2] + planes[:, :, 1:-1] + planes[:, :, 2:]
    sums = sums[..., :-2] + sums[..., 1:-1] + sums[..., 2:]
    change = (sums - 9 * planes[..., 1:-1, 1:-1]) / 13
    return planes + jnp.pad(change, ((0, 0), (0, 0), (1, 1), (1, 1)))


def _look_up(x: Array, operation: Array, magnitude: int) -> Array:
    """Map each value through a table of its image and channel."""
    rows, _, _, channels = x.shape
    starts = 256 * jnp.arange(rows * channels, dtype=jnp.int32).reshape(rows, 1, 1, channels)
    counts = lax.platform_dependent(
        cpu=lambda: _count_by_adding(x, starts), default=lambda: _count_by_comparing(x)
    )
    tables = _tables(counts, operation[..., 0], magnitude)
    return jnp.clip(jnp.take(tables.ravel(), starts + x, mode="clip"), 0, 255).astype(x.dtype)


def _tables(counts: Array, operation: Array, magnitude: int) -> Array:
    """Find what each level becomes before it is floored, from `counts[rows, channels, 256]`."""
    levels = jnp.arange(256, dtype=jnp.int32)
    darkest = jnp.where(counts > 0, levels, 255).min(-1, keepdims=True)
    brightest = jnp.where(counts > 0, levels, 0).max(-1, keepdims=True)
    # Equalising spreads the pixels below the brightest level evenly over 255 levels, as Pillow's.
    share = jnp.where(levels < brightest, counts, 0).sum(-1, keepdims=True) // 255
    dropped_bits = round(4 * magnitude / 30)
    threshold = 255 * (30 - magnitude) / 30
    # Each table is a quotient. One division of floats, at the end, makes XLA store the tables
    # instead of working out an entry anew for each pixel.
    quotients: dict[Operation, tuple[Array, Array | int]] = {
        Operation.POSTERIZE: (levels >> dropped_bits << dropped_bits, 1),
        Operation.SOLARIZE: (jnp.where(levels >= threshold, 255 - levels, levels), 1),
        Operation.AUTOCONTRAST: (255 * (levels - darkest), brightest - darkest),
        Operation.EQUALIZE: (counts.cumsum(-1) - counts + share // 2, share),
    }
    numerator = levels
    denominator = jnp.ones_like(share)
    for each, (above, below) in quotients.items():
        due = (operation == each) & (below > 0)  # A channel with nothing to spread stays as it is.
        numerator = jnp.where(due, above, numerator)
        denominator = jnp.where(due, below, denominator)
    return (numerator + 0.5) / denominator  # The half keeps a whole quotient from falling short.


def _count_by_adding(x: Array, starts: Array) -> Array:
    """Count the histograms `[rows, channels, 256]`, which begin at `starts` when flattened."""
    counts = jnp.zeros(256 * starts.size, jnp.int32).at[(starts + x).ravel()].add(1)
    return counts.reshape(len(x), -1, 256)


def _count_by_comparing(x: Array) -> Array:
    """Count without a scatter, whose colliding additions an accelerator may run one by one."""
    return (x[..., None] == jnp.arange(256)).sum((1, 2), dtype=jnp.int32)
