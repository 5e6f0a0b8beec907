"""The schedule of batch renormalisation. The arithmetic is in `models.layers.BatchNorm`."""

from typing import Annotated

import jax
import jax.numpy as jnp
from jax import Array
from pydantic import Field

from jaxcl.methods import (
    Batch,
    Context,
    Part,
    Renorm,
    Setup,
    Update,
    bounds,
)


class BatchRenormalisation(Part):
    """Batch renormalisation: a batch of mostly one class has statistics unlike inference's.

    The limits on the correction start at none, and widen during the first task.

    Attributes:
        r_max: The final limit on the correction of the scale.
        d_max: The final limit on the correction of the mean.
        growth: Of both limits, for each example.
        first_rate: Of the moving averages, in the first task.
        rate: The same in later tasks.
    """

    name = "renorm"
    r_max: Annotated[float, Field(ge=1, allow_inf_nan=False)] = 1.25
    d_max: bounds.NonNegative = 0.5
    growth: bounds.NonNegative = 4.1e-5
    first_rate: bounds.Fraction = 0.01
    rate: bounds.Fraction = 5e-5

    def init(self, setup: Setup) -> Renorm:
        """Limits that allow no correction, and `first_rate`."""
        return Renorm(*jnp.array([1, 0, self.first_rate], jnp.float32))

    def start_task(self, context: Context, counts: Array, own: Renorm) -> Renorm:
        """After the first task, the final limits and `rate`."""
        later = Renorm(*jnp.array([self.r_max, self.d_max, self.rate], jnp.float32))
        return jax.tree.map(lambda *a: jnp.where(context.task > 0, *a), later, own)

    def transform_batch(self, context: Context, batch: Batch, own: Renorm) -> Batch:
        """Have the network renormalise this batch."""
        return batch.replace(renorm=own)

    def after_step(self, update: Update, own: Renorm) -> Renorm:
        """Widen the limits by `growth` for each example."""
        # As in the authors' code, a limit's last step may overshoot.
        step = self.growth * update.forward.valid.sum()
        return own.replace(
            r_max=own.r_max + jnp.where(own.r_max < self.r_max, step, 0),
            d_max=own.d_max + jnp.where(own.d_max < self.d_max, step, 0),
        )
