"""Which steps an augmentation has, their order, and the data that they suit."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from pydantic import Field

from jaxcl.core.augmentation import color, crops, rand_augment
from jaxcl.errors import InputError

_NEED_COLORS = "rand_augment", "color_jitter", "grayscale"
_NEED_IMAGES = "resized_crop", "crop_padding", "flip", *_NEED_COLORS

# Folded into the key, one for each step. 0 and 1 would repeat the two halves of its split.
_RESIZED_CROP, _RAND_AUGMENT, _COLOR_JITTER, _GRAYSCALE, _TRANSFORM = range(2, 7)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Augmentation:
    """Random changes to the inputs of a training step, made on the device in this order.

    Attributes:
        resized_crop: The least share of the area for a random crop, which is resized back
            (Szegedy et al., 2015).
        crop_padding: Pad with this many zeros on each side, and crop at random.
        flip: Mirror left to right, half of the time.
        rand_augment: RandAugment's operations for each image (Cubuk et al., 2020).
        magnitude: Their strength, from 0 to 30.
        color_jitter: s: with a chance of 0.8, scale brightness, contrast and saturation by 1 ± s,
            and turn the hue by ± s/4 (Chen et al., 2020).
        grayscale: The chance of turning grey.
        transform: Any JAX function from a key and a batch, of images or of vectors, to a batch of
            the same shape.
    """

    resized_crop: Annotated[float, Field(gt=0, le=1)] | None = None
    crop_padding: Annotated[int, Field(ge=0, le=4096)] = 0
    flip: bool = False
    rand_augment: Annotated[int, Field(ge=0, le=100)] = 0
    magnitude: Annotated[int, Field(ge=0, le=30)] = 9
    color_jitter: Annotated[float, Field(ge=0, le=1)] = 0.0
    grayscale: Annotated[float, Field(ge=0, le=1)] = 0.0
    transform: Callable[[Any, Any], Any] | None = None

    @classmethod
    def suiting(cls, shape: tuple[int, ...]) -> Self:
        """Shift by up to a sixteenth of the side. There is no flip, which could change a class."""
        return cls(crop_padding=min(shape[:2]) // 16)

    def apply_keeping_colors(self, key: Array, x: Array) -> Array:
        """Apply RandAugment's shears, shifts and turns alone, and then hide a patch.

        Of the fields, only `rand_augment` and `magnitude` count. `x` is as `apply` takes it.
        """
        return rand_augment.apply_keeping_colors(key, x, self.rand_augment, self.magnitude)

    def apply(self, key: Array, x: Array) -> Array:
        """Augment a batch by the steps that are set, in the order of the fields.

        Each has a key of its own, so setting one changes no other's random numbers. The built-in
        steps draw for each row separately. Colour jitter always takes brightness, contrast,
        saturation and hue in that order.

        Args:
            key: A random key.
            x: The inputs as they are stored, not normalised: `[rows, height, width, channels]`,
                or `[rows, features]` if only `transform` is set. `check` says whether they suit.

        Returns:
            An array of the shape and dtype of `x`. If `transform` gives another dtype, it is
            float32, since rounding back to bytes would lose small changes.
        """
        shift_key, flip_key = jax.random.split(key)
        if self.resized_crop:
            x = crops.resized_crop(jax.random.fold_in(key, _RESIZED_CROP), x, self.resized_crop)
        if self.crop_padding:
            x = crops.shift(shift_key, x, self.crop_padding)
        if self.flip:
            x = crops.flip(flip_key, x)
        if self.rand_augment:
            its_key = jax.random.fold_in(key, _RAND_AUGMENT)
            x = rand_augment.apply(its_key, x, self.rand_augment, self.magnitude)
        if self.color_jitter:
            x = color.jitter(jax.random.fold_in(key, _COLOR_JITTER), x, self.color_jitter)
        if self.grayscale:
            x = color.grayscale(jax.random.fold_in(key, _GRAYSCALE), x, self.grayscale)
        if self.transform is not None:
            x = _call_transform(self.transform, jax.random.fold_in(key, _TRANSFORM), x)
        return x

    def check(self, shape: tuple[int, ...], dtype: str) -> None:
        """Raise an `InputError` if a built-in step does not suit rows of this shape and dtype."""
        if len(shape) != 3:
            used = [field for field in _NEED_IMAGES if getattr(self, field)]
            if used:
                off = " and ".join(f"augmentation.{f}={getattr(Augmentation, f)}" for f in used)
                raise InputError(
                    f"augmentation needs images, and the data has {shape[0]} features a row. "
                    f"Set {off}. For vectors there is augmentation.transform."
                )
            return
        height, width, channels = shape
        if self.crop_padding >= min(height, width):
            raise InputError(
                f"augmentation.crop_padding is {self.crop_padding}, which could shift an image of "
                f"{height} × {width} out of sight. Set it below {min(height, width)}."
            )
        fields = " and ".join(f"augmentation.{f}" for f in _NEED_COLORS if getattr(self, f))
        if fields and (dtype != "uint8" or channels not in (1, 3)):
            raise InputError(
                f"For {fields}, images must be uint8 from 0 to 255 with 1 or 3 channels, and these "
                f"are {dtype} with {channels}. Convert them, or use augmentation.transform instead."
            )


def _call_transform(transform: Callable[[Any, Any], Any], key: Array, x: Array) -> Array:
    result = transform(key, x)
    shape = getattr(result, "shape", None)
    if shape != x.shape:
        found = type(result).__name__ if shape is None else shape
        raise InputError(
            f"augmentation.transform must return an array of the shape that it is given, "
            f"{x.shape}, and it returned {found}."
        )
    return jnp.asarray(result, x.dtype if result.dtype == x.dtype else jnp.float32)
