"""Upper limits on what a config may ask for. docs/configuration.md lists them."""

from rich.filesize import decimal

from jaxcl.errors import InputError
from jaxcl.utils import machine

STEPS = 100_000_000  # Of one run.
TASKS = 20_000
CELLS = 1_000_000  # Domains × classes.
ACCURACIES = 100_000_000  # Tasks × cells.
SETTINGS = 100_000  # Of one command: the points of all its methods' grids.
RUNS = 1_000_000  # Settings × seeds.
ITEMS = 1_000_000  # In any list.

_SURELY_FITS = 2**26  # Finding out reads files, which is too slow for each batch of a `Learner`.


def check_tasks(tasks: int, cells: int) -> None:
    if tasks > TASKS:
        raise InputError(f"The stream has {tasks:,} tasks; the limit is {TASKS:,}.")
    if tasks * cells > ACCURACIES:
        raise InputError(
            f"{tasks:,} tasks are too many to keep {cells:,} accuracies for each: "
            f"the limit is {ACCURACIES:,} in all."
        )


def check_memory(what: str, size: float, remedy: str, most: int | None = None) -> None:
    """Call with the least that `what` takes, before it is allocated. `most` is a device's bytes."""
    if size > _SURELY_FITS and size > (room := most or machine.memory_bytes()):
        raise InputError(
            f"{what} would take at least {decimal(int(size))} of memory, and this process may "
            f"have {decimal(room)}. {remedy}"
        )
