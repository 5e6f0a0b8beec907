"""Timing within this process. JAX is imported late, so that a benchmark can first set it up."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jaxcl


class Timed(NamedTuple):
    results: "jaxcl.Results"
    seconds: float  # In all steps of all runs, with the ends of tasks.
    held_bytes: int  # The most that the devices held between chunks.


@contextlib.contextmanager
def calls(owner: type, name: str, after: Callable[[], None] | None = None) -> Iterator[list[float]]:
    """Time each call of a method. `after` follows each call, and is not timed."""
    real = getattr(owner, name)
    seconds = []

    def timed(*args: Any) -> Any:
        began = time.perf_counter()
        result = real(*args)
        seconds.append(time.perf_counter() - began)
        if after:
            after()
        return result

    setattr(owner, name, timed)
    try:
        yield seconds
    finally:
        setattr(owner, name, real)


def run(config: str, overrides: dict[str, Any]) -> Timed:
    """Run in a new work directory, and time the steps once they are compiled."""
    import jax

    from jaxcl.parallel.wave import Wave  # Its `advance` waits for the devices.

    held = [0]

    def note_held() -> None:
        held.append(sum(array.nbytes for array in jax.live_arrays()))

    with tempfile.TemporaryDirectory() as folder, calls(Wave, "advance", note_held) as seconds:
        loaded = jaxcl.load_config(config, overrides)
        results = jaxcl.run(loaded, folder, progress=False, report=False)
    return Timed(results, sum(seconds), max(held))
