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
from rich.filesize import decimal

from jaxcl.errors import InputError
from jaxcl.utils import machine

# Upper limits on what a config may ask for. docs/configuration.md lists them.
STEPS = 100_000_000  # Of one run.
TASKS = 20_000
CELLS = 1_000_000  # Domains × classes.
ACCURACIES = 100_000_000  # Tasks × cells.
SETTINGS = 100_000  # Of one command: the points of all its methods' grids.
RUNS = 1_000_000  # Settings × seeds.
ITEMS = 1_000_000  # In any list.

_SURELY_FITS = 2**26  # Finding out reads files, which is too slow for each batch of a `Learner`.


def _in_float32(value: float) -> float:
    """Refuse a number that training would silently take for zero or infinity."""
    if value and not 1.2e-38 <= value <= 3.4e38:
        raise ValueError("it should be within the range of float32, 1.2e-38 to 3.4e38")
    return value


Count = Annotated[int, Field(ge=0, lt=2**31)]
PositiveCount = Annotated[int, Field(ge=1, lt=2**31)]
Steps = Annotated[int, Field(ge=1, le=STEPS)]  # Or a factor of their number.
Ceiling = Annotated[float, Field(gt=0, allow_inf_nan=False)]  # A huge one is as good as none.
Positive = Annotated[Ceiling, AfterValidator(_in_float32)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), AfterValidator(_in_float32)]
Fraction = Annotated[float, Field(ge=0, lt=1)]


def check_tasks(tasks: int, cells: int) -> None:
    if tasks > TASKS:
        raise InputError(f"The stream has {tasks:,} tasks; the limit is {TASKS:,}.")
    if tasks * cells > ACCURACIES:
        raise InputError(
            f"{tasks:,} tasks are too many to keep {cells:,} accuracies for each: "
            f"the limit is {ACCURACIES:,} in all."
        )


def check_memory(what: str, size: float, remedy: str, most: int | None = None) -> None:
    """Refuse to allocate `size` bytes beyond a device's `most`, or else the machine's memory."""
    if size <= _SURELY_FITS:
        return
    room = most or machine.memory_bytes()
    if size > room:
        raise InputError(
            f"{what} would take at least {decimal(int(size))} of memory, and this process may "
            f"have {decimal(room)}. {remedy}"
        )
