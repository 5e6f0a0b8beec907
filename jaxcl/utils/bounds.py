"""Ranges to annotate a setting with, as in `weight: bounds.Positive = 1.0`. A config checks them.

Attributes:
    Count: A whole number from 0, below 2³¹.
    PositiveCount: The same from 1.
    Steps: A whole number from 1, up to the most steps that a run may have.
    Ceiling: A finite number above 0.
    Positive: A number above 0, within the range of float32.
    NonNegative: The same, or 0.
    Fraction: A number from 0, below 1.
"""

from typing import Annotated

from pydantic import AfterValidator, Field

from jaxcl.utils import limits


def _in_float32(value: float) -> float:
    """Or training would silently take it for zero or infinity."""
    if value and not 1.2e-38 <= value <= 3.4e38:
        raise ValueError("it should be within the range of float32, 1.2e-38 to 3.4e38")
    return value


Count = Annotated[int, Field(ge=0, lt=2**31)]
PositiveCount = Annotated[int, Field(ge=1, lt=2**31)]
Steps = Annotated[int, Field(ge=1, le=limits.STEPS)]  # Or a factor of their number.
Ceiling = Annotated[float, Field(gt=0, allow_inf_nan=False)]  # A huge one is as good as none.
Positive = Annotated[Ceiling, AfterValidator(_in_float32)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), AfterValidator(_in_float32)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
