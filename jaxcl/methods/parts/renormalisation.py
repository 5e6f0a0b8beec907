"""The schedule of batch renormalisation. The arithmetic is in `models.layers.BatchNorm`."""

from typing import Annotated

import jax
import jax.numpy as jnp
from pydantic import Field

from jaxcl.core.state import Renorm, Weights
from jaxcl.methods.arguments import Census, Setup, Update
from jaxcl.methods.base import Part
from jaxcl.utils.bounds import Fraction, NonNegative


class BatchRenormalisation(Part):
    """A batch of mostly one class has statistics unlike those that inference will use.

    The limits on the correction start at none, and widen during the first task.
    """

    name = "renorm"
    r_max: Annotated[float, Field(ge=1, allow_inf_nan=False)] = 1.25
    d_max: NonNegative = 0.5
    growth: NonNegative = 4.1e-5  # Of both limits, per row.
    first_rate: Fraction = 0.01  # Of the moving averages, in the first task.
    rate: Fraction = 5e-5

    def init(self, setup: Setup) -> Renorm:
        return Renorm(*jnp.array([1, 0, self.first_rate], jnp.float32))

    def start_task(self, student: Weights, task: Census, own: Renorm) -> tuple[Weights, Renorm]:
        later = Renorm(*jnp.array([self.r_max, self.d_max, self.rate], jnp.float32))
        return student, jax.tree.map(lambda *a: jnp.where(task.number > 0, *a), later, own)

    def renorm(self, own: Renorm) -> Renorm:
        return own

    def after_step(self, update: Update, own: Renorm) -> Renorm:
        """As in the authors' code, a limit's last step may overshoot."""
        step = self.growth * update.forward.valid.sum()
        return own.replace(
            r_max=own.r_max + jnp.where(own.r_max < self.r_max, step, 0),
            d_max=own.d_max + jnp.where(own.d_max < self.d_max, step, 0),
        )
