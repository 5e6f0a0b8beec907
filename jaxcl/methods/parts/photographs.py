"""Strong augmentation of colour images, which leaves all other inputs alone."""

from typing import Annotated

import jax.numpy as jnp
from pydantic import Field

from jaxcl.methods import Augmentation, Batch, Context, Part, static


class RandAugment(Part):
    """RandAugment (Cubuk et al., 2020) on the step's new and replayed rows, if they are RGB bytes.

    A stored photograph is replayed dozens of times, and shifts alone let it be learnt by heart.
    It is applied after the config's `augmentation`. Other inputs, and permuted images, are left
    as they are.

    Attributes:
        operations: For each image. 0 switches it off.
        magnitude: Their strength, from 0 to 30.
        recolor: Draw from all 14 operations, eight of which change colours, and so would change a
            class that is a colour or a brightness. With False, as in `steady`, there are only
            shears, shifts and turns, and then a patch is hidden (DeVries and Taylor, 2017).
            Only a convolutional network or a transformer gets those, and only if the config has no
            augmentation of its own.
    """

    operations: Annotated[int, Field(ge=0, le=100)] = static(default=1)
    magnitude: Annotated[int, Field(ge=0, le=30)] = static(default=9)
    recolor: bool = static(default=True, kw_only=True)

    def transform_batch(self, context: Context, batch: Batch, own: None) -> Batch:
        """The batch, with each image changed in its own way."""
        x = batch.x
        if x.ndim != 4 or x.dtype != jnp.uint8 or x.shape[-1] != 3 or not self.operations:
            return batch
        augmentation = Augmentation(rand_augment=self.operations, magnitude=self.magnitude)
        apply = augmentation.apply if self.recolor else augmentation.apply_keeping_colors
        return batch.replace(x=apply(context.key, x))
