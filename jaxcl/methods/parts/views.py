"""A second, strongly augmented view of a step's examples, which SCR and MKD share."""

from typing import Annotated

import jax.numpy as jnp
from jax import Array
from pydantic import Field

from jaxcl.methods import Augmentation, Forward, Part, static

_Share = Annotated[float, Field(ge=0, le=1)]


class SecondView(Part, kw_only=True):
    """The base of a part that augments the step's inputs once more, as SimCLR does.

    Only grey or RGB images of bytes are changed. Other inputs are their own second view. Permuted
    images are not cropped or flipped. Switch those off for digits and letters too.

    Attributes:
        resized_crop: As in `Augmentation`. 0 leaves it out.
        flip: The same.
        color_jitter: The same.
        grayscale: The same.
    """

    resized_crop: _Share = static(default=0.2)
    flip: bool = static(default=True)
    color_jitter: _Share = static(default=0.4)
    grayscale: _Share = static(default=0.2)

    def view(self, forward: Forward) -> Array:
        """[rows, ...] `forward.x`, augmented."""
        return self.augmented(forward.key, forward.x)

    def augmented(self, key: Array, x: Array) -> Array:
        """[rows, ...] The second view of `x`."""
        if x.ndim != 4 or x.dtype != jnp.uint8 or x.shape[-1] not in (1, 3):
            return x
        augmentation = Augmentation(
            resized_crop=self.resized_crop or None,
            flip=self.flip,
            color_jitter=self.color_jitter,
            grayscale=self.grayscale,
        )
        return augmentation.apply(key, x)
