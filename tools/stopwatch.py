"""A run in a temporary directory, with what its steps cost once they are compiled."""

import tempfile
import time
from typing import Any, NamedTuple
from unittest import mock

import jax

import jaxcl
from jaxcl.parallel.wave import Wave


class Timed(NamedTuple):
    results: jaxcl.Results
    seconds: float  # In all steps of all runs, with the ends of tasks.
    held_bytes: int  # The most that the devices held between chunks.


def run(config: str, overrides: dict[str, Any]) -> Timed:
    real, seconds, held = Wave.advance, [], [0]

    def advance(wave: Wave, steps: int) -> None:
        began = time.perf_counter()
        real(wave, steps)  # It waits for the devices.
        seconds.append(time.perf_counter() - began)
        held.append(sum(array.nbytes for array in jax.live_arrays()))

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Wave, "advance", advance):
        loaded = jaxcl.load_config(config, overrides)
        results = jaxcl.run(loaded, folder, progress=False, report=False)
    return Timed(results, sum(seconds), max(held))
