"""Strong augmentation of images, of a step's own rows or as a second view of them."""

from typing import Annotated

import jax.numpy as jnp
from jax import Array
from pydantic import Field

from jaxcl.methods import Augmentation, Batch, Context, Forward, Part, static

_Share = Annotated[float, Field(ge=0, le=1)]


class RandAugment(Part):
    """RandAugment (Cubuk et al., 2020) on the step's new and replayed images, if they are bytes.

    A stored image is replayed dozens of times, and shifts alone let it be learnt by heart.
    It is applied after the config's `augmentation`. Other inputs, and permuted images, are left
    as they are.

    Attributes:
        operations: For each image. 0 switches it off.
        magnitude: Their strength, from 0 to 30.
        recolor: Draw from all 14 operations, eight of which change colours, and so would change a
            class that is a colour or a brightness. That needs RGB. With False, as in `steady`,
            there are only shears, shifts and turns, and then a patch is hidden (DeVries and Taylor,
            2017). Those suit any channels. Only a convolutional network or a transformer gets them,
            and only if the config has no augmentation of its own.
    """

    operations: Annotated[int, Field(ge=0, le=100)] = static(default=1)
    magnitude: Annotated[int, Field(ge=0, le=30)] = static(default=9)
    recolor: bool = static(default=True, kw_only=True)

    def transform_batch(self, context: Context, batch: Batch, own: None) -> Batch:
        """Change each image in its own way."""
        x = batch.x
        if x.ndim != 4 or x.dtype != jnp.uint8 or not self.operations:
            return batch
        if self.recolor and x.shape[-1] != 3:
            return batch
        augmentation = Augmentation(rand_augment=self.operations, magnitude=self.magnitude)
        apply = augmentation.apply if self.recolor else augmentation.apply_keeping_colors
        return batch.replace(x=apply(context.key, x))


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
        """Augment `forward.x`, [rows, ...]."""
        return self.augmented(forward.key, forward.x)

    def augmented(self, key: Array, x: Array) -> Array:
        """Make the second view of `x[rows, ...]`."""
        if x.ndim != 4 or x.dtype != jnp.uint8 or x.shape[-1] not in (1, 3):
            return x
        augmentation = Augmentation(
            resized_crop=self.resized_crop or None,
            flip=self.flip,
            color_jitter=self.color_jitter,
            grayscale=self.grayscale,
        )
        return augmentation.apply(key, x)
